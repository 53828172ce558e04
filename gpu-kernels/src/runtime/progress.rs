//! Finds out, without waiting, whether the work that Tenon has queued on a GPU has finished.
//!
//! The runtimes can only wait for a whole GPU, and cannot poll it. So while there is a [`Watch`] on a GPU,
//! each piece of work is followed by an event on its stream. With no watch, this costs one load.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tenon_transport_core::Result;

use super::stream::StreamKey;
use super::{Background, Event};
use crate::{Gpu, Stream};

/// How far the streams of one GPU have come.
#[derive(Default)]
pub(super) struct Progress {
    watches: AtomicUsize,
    /// The event after the latest work of each stream that may still be busy.
    latest: Mutex<Vec<(StreamKey, Arc<Event>)>>,
}

impl Progress {
    /// Notes that work has just been queued on `stream`.
    #[inline]
    pub(super) fn note(&self, stream: &Stream) {
        if self.is_watched() {
            // This fails only if the context has failed, and then no work runs.
            let _ = self.record(stream);
        }
    }

    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.watches.load(Relaxed) > 0
    }

    fn record(&self, stream: &Stream) -> Result<()> {
        if stream.is_capturing()? {
            return Ok(());
        }
        let _background = Background::enter();
        let key = stream.key();
        let mut latest = self.latest();
        let event = match latest.iter().position(|(other, _)| *other == key) {
            // An event that is among someone's marks must stay where it is.
            Some(index) => Arc::into_inner(latest.swap_remove(index).1),
            None => {
                latest.retain(|(_, event)| is_pending(event));
                None
            }
        };
        let event = event.map_or_else(|| Event::new(stream.gpu()), Ok)?;
        event.record(stream)?;
        latest.push((key, Arc::new(event)));
        Ok(())
    }

    /// The end of all the work that has been queued under a watch.
    pub(super) fn marks(&self) -> Marks {
        Marks(self.latest().iter().map(|(_, event)| event.clone()).collect())
    }

    fn latest(&self) -> MutexGuard<'_, Vec<(StreamKey, Arc<Event>)>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Has a GPU's progress followed for as long as it lives.
pub(super) struct Watch(Gpu);

impl Watch {
    pub(super) fn new(gpu: &Gpu) -> Self {
        gpu.progress().watches.fetch_add(1, Relaxed);
        Self(gpu.clone())
    }

    /// The end of the work that has been queued since the watch began.
    pub(super) fn marks(&self) -> Marks {
        self.0.progress().marks()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.progress().watches.fetch_sub(1, Relaxed);
    }
}

/// A point in each of a GPU's streams.
pub(super) struct Marks(Vec<Arc<Event>>);

impl Marks {
    pub(super) fn are_reached(&self) -> bool {
        !self.0.iter().any(|event| is_pending(event))
    }

    pub(super) fn wait(&self) {
        for event in &self.0 {
            let _ = event.synchronize();
        }
    }
}

/// A context that has failed runs nothing, so an error means that nothing is pending.
fn is_pending(event: &Event) -> bool {
    matches!(event.is_done(), Ok(false))
}
