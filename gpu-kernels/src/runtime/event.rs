//! CUDA events, which mark a point in a stream so that the host can poll it, wait for it or time it.

use std::ptr::null_mut;
use std::time::Duration;

use tenon_transport_core::Result;

use super::sys::cuda::*;
use super::{Background, driver};
use crate::{Gpu, Stream};

/// A CUDA event. It is done once the work that was queued before its last recording has finished.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    event: CUevent,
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
        let mut event = null_mut();
        let _bound = gpu.bind()?;
        // SAFETY: the driver writes one event.
        unsafe { call!(cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING.0 as _)) }?;
        Ok(Self { gpu: gpu.clone(), event })
    }

    /// Creates an event that takes timestamps, or returns `None` if the driver answers that it does
    /// not support them on this device.
    ///
    /// # Errors
    /// If the driver fails in any other way.
    pub fn timed(gpu: &Gpu) -> Result<Option<Self>> {
        let mut event = null_mut();
        let _bound = gpu.bind()?;
        // SAFETY: the driver writes one event.
        match unsafe { status!(cuEventCreate(&mut event, CU_EVENT_DEFAULT.0 as _)) }? {
            CUDA_ERROR_NOT_SUPPORTED => return Ok(None),
            status => driver::check("cuEventCreate", status)?,
        }
        Ok(Some(Self { gpu: gpu.clone(), event }))
    }

    /// Places the event after the work that has been queued on `stream` so far.
    ///
    /// # Errors
    /// If `stream` is on another GPU, or the driver fails.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        stream.require_gpu("event", &self.gpu)?;
        let _bound = self.gpu.bind()?;
        // SAFETY: the event and the stream are live.
        unsafe { call!(cuEventRecord(self.event, stream.as_raw())) }
    }

    /// Makes the work that is queued on `stream` from now on wait for the event's last recording.
    /// The host does not wait, and `stream` may be on another GPU.
    ///
    /// # Errors
    /// If `stream` is being captured and the event was recorded outside that capture.
    pub fn block(&self, stream: &Stream) -> Result<()> {
        let _bound = stream.gpu().bind()?;
        // SAFETY: the event and the stream are live.
        unsafe { call!(cuStreamWaitEvent(stream.as_raw(), self.event, 0)) }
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

    /// Whether the event is done. It does not wait.
    pub(crate) fn is_done(&self) -> Result<bool> {
        let (_bound, _background) = (self.gpu.bind()?, Background::enter());
        // SAFETY: the event is live.
        match unsafe { status!(cuEventQuery(self.event)) }? {
            CUDA_ERROR_NOT_READY => Ok(false),
            status => driver::check("cuEventQuery", status).map(|()| true),
        }
    }

    /// Waits until the event is done.
    ///
    /// # Errors
    /// If a kernel on its GPU has crashed.
    pub fn synchronize(&self) -> Result<()> {
        let (_bound, _background) = (self.gpu.bind()?, Background::enter());
        // SAFETY: the event is live.
        unsafe { call!(cuEventSynchronize(self.event)) }
    }

    /// Waits until the event is done, and returns the GPU's time since `earlier`.
    ///
    /// # Errors
    /// Unless both events are [`timed`](Self::timed) and have been recorded, and also as for
    /// [`synchronize`](Self::synchronize).
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut millis = 0.0;
        let _bound = self.gpu.bind()?;
        self.synchronize()?;
        // SAFETY: the events are live, and the driver writes one number.
        unsafe { call!(cuEventElapsedTime(&mut millis, earlier.event, self.event)) }?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the event. The driver keeps it while work refers to it.
        let _ = self.gpu.bind().and_then(|_bound| unsafe { call!(cuEventDestroy_v2(self.event)) });
    }
}
