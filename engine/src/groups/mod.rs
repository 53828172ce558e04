//! The table of communicators: the groups that are open, and what is remembered of the others.
//!
//! A group has two names. Its [`GroupId`] is the same on all members and crosses the wire. Its
//! index in [`Groups::open`] is this rank's own, and is reused once the group has been dropped.

mod health;
mod state;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use slab::Slab;
use tenon_transport_core::Error;

use self::health::Health;
pub(crate) use self::health::receivable_after;
pub use self::state::Describe;
pub(crate) use self::state::{GroupState, SAME_CALLS, mismatch_between};
use crate::protocol::Receivable;
use crate::wire::{CallSummary, GroupId};

/// What is remembered of a group on which this rank will make no more calls.
#[derive(Clone, Copy)]
pub(crate) struct Closed {
    pub(crate) summary: CallSummary,
    /// Whether the group is not known to have failed, so that a mismatch is still worth reporting.
    pub(crate) is_healthy: bool,
    pub(crate) describe: Describe,
}

/// Every group that this rank has made or heard of.
#[derive(Default)]
pub(crate) struct Groups {
    pub(crate) open: Slab<GroupState>,
    by_id: FxHashMap<GroupId, usize>,
    /// A group may be both open and closed, while its last tasks run or this rank leaves the job.
    pub(crate) closed: FxHashMap<GroupId, Closed>,
    /// Groups that failed on another rank before this one had made them.
    pub(crate) early_failures: FxHashMap<GroupId, Error>,
    /// For each [family](GroupState::family), the ranks that failed to make their group, and why.
    pub(crate) absent: FxHashMap<GroupId, BTreeMap<usize, Error>>,
}

impl Groups {
    /// Opens a group, and returns its index. It starts out failed if that has been reported
    /// already, if a `cause` is given, or if a member will never make it.
    pub(crate) fn insert(&mut self, mut state: GroupState, cause: Option<&Error>) -> usize {
        let absent = self.absent.get(&state.family);
        let absence = absent.and_then(|ranks| state.members.iter().find_map(|r| ranks.get(r)));
        let id = state.id;
        state.health = Health::new(self.early_failures.remove(&id).or(cause.or(absence).cloned()));
        let index = self.open.insert(state);
        self.by_id.insert(id, index);
        index
    }

    pub(crate) fn remove(&mut self, index: usize) -> GroupState {
        let state = self.open.remove(index);
        self.by_id.remove(&state.id);
        if let Some(closed) = self.closed.get_mut(&state.id) {
            closed.is_healthy &= !state.health.has_failed();
        }
        state
    }

    pub(crate) fn index(&self, id: GroupId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// The open groups that have not failed, with their indices.
    pub(crate) fn healthy(&self) -> impl Iterator<Item = (usize, &GroupState)> {
        self.open.iter().filter(|(_, state)| !state.health.has_failed())
    }

    /// Whether the group has failed or been dropped.
    pub(crate) fn is_over(&self, id: GroupId) -> bool {
        match self.index(id) {
            Some(index) => self.open[index].health.has_failed(),
            None => self.closed.contains_key(&id) || self.early_failures.contains_key(&id),
        }
    }

    /// Which messages of the group are worth keeping, whether or not this rank has made it yet.
    pub(crate) fn receivable(&self, id: GroupId) -> Receivable {
        match self.index(id) {
            Some(index) => self.open[index].health.receivable,
            None if self.closed.contains_key(&id) => Receivable::Nothing,
            None => self.early_failures.get(&id).map_or(Receivable::All, receivable_after),
        }
    }
}
