//! The one engine under every transport: framing, matching, flow control, deadlines and failure.
//!
//! This module is the interface between Tenon's own crates. Programs use groups and windows
//! instead, and it is outside the promise of stability.
//!
//! All state lies behind one lock, and whoever holds it may drive any task (`driver`). A pass of
//! `progress` advances tasks, which post transfers to `links`, each of which speaks the protocol
//! of `link` over a pair. News from the control thread is handled in `failure`, and the passing of
//! time in `watchdog`. Three modules see to it that no message is lost: `salvage` when its sender
//! dies, `requeue` when its receive is dropped, and `leave` when its sender leaves.

mod agreement;
mod allocation;
mod board;
mod call;
mod channel;
mod context;
mod driver;
mod endpoint;
mod failure;
mod frame;
#[cfg(test)]
mod golden;
mod heap;
mod leave;
mod ledger;
mod link;
mod links;
mod mesh;
mod notice;
mod outlet;
mod panics;
mod pending;
mod progress;
mod rank_set;
mod reclaim;
mod regions;
mod requeue;
mod salvage;
mod shrink;
mod stopwatch;
mod tally;
mod task;
mod traffic;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod trial;
mod watchdog;
mod window;

pub use allocation::Allocation;
pub use board::{PHASES, SLOT_BYTES, SLOTS, SharedScratch};
pub use call::{Call, mix};
pub use channel::Communicator;
pub use context::Describe;
pub use driver::call_out;
pub use endpoint::Membership;
pub use outlet::RmaEndpoint;
pub use pending::{Finished, Pending};
pub use progress::Work;
pub use regions::Registration;
pub use stopwatch::Stopwatch;
pub use task::{Io, Task};
pub use traffic::Traffic;
pub use window::{Payload, Window};

/// The entry points of the fuzz targets.
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing {
    pub use crate::trial::{frames, notice};
}
