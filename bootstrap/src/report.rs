//! What a rank tells `tenon inspect` about itself. Ranks are numbered as in the job.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How a rank was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fate {
    /// It closed its groups.
    Left,
    /// It died, fell silent or aborted.
    Failed,
}

/// One rank's answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankReport {
    /// Whether it has aborted, been given up or begun to leave, in all its worlds.
    pub is_out: bool,
    /// Whether an engine was locked for too long to be read, as in a user's reduction.
    pub is_busy: bool,
    /// Its worlds of the job, oldest first. It has several if it keeps groups from before a `grow`.
    pub worlds: Vec<WorldReport>,
}

/// One engine of a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorldReport {
    /// Its open groups.
    pub groups: Vec<GroupReport>,
    /// What has moved between it and its peers, on each transport.
    pub traffic: Vec<TransportTraffic>,
}

/// One group of a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupReport {
    /// A number that is the same on all its members, and differs from any other group's.
    pub id: u64,
    /// How many members it has.
    pub size: usize,
    /// How many collectives this rank has begun on it.
    pub collectives: u64,
    /// Its first error, if it has failed.
    pub failure: Option<String>,
    /// How many calls are in flight.
    pub in_flight: usize,
    /// The first few of those: the ones that are waited for, and then the oldest.
    pub calls: Vec<CallReport>,
}

/// A call that is in flight.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallReport {
    /// Such as `all_reduce(1024 × f32, sum) #12`.
    pub call: String,
    /// How long ago it began.
    pub age: Duration,
    /// Whether the program waits for it, rather than having only started it.
    pub is_awaited: bool,
    /// The ranks that it needs something from.
    pub waits_for: Vec<usize>,
}

/// A rank's traffic on one transport.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TransportTraffic {
    /// The transport's name.
    pub transport: String,
    /// Bytes written to its connections.
    pub bytes_sent: u64,
    /// Bytes read from them.
    pub bytes_received: u64,
    /// Bytes loaded from or stored to peers' memory, with no message.
    pub bytes_mapped: u64,
}
