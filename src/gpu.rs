//! Tenon on NVIDIA's GPUs from sm_80 on, and on AMD's from gfx90a on.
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
//! CUDA or HIP is loaded when first needed, so a program builds and starts without either, and
//! [the GPU that is present](Vendor::of_process) decides which. This module has run on one H100 and
//! in emulation, never on several GPUs, and on no AMD GPU.
//!
//! Device memory is plain data. The safe API keeps every access in bounds, and keeps memory
//! allocated until the work queued on it is done. Work on two streams that races gives unspecified
//! values.

#[doc(inline)]
pub use tenon_gpu_kernels::{
    Architecture, Channel, Gpu, GpuBuffer, GpuSlice, Graph, Kernel, KernelSource, Launch, Resident,
    ResidentMut, Stream, Vendor, gemm, moe,
};
