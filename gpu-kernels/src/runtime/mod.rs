//! Safe wrappers of the CUDA driver and NVRTC: devices, streams, memory, events and kernels.
//!
//! The types that programs use are exported at the crate's root. The items here are for Tenon's own
//! command and tests, and `tenon::gpu` does not re-export them.
//!
//! Every wrapper makes its GPU's context current before it calls the driver, so any thread may use
//! it. Memory is freed only after all the work that is queued on its GPU has finished.

#[macro_use]
pub(crate) mod driver;
#[macro_use]
pub(crate) mod kernel;

pub(crate) mod buffer;
pub mod compiler;
mod event;
pub(crate) mod fault;
pub(crate) mod gpu;
pub(crate) mod ipc;
mod libraries;
mod pinned;
pub(crate) mod stream;

pub use self::event::Event;
pub use self::libraries::Library;
pub use self::pinned::Pinned;
