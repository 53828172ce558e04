//! Messages and windows over any transport: framing, matching, flow control, deadlines and failure.
//! Programs use it through the groups and windows of the `tenon` crate.
//!
//! A caller describes its work as a [`Task`], and hands it to a [`Communicator`]. All state lies
//! behind one lock, and whichever thread waits for a task drives every task.
//!
//! A *pair* is a transport's byte stream to one peer, and a *link* is the protocol's state on it.
//! The *control plane* is a separate set of connections for heartbeats and news of failures. A
//! *world rank* numbers a process in the whole job, and a *group rank* within one communicator.
//!
//! Each module uses only those listed above it:
//!
//! | Module | Job |
//! |---|---|
//! | `panics`, `stopwatch` | A panic's message; timing that skips suspensions |
//! | `wire` | The frames and control messages that engines exchange |
//! | [`trace`] | The files in which calls are recorded |
//! | `memory` | Allocations, registrations and mappings |
//! | `protocol` | The state machine between two ranks: eager sends, RTS and CTS, credit. No I/O |
//! | `connections` | The devices, and a pair to each peer; moves the protocol's bytes |
//! | `groups` | The table of communicators: members, calls so far, and health |
//! | `activity` | What a task did in one step, which decides when it is advanced again |
//! | `rma` | Each group's shared scratch, windows and RMA channels |
//! | `task` | What a task implements, and what it can do |
//! | `scheduler` | Advances tasks, posts their transfers, and gives them their outcomes |
//! | `failure` | What follows from a lost rank, a mismatch or a timeout; agreeing to shrink or grow |
//! | `progress` | One pass over all of the above, and which thread makes it |
//! | `communicator`, `window` | The handles through which callers enter |

mod activity;
mod communicator;
mod connections;
mod failure;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod groups;
mod memory;
mod panics;
mod progress;
mod protocol;
mod rma;
mod scheduler;
mod stopwatch;
mod task;
pub mod trace;
mod window;
mod wire;

pub use communicator::{Communicator, Membership, Pending, Probed, RmaEndpoint, TraceSpan};
pub use connections::Traffic;
pub use groups::Describe;
pub use memory::heap::out_of_memory;
pub use memory::{Allocation, Registration};
pub use progress::run_user_code;
pub use rma::{Landing, PHASES, ProxiedMemory, SLOT_BYTES, SLOTS, SharedScratch};
pub use stopwatch::Stopwatch;
pub use task::{Finished, Io, Task, Work};
pub use window::{Payload, ProxiedWindow, Window, WindowExt};
pub use wire::{Call, mix};
