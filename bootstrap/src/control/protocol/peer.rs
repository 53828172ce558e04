//! What one rank knows about another.

use std::sync::Arc;
use std::time::Instant;

use super::liveness::Liveness;

/// Identifies a link or a liveness connection, and is never reused.
pub(crate) type ConnectionId = usize;

/// What has become of a peer. The last three are final.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Status {
    Alive,
    /// The peer seems to be gone, but another of its connections may still deliver packets or
    /// better evidence. It is judged at `by` at the latest.
    Suspect {
        evidence: Evidence,
        by: Instant,
    },
    /// It said goodbye, or no longer listens.
    Left,
    /// Its process is known to have ended.
    Dead,
    /// It is silent or unreachable, and has been excluded. It may still be running.
    GivenUp,
}

/// Why a peer seems to be gone. A later variant overrules an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    /// Nothing of this job listens at its address, which does not say how it ended.
    Refused,
    /// An established link was reset, which a death does, but so does a firewall.
    Reset,
    /// An established connection ended with a FIN and no goodbye.
    Fin,
    Goodbye,
}

/// The state of this rank's attempts to connect to a peer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dial {
    Idle,
    Pending,
    RetryAt(Instant),
}

pub(super) struct Peer {
    pub status: Status,
    /// Two, if both ends dialled at once. Messages take the first, and so stay in order.
    pub links: Vec<ConnectionId>,
    pub dial: Dial,
    pub liveness: Liveness,
    /// Messages that wait for the first link.
    pub backlog: Vec<Arc<[u8]>>,
    /// When the last packet came from it.
    pub last_heard: Instant,
    /// Whether a FIN from it would not prove its death, because this rank was suspended for long.
    /// The next packet from it clears this.
    pub fin_unreliable: bool,
    /// Why the last dial failed, for the error if the peer is never reached.
    pub last_dial_error: Option<String>,
}

impl Peer {
    pub(super) fn new(now: Instant) -> Self {
        let (links, liveness, backlog, last_dial_error) = Default::default();
        Self {
            status: Status::Alive,
            links,
            dial: Dial::Idle,
            liveness,
            backlog,
            last_heard: now,
            fin_unreliable: false,
            last_dial_error,
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.status, Status::Dead | Status::GivenUp)
    }

    /// Whether anything more can come from it.
    pub(super) fn is_connected(&self) -> bool {
        !self.links.is_empty() || self.dial == Dial::Pending
    }

    /// Its links and its liveness connections.
    pub(super) fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.links.iter().chain(&self.liveness.open).copied()
    }

    /// Records that it is gone or suspect, and drops its queued messages and any planned redial.
    pub(super) fn end(&mut self, status: Status) {
        self.status = status;
        self.backlog = Vec::new();
        if self.dial != Dial::Pending {
            self.dial = Dial::Idle;
        }
    }
}

/// The ranks that `rank` dials at the start: those `2^k` ahead of it in ring order. Where two ranks
/// are each a power of two ahead of the other, only the lower one dials.
pub(super) fn initial_dials(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let steps = (0..usize::BITS).map(|k| 1 << k).take_while(move |&step: &usize| step < size);
    steps
        .filter(move |step| !(size - step).is_power_of_two() || rank + step < size)
        .map(move |step| (rank + step) % size)
}
