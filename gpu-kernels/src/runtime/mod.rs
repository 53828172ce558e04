//! Safe wrappers of a GPU's runtime and its compiler: devices, streams, memory, events and kernels.
//! For NVIDIA those are the CUDA driver API, not its runtime API, and NVRTC. For AMD they are HIP
//! and hipRTC. The wrappers are written once, over `driver` and `compiler`.
//!
//! The wrappers that programs use, such as [`Gpu`](crate::Gpu) and [`Stream`](crate::Stream), are
//! exported at the crate's root. Those that are public here are only for the `tenon` command and
//! for tests, and `tenon::gpu` does not re-export them.
//!
//! The driver acts on the calling thread's current context, which in HIP is just a GPU. Every
//! wrapper makes its GPU's context current for as long as it calls the driver, and then puts back
//! the one before. So any thread may use it, and other libraries keep their current device.

// These come first, since the modules after them use their macros.
#[macro_use]
pub(crate) mod layout;
#[macro_use]
pub mod compiler;

mod block;
pub(crate) mod buffer;
pub(crate) mod capture;
pub(crate) mod driver;
mod event;
pub(crate) mod fault;
pub(crate) mod gpu;
pub(crate) mod ipc;
pub(crate) mod kernel;
mod libraries;
mod pinned;
mod progress;
pub(crate) mod release;
pub(crate) mod stream;
pub(crate) mod sys;
pub(crate) mod vendor;

pub(crate) use self::driver::Background;
pub use self::event::Event;
pub use self::kernel::check_compiler;
pub use self::libraries::Library;
pub use self::pinned::Pinned;
