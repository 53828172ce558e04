//! Events, which mark a point in a stream so that the host can poll it, wait for it or time it.

use std::time::Duration;

use tenon_transport_core::{Error, ErrorKind, Result};

use super::Background;
use super::driver::RawEvent;
use crate::{Gpu, Stream};

/// An event. It is done once the work that was queued before its last recording has finished.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    event: RawEvent,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as for `Send`.
unsafe impl Sync for Event {}

impl Event {
    /// Creates an event that takes no timestamps. It counts as done until it is first recorded.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let refused = || Error::new(ErrorKind::Transport, "the driver refused to make an event");
        Self::create(gpu, false)?.ok_or_else(refused)
    }

    /// Creates an event that takes timestamps, or returns `None` if the driver answers that it does
    /// not support them on this device.
    ///
    /// # Errors
    /// If the driver fails in any other way.
    pub fn timed(gpu: &Gpu) -> Result<Option<Self>> {
        Self::create(gpu, true)
    }

    fn create(gpu: &Gpu, is_timed: bool) -> Result<Option<Self>> {
        let _bound = gpu.bind()?;
        Ok(gpu.driver().create_event(is_timed)?.map(|event| Self { gpu: gpu.clone(), event }))
    }

    /// Places the event after the work that has been queued on `stream` so far.
    ///
    /// # Errors
    /// If `stream` is on another GPU, or the driver fails.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        stream.require_gpu("event", &self.gpu)?;
        let _bound = self.gpu.bind()?;
        // SAFETY: the event and the stream are live.
        unsafe { self.gpu.driver().record_event(&self.event, self.gpu.ordinal(), stream.as_raw()) }
    }

    /// Makes the work that is queued on `stream` from now on wait for the event's last recording.
    /// The host does not wait, and `stream` may be on another GPU.
    ///
    /// # Errors
    /// If `stream` is being captured and the event was recorded outside that capture. On AMD's GPUs,
    /// also if the event's stream has begun a capture since the recording, and is still in it.
    pub fn block(&self, stream: &Stream) -> Result<()> {
        let _bound = stream.gpu().bind()?;
        // SAFETY: the event and the stream are live.
        unsafe { self.gpu.driver().wait_for_event(stream.as_raw(), &self.event) }
    }

    /// Has `to` wait for the work that `from` has now, unless they are the same stream. It also does
    /// nothing if only one is being captured, since no event can order a graph's work with other work.
    pub(crate) fn hand_over(&self, from: &Stream, to: &Stream) -> Result<()> {
        // Asking `from` fails only if it is the legacy stream, and a stream that it waits for is being
        // captured.
        if from.as_raw() != to.as_raw() && from.capture_id().ok() == Some(to.capture_id()?) {
            self.record(from)?;
            self.block(to)?;
        }
        Ok(())
    }

    /// Whether the event is done. It does not wait. On AMD's GPUs, an event counts as pending for as
    /// long as its stream is being captured.
    pub(crate) fn is_done(&self) -> Result<bool> {
        let (_bound, _background) = (self.gpu.bind()?, Background::enter());
        // SAFETY: the event is live.
        unsafe { self.gpu.driver().query_event(&self.event) }
    }

    /// Waits until the event is done.
    ///
    /// # Errors
    /// If a kernel on its GPU has crashed.
    pub fn synchronize(&self) -> Result<()> {
        let (_bound, _background) = (self.gpu.bind()?, Background::enter());
        // SAFETY: the event is live.
        unsafe { self.gpu.driver().synchronize_event(&self.event) }
    }

    /// Waits until the event is done, and returns the GPU's time since `earlier`.
    ///
    /// # Errors
    /// Unless both events are [`timed`](Self::timed) and have been recorded, and also as for
    /// [`synchronize`](Self::synchronize).
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let _bound = self.gpu.bind()?;
        self.synchronize()?;
        // SAFETY: the events are live.
        let millis =
            unsafe { self.gpu.driver().milliseconds_between(&earlier.event, &self.event) }?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the event. The driver keeps it while work refers to it.
        let _ = self
            .gpu
            .bind()
            .and_then(|_bound| unsafe { self.gpu.driver().destroy_event(&self.event) });
    }
}
