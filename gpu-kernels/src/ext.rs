//! What the bindings of other languages need of a GPU, beyond what a Rust user can call. The `tenon`
//! crate does not re-export this module, and it may change in any release.

use tenon_transport_core::Result;

use crate::runtime::Event;
use crate::runtime::driver::Driver;
use crate::{Gpu, GpuBuffer, GpuSlice, Stream, Vendor};

/// The number of the GPU whose memory holds `address`, if any does. It opens no GPU.
///
/// # Errors
/// If there is no driver, or no GPU.
pub fn ordinal_of(address: u64) -> Result<Option<usize>> {
    let owner = Driver(Vendor::of_process()?).owner_of(address);
    // The look-up also fails in a forked child, which gets its own error.
    owner.map_or_else(|| Gpu::count().map(|_| None), |ordinal| Ok(Some(ordinal)))
}

/// The id of the capture that `stream` is in, if any. No other capture of this process has it.
///
/// # Errors
/// As for [`Stream::is_capturing`].
pub fn capture_id(stream: &Stream) -> Result<Option<u64>> {
    stream.capture_id()
}

/// Whether `event` is done. It does not wait, and spoils no capture.
///
/// # Errors
/// If a kernel on its GPU has crashed.
pub fn is_done(event: &Event) -> Result<bool> {
    event.is_done()
}

/// Allocates `bytes` without setting them. It may be called during a capture.
///
/// # Errors
/// `InvalidArgument` if the GPU is out of memory.
pub fn allocate(gpu: &Gpu, bytes: usize) -> Result<GpuBuffer<u8>> {
    GpuBuffer::allocate(gpu, bytes)
}

/// Queues setting `bytes`, which are on the GPU of `stream`, to zero.
///
/// # Errors
/// If the driver fails.
pub fn clear(stream: &Stream, bytes: &mut GpuSlice<u8>) -> Result<()> {
    stream.clear(bytes)
}

/// Waits for the work that is queued on `gpu`. It ignores errors, since a GPU that has failed runs
/// nothing more.
pub fn quiesce(gpu: &Gpu) {
    gpu.quiesce();
}
