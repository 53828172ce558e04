//! A point in a stream.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags::{self, CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
use cudarc::driver::sys::{CUevent, CUresult};
use tenon_transport_core::Result;

use crate::{Gpu, Stream, driver};

/// Done once the work that was queued before its last recording is.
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
    /// An event that has not been recorded, and so is done.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Self::with(gpu, CU_EVENT_DISABLE_TIMING)
    }

    /// One that also notes the time.
    pub fn timing(gpu: &Gpu) -> Result<Self> {
        Self::with(gpu, CU_EVENT_DEFAULT)
    }

    fn with(gpu: &Gpu, flags: CUevent_flags) -> Result<Self> {
        let mut event = null_mut();
        gpu.bind()?;
        // SAFETY: the driver writes one event.
        unsafe { call!(cuEventCreate(&mut event, flags as _)) }?;
        Ok(Self { gpu: gpu.clone(), event })
    }

    /// Looks, without waiting.
    pub fn is_done(&self) -> Result<bool> {
        self.gpu.bind()?;
        // SAFETY: the event is live.
        match unsafe { status!(cuEventQuery(self.event)) }? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => driver::check("cuEventQuery", status).map(|()| true),
        }
    }

    /// Waits until it is done.
    pub fn synchronize(&self) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the event is live.
        unsafe { call!(cuEventSynchronize(self.event)) }
    }

    /// Waits until it is done, and returns the time since `earlier`. Both must note the time.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut millis = 0.0;
        self.synchronize()?;
        // SAFETY: the events are live, and the driver writes one number.
        unsafe { call!(cuEventElapsedTime_v2(&mut millis, earlier.event, self.event)) }?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the event. The driver keeps it while work refers to it.
        let _ = self.gpu.bind().and_then(|()| unsafe { call!(cuEventDestroy_v2(self.event)) });
    }
}

#[doc(hidden)]
impl Stream {
    /// A new event, after the work so far.
    pub fn record(&self) -> Result<Event> {
        let event = Event::new(self.gpu())?;
        self.record_into(&event).map(|()| event)
    }

    /// Moves `event` to after the work so far.
    pub fn record_into(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(cuEventRecord(event.event, self.bind()?)) }
    }

    /// Has later work wait for `event`, as it was last recorded.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(cuStreamWaitEvent(self.bind()?, event.event, 0)) }
    }
}
