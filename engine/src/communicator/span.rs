//! Traces a call that is not one task of the engine, such as a dispatch or a kernel's launch.

use std::sync::Arc;

use super::Communicator;
use crate::trace::Recorder;
use crate::wire::Call;

/// A call that is being traced. Unless it is [ended](Self::end), the trace shows it as unfinished.
#[derive(Debug)]
#[must_use]
pub struct TraceSpan(Option<(Arc<Recorder>, u64)>);

impl Communicator {
    /// Records that `call` begins, if calls are traced. If all members make it, `number` must be
    /// the same on all, and differ from that of the group's other calls of its kind.
    #[inline]
    pub fn trace(&self, call: Call, number: Option<u64>) -> TraceSpan {
        let recorder = self.endpoint.recorder.as_ref().filter(|_| !self.is_inherited());
        TraceSpan(recorder.map(|it| (it.clone(), it.begin_span(self.id, call, number))))
    }
}

impl TraceSpan {
    /// Records that the call has ended.
    #[inline]
    pub fn end(self, has_succeeded: bool) {
        if let Some((recorder, id)) = self.0 {
            recorder.end(id, has_succeeded);
        }
    }
}
