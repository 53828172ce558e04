//! Calls on an accelerator's memory. It names no back end: one implements [`Compute`].
//!
//! This module is the interface between Tenon's own crates, and is outside the promise of stability.
//!
//! The plans are the host's, but `run` starts steps that complete later. Each message is a pair of
//! `flows`, which pass it a chunk at a time through the group's `staging` buffers, and talk by
//! the engine's `transfers`. So only the library's own memory is ever mapped by a peer or
//! registered with a card.
//!
//! What may block (allocating, loading a kernel, registering) happens before a task enters the
//! engine, and mapping a peer's memory on a thread of its own. A task only queues work and polls.
//! It queues none until the caller's stream has caught up, so its work never waits for anything, and
//! dropping it, which happens outside the engine's lock, waits for that work.

mod compute;
mod flows;
mod run;
mod staging;
mod task;
#[cfg(test)]
mod tests;
mod transfers;

pub use self::compute::{
    Compute, Exported, Fold, HANDLE, Mark, Merge, Queue, Resident, ResidentMut, Routine,
};
pub(crate) use self::run::{Run, block_bytes};
pub use self::staging::DevicePath;
pub(crate) use self::staging::StagingBuffers;
pub(crate) use self::task::{Arithmetic, DeviceTask, Streams};
