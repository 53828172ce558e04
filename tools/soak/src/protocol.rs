//! What the supervisor and a rank tell each other, as lines of JSON on the rank's input and output.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// From the supervisor to a rank, which acts on it between two calls.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Command {
    /// A rank that has connected waits for this.
    Begin,
    /// Sleep for this long, as a rank that is busy computing would.
    Compute(Duration),
    /// Call `Group::abort`.
    Abort,
    /// A group stops making calls once all its members have this command. The ranks that the fault
    /// removes never get it, so no round can end before the survivors have noticed the fault.
    Finish,
}

/// From a rank to the supervisor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Connected,
    /// A call failed, and the rank is about to shrink.
    Failed(tenon::Error, FailureScope),
    /// The members of the new group.
    Shrunk(Vec<usize>),
    /// Shrinking failed, and the rank is about to close its group.
    ShrinkFailed(tenon::Error),
    /// The rank sees a newcomer waiting, and is about to call `grow`.
    Growing,
    /// A call has completed on a group of a job that grows.
    Entered(Epoch),
    /// The rank has made its last call.
    Finished(Counts),
    /// What `close` returned. The rank is about to exit.
    Closed(tenon::Result<()>),
    /// The rank saw a wrong result or a leak, or could not get as far as its calls.
    Violation(String),
}

/// Sends `report` from a rank to the supervisor.
pub(crate) fn report(report: &Report) {
    println!("{}", serde_json::to_string(report).expect("a report is plain data"));
}

/// One of the groups that a growing job works in, one after the other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Epoch {
    /// How many times the job has shrunk or grown to come to it.
    pub(crate) number: u64,
    pub(crate) members: Vec<usize>,
    /// The members' process ids, which tell a replacement from the rank that it replaces.
    pub(crate) pids: Vec<u32>,
}

/// Whether the failure of a call is also the failure of the group that the ranks work in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum FailureScope {
    Group,
    /// A receive can fail alone, and so can a duplicate of the group. The other ranks may then
    /// hear only that this one is shrinking.
    MaybeOnlyTheCall,
}

/// How much work the ranks checked, for the summary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub(crate) results: u64,
    pub(crate) dropped_requests: u64,
    pub(crate) grows: u64,
    /// Calls of `grow` that had a newcomer waiting, and that a death left without a new group.
    pub(crate) broken_grows: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.results += other.results;
        self.dropped_requests += other.dropped_requests;
        self.grows += other.grows;
        self.broken_grows += other.broken_grows;
    }
}
