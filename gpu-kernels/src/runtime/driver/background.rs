//! Keeps what Tenon does between launches from spoiling a capture.

use std::marker::PhantomData;

use super::{CaptureMode, Driver};
use crate::Vendor;

/// Puts this thread in the relaxed capture mode while it lives. The thread may then allocate,
/// free, and poll or wait for streams that are not being captured, without spoiling any capture.
#[must_use]
pub(crate) struct Background {
    previous: CaptureMode,
    _on_one_thread: PhantomData<*const ()>,
}

impl Background {
    pub(crate) fn enter() -> Self {
        let previous = exchange_mode(CaptureMode::RELAXED);
        Self { previous, _on_one_thread: PhantomData }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        exchange_mode(self.previous);
    }
}

/// Sets this thread's mode, and returns the one before. That fails only if the runtime is unusable,
/// which the next call reports.
fn exchange_mode(mut mode: CaptureMode) -> CaptureMode {
    if let Some(vendor) = Vendor::chosen() {
        // SAFETY: it takes no handle.
        let _ = unsafe { Driver(vendor).exchange_capture_mode(&mut mode) };
    }
    mode
}
