//! The engine's state for one group: who is in it, what was called, and whether it has failed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::board::BoardState;
use super::call::{Call, CallLog, Stamp, mix};
use super::notice::Position;
use super::window::WindowState;
use crate::rendezvous::Members;
use crate::{Conduit, Error, ErrorKind, Result};

/// A group's name on the wire. All members derive it from what they agreed on to make the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable, Serialize, Deserialize)]
#[repr(transparent)]
pub(super) struct GroupId(u64);

impl GroupId {
    pub(super) const WORLD: Self = Self(1);

    pub(super) fn derive(self, words: impl IntoIterator<Item = u64>) -> Self {
        Self(words.into_iter().fold(self.0, mix))
    }
}

/// Puts a call into words, such as `all_reduce(1024 × f32, sum)`.
pub type Describe = fn(&Call) -> String;

pub(super) struct Context {
    pub(super) id: GroupId,
    /// The world's rank of each member.
    pub(super) members: Arc<[usize]>,
    /// This rank's place in `members`.
    pub(super) rank: usize,
    pub(super) log: CallLog,
    /// The first cause. Once set, every call on the group fails with it.
    pub(super) failure: Option<Error>,
    pub(super) board: BoardState,
    pub(super) windows: FxHashMap<u64, WindowState>,
    /// Each also has an owner outside the engine, so it is never dropped under the lock.
    pub(super) conduits: FxHashMap<u64, Arc<dyn Conduit>>,
    /// What members last answered to a roll call, and when, by the world's rank.
    pub(super) roll: HashMap<usize, (Position, Instant)>,
    /// The handles and the tasks that keep the group open.
    pub(super) holders: usize,
    pub(super) describe: Describe,
    pub(super) names: Members,
}

impl Context {
    pub(super) fn new(
        id: GroupId,
        members: Arc<[usize]>,
        rank: usize,
        describe: Describe,
        names: Members,
    ) -> Self {
        let (board, windows, conduits, roll) = Default::default();
        let log = CallLog::new();
        Self {
            id,
            members,
            rank,
            log,
            failure: None,
            board,
            windows,
            conduits,
            roll,
            holders: 1,
            describe,
            names,
        }
    }

    /// This rank's number in the world.
    pub(super) fn me(&self) -> usize {
        self.members[self.rank]
    }

    pub(super) fn world_rank(&self, rank: usize) -> Result<usize> {
        self.members.get(rank).copied().ok_or_else(|| {
            let message = format!("rank {rank} is outside this group of {}", self.members.len());
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }

    /// Gives up the writes to the world's rank `peer` on one conduit, or else on all.
    pub(super) fn abandon(&self, peer: usize, number: Option<u64>) {
        let Some(rank) = self.members.iter().position(|&member| member == peer) else { return };
        let wanted = self.conduits.iter().filter(|&(&own, _)| number.is_none_or(|n| n == own));
        wanted.for_each(|(_, conduit)| conduit.abandon(rank));
    }

    /// Compares `peer`'s call with the one that this rank made in the same place, if any.
    pub(super) fn compare(&self, peer: usize, theirs: &Stamp) -> Result<()> {
        match self.log.get(theirs.seq) {
            Some(mine) if mine.call != theirs.call => Err(self.mismatch(peer, theirs, &mine)),
            _ => Ok(()),
        }
    }

    #[cold]
    pub(super) fn mismatch(&self, peer: usize, theirs: &Stamp, mine: &Stamp) -> Error {
        let called = |stamp: &Stamp| format!("called {}", (self.describe)(&stamp.call));
        let place = format!("the ranks differ in call #{}", self.log.ordinal(mine.seq));
        let remedy = "all ranks must make the same calls in the same order";
        self.contrast(peer, &called(theirs), &called(mine), remedy).during(place)
    }

    /// The error for `peer` having done one thing and this rank another.
    pub(super) fn contrast(&self, peer: usize, theirs: &str, mine: &str, remedy: &str) -> Error {
        let (them, me) = (self.names.name(peer), self.names.name(self.me()));
        let message = format!("{them} {theirs}, but {me} {mine}; {remedy}");
        Error::new(ErrorKind::Mismatch, message).blaming([peer.min(self.me()), peer.max(self.me())])
    }
}

/// The groups that are open, and what must be remembered about those that are not.
#[derive(Default)]
pub(super) struct Contexts {
    pub(super) open: Slab<Context>,
    by_id: FxHashMap<GroupId, usize>,
    /// How many calls each dropped group had seen.
    pub(super) dropped: FxHashMap<GroupId, u64>,
    /// Groups that failed on another rank before this one made them.
    pub(super) stillborn: FxHashMap<GroupId, Error>,
}

impl Contexts {
    pub(super) fn insert(&mut self, mut context: Context) -> usize {
        let id = context.id;
        context.failure = self.stillborn.remove(&id).or(context.failure);
        let index = self.open.insert(context);
        self.by_id.insert(id, index);
        index
    }

    pub(super) fn remove(&mut self, index: usize) {
        let context = self.open.remove(index);
        self.by_id.remove(&context.id);
        self.dropped.insert(context.id, context.log.calls());
    }

    pub(super) fn index(&self, id: GroupId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// Whether nothing will ever again be received on the group.
    pub(super) fn is_over(&self, id: GroupId) -> bool {
        match self.index(id) {
            Some(index) => self.open[index].failure.is_some(),
            None => self.dropped.contains_key(&id) || self.stillborn.contains_key(&id),
        }
    }
}
