//! What another of Tenon's crates needs to add a [`Space`](crate::Space), as the GPU's does.
//!
//! It implements [`Storage`] for the space's memory, and [`Backend`] to move data through a window
//! that is laid out as [`layout`](crate::layout) says. The `tenon` crate does not re-export this
//! module, and it may change in any release.

pub use crate::memory::{reserve, zeros};
pub use crate::paths::{Paths, pipeline};
pub use crate::peers::{PeerErrors, Peers, Violation, unknown_expert};
pub use crate::placement::Replicas;
pub use crate::round_trip::{LocalExperts, RoundTrip};
pub use crate::settings::{ExchangePlan, RingLimits};
pub use crate::space::{Backend, Routing, RowArrays, RowsExt, Storage, Usage};
