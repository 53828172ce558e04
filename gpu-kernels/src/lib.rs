//! Tenon on NVIDIA GPUs, from sm_80 on. Programs use it as `tenon::gpu`.
//!
//! The driver, NVRTC and cuBLAS are loaded when first needed, so this builds and starts without
//! them. It has run on one H100 and in emulation, and never on several GPUs.
//!
//! ```no_run
//! # use tenon_gpu_kernels::Gpu;
//! let stream = Gpu::open(0)?.stream()?;
//! let numbers = stream.upload(&[1.0f32, 2.0])?;
//! assert_eq!(stream.download(&numbers)?, [1.0, 2.0]);
//! # Ok::<(), tenon_transport_core::Error>(())
//! ```
//!
//! Device memory is plain data. The safe API keeps every access in bounds, and memory allocated
//! until the work queued on it is done. Work on two streams that races gives unspecified values.

#[macro_use]
mod driver;
#[macro_use]
mod kernel;

mod buffer;
mod channel;
mod collective;
#[doc(hidden)]
pub mod compiler;
mod ep;
mod event;
pub mod gemm;
mod gpu;
mod ipc;
mod libraries;
mod pinned;
mod stream;

pub use buffer::{GpuBuffer, GpuSlice};
pub use channel::Channel;
#[doc(hidden)]
pub use event::Event;
pub use gpu::Gpu;
#[doc(hidden)]
pub use kernel::SOURCES;
pub use kernel::{Kernel, KernelSource, Launch};
#[doc(hidden)]
pub use libraries::Library;
#[doc(hidden)]
pub use pinned::Pinned;
pub use stream::Stream;
#[doc(inline)]
pub use tenon_collectives::device::{Resident, ResidentMut};
use tenon_transport_core::{Error, ErrorKind};

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
