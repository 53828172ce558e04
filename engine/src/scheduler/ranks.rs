//! What this rank knows of the fate of the others, and of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tenon_bootstrap::Losses;
use tenon_bootstrap::inspect::Fate;
use tenon_transport_core::Error;

/// Why another rank has failed.
struct Failure {
    error: Error,
    /// Whether the rank is certain to take no further part. One that fell silent may be running.
    is_dead: bool,
}

/// Which ranks have failed, left or become unreachable. All are world ranks.
#[derive(Default)]
pub(crate) struct RankStatus {
    /// Ranks that died, fell silent or aborted. No group that holds one can work.
    failed: BTreeMap<usize, Failure>,
    /// Ranks that have left, and whether that is proven by their own goodbye. A refused connection
    /// only suggests it.
    left: BTreeMap<usize, bool>,
    /// Ranks whose data connection with this one has broken.
    pub(crate) cut: BTreeSet<usize>,
    /// Why this rank itself is out of the job, once it is.
    pub(crate) fatal: Option<Error>,
    /// A copy for the service, which tells newcomers whose numbers are free.
    pub(crate) losses: Arc<Losses>,
}

impl RankStatus {
    /// Notes that `rank` has failed, and returns the first cause that was given for that.
    pub(crate) fn mark_failed(&mut self, rank: usize, is_dead: bool, error: Error) -> Error {
        self.losses.note(rank, Fate::Failed);
        self.failed.entry(rank).or_insert(Failure { error, is_dead }).error.clone()
    }

    /// Records that `rank` has left. Once that is proven, it stays so.
    pub(crate) fn mark_left(&mut self, rank: usize, is_proven: bool) {
        self.losses.note(rank, Fate::Left);
        *self.left.entry(rank).or_default() |= is_proven;
    }

    /// If `rank` has failed, whether it is certain to be dead.
    pub(crate) fn failed(&self, rank: usize) -> Option<bool> {
        self.failed.get(&rank).map(|failure| failure.is_dead)
    }

    /// If `rank` has left, whether a goodbye proves it.
    pub(crate) fn left(&self, rank: usize) -> Option<bool> {
        self.left.get(&rank).copied()
    }

    /// Whether `rank` has failed or left.
    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        self.failed(rank).is_some() || self.left(rank).is_some()
    }

    /// Whether `rank` has left or is dead, and so will receive nothing more.
    pub(crate) fn has_ended(&self, rank: usize) -> bool {
        self.left(rank).is_some() || self.failed(rank) == Some(true)
    }

    /// Why a group of `members` cannot work, if this rank is out of the job or one has failed.
    pub(crate) fn failure_among(&self, members: &[usize]) -> Option<&Error> {
        let failed = || members.iter().find_map(|rank| self.failed.get(rank));
        self.fatal.as_ref().or_else(|| Some(&failed()?.error))
    }
}
