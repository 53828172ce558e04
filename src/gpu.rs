//! Tenon on NVIDIA GPUs, from sm_80 on.
//!
//! ```no_run
//! use tenon::gpu::Gpu;
//!
//! let stream = Gpu::open(0)?.stream()?;
//! let numbers = stream.upload(&[1.0f32, 2.0])?;
//! assert_eq!(stream.download(&numbers)?, [1.0, 2.0]);
//! # Ok::<(), tenon::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Run a collective on device memory | [`Stream::on`] |
//! | Dispatch and combine on a GPU | [`Exchange::on`](crate::ep::Exchange::on) |
//! | Multiply groups of rows by their experts' weights | [`gemm`] |
//! | Run a mixture-of-experts block | [`moe`] |
//! | Communicate from a kernel of your own | [`Channel`] |
//!
//! The driver, NVRTC and cuBLAS are loaded when first needed, so a program builds and starts without
//! them. This module has run on one H100 and in emulation, and never on several GPUs.
//!
//! Device memory is plain data. The safe API keeps every access in bounds, and keeps memory
//! allocated until the work queued on it is done. Work on two streams that races gives unspecified
//! values.

#[doc(inline)]
pub use tenon_gpu_kernels::{
    Channel, Gpu, GpuBuffer, GpuSlice, Graph, Kernel, KernelSource, Launch, Resident, ResidentMut,
    Stream, gemm, moe,
};
