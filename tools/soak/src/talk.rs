//! What the conductor and a rank tell each other, as lines of JSON on the rank's input and output.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A rank obeys between two calls.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Order {
    /// A rank that has connected waits for this.
    Begin,
    Compute(Duration),
    Abort,
    /// A group ends once all its members have this order. Ranks that are to be lost never get it,
    /// so no round can end before its fault has been felt.
    Finish,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Connected,
    /// A call failed, and the rank is about to shrink.
    Failed(tenon::Error, Reach),
    /// The members of the new group.
    Shrunk(Vec<usize>),
    /// Shrinking failed, and the rank is about to close its group.
    Refused(tenon::Error),
    /// The rank has made its last call.
    Finished(Tally),
    /// What `close` returned. The rank is about to exit.
    Closed(tenon::Result<()>),
    /// The rank saw a wrong result or a leak, or could not play its part.
    Complaint(String),
}

/// Whether the failure of a call is also the failure of the group that the ranks work in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reach {
    Group,
    /// A receive can fail alone, and so can a duplicate of the group. The other ranks may then
    /// hear only that this one is shrinking.
    MaybeOnlyTheCall,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) results: u64,
    pub(crate) dropped_requests: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.results += other.results;
        self.dropped_requests += other.dropped_requests;
    }
}
