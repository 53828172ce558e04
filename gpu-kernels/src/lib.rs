//! Tenon on NVIDIA's and AMD's GPUs. Programs use it as `tenon::gpu`, which re-exports the items at the root of
//! this crate, [`gemm`] and [`moe`].
//!
//! | Folder | Job |
//! |---|---|
//! | [`runtime`] | Safe wrappers of CUDA, HIP and their compilers. The other folders are built on it |
//! | `channel` | [`Channel`]: GPU memory on each rank, which other ranks' kernels write to |
//! | `ep` | Expert-parallel dispatch and combine, as kernels on a channel |
//! | [`gemm`] | Grouped matrix multiplication |
//! | [`moe`] | The expert layer, on that and `ep` |
//! | `collective` | Collectives, sends and receives, as kernels on a channel |
//!
//! The kernels' sources are in `gpu-kernels/kernels`, one for both vendors. They are embedded as
//! text, and NVRTC or hipRTC compiles them when they are first needed.

#![warn(clippy::missing_errors_doc)]

#[macro_use]
pub mod runtime;

mod channel;
mod collective;
pub mod ep;
pub mod ext;
pub mod gemm;
pub mod moe;

pub use channel::Channel;
pub use runtime::buffer::{GpuBuffer, GpuSlice};
pub use runtime::capture::Graph;
pub use runtime::compiler::KernelSource;
pub use runtime::driver::Launch;
pub use runtime::gpu::Gpu;
pub use runtime::kernel::Kernel;
pub use runtime::stream::Stream;
pub use runtime::vendor::{Architecture, Vendor};
#[doc(inline)]
pub use tenon_collectives::device::{Resident, ResidentMut};
use tenon_transport_core::{Error, ErrorKind};

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
