//! The arrays of calls that a GPU has yet to run. Later calls let go of them.

use std::collections::VecDeque;
use std::sync::Mutex;

use pyo3::prelude::*;
use tenon::Result;
use tenon::gpu::Stream;
use tenon_gpu_kernels::ext::is_done;
use tenon_gpu_kernels::runtime::Event;

use crate::mutex::lock;

/// The streams that have calls in flight. Locked only with the GIL, and never while an array is
/// dropped, since its destructor may make another call.
static STREAMS: Mutex<Vec<InFlight>> = Mutex::new(Vec::new());

/// The calls of one stream, from the oldest on. Each has an event that follows it, and its arrays.
struct InFlight {
    /// The number of the stream's GPU, and its handle.
    stream: (usize, usize),
    calls: VecDeque<(Event, Vec<Py<PyAny>>)>,
}

/// Keeps `owners` alive until `stream` has run all that has been queued on it. A captured call runs
/// whenever its graph does, so its arrays are the program's to keep.
pub(super) fn retain(stream: &Stream, owners: Vec<Py<PyAny>>) -> Result<()> {
    if stream.is_capturing()? {
        return Ok(());
    }
    let event = Event::new(stream.gpu())?;
    event.record(stream)?;
    let (mut streams, key) = (lock(&STREAMS), (stream.gpu().ordinal(), stream.as_raw().addr()));
    match streams.iter_mut().find(|known| known.stream == key) {
        Some(known) => known.calls.push_back((event, owners)),
        None => streams.push(InFlight { stream: key, calls: [(event, owners)].into() }),
    }
    Ok(())
}

/// Like [`release_finished`], before a call on `stream`. During a capture it does nothing, since an
/// array's destructor may free memory, which would spoil the capture.
pub(super) fn release_before(stream: &Stream) {
    let has_calls = !lock(&STREAMS).is_empty();
    if has_calls && !stream.is_capturing().unwrap_or(true) {
        release_finished();
    }
}

/// Lets go of the arrays of the calls that have run. The caller must hold the GIL.
pub(crate) fn release_finished() {
    let mut finished = Vec::new();
    lock(&STREAMS).retain_mut(|InFlight { calls, .. }| {
        // A context that has failed runs nothing more.
        let count = calls.iter().take_while(|(event, _)| is_done(event).unwrap_or(true)).count();
        finished.extend(calls.drain(..count));
        !calls.is_empty()
    });
}
