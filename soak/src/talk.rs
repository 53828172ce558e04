//! What the conductor and a rank tell each other, as lines of JSON on the rank's input and output.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A rank obeys between two calls.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Compute(Duration),
    Abort,
    /// A group ends once all its members have this order. Ranks that are to be lost never get it,
    /// so no round can end before its fault has been felt.
    Finish,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Connected,
    /// A call failed, and the rank is about to shrink.
    Failed(tenon::Error),
    /// The members of the new group.
    Shrunk(Vec<usize>),
    /// Shrinking failed, and the rank is about to exit.
    Refused(tenon::Error),
    /// The rank has checked this many results, and is about to exit.
    Finished(u64),
    /// The rank saw a wrong result or a leak, or could not play its part.
    Complaint(String),
}
