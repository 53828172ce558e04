//! The engine's state for one group: who is in it, what was called, and whether it has failed.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use slab::Slab;
use tenon_bootstrap::Members;
use tenon_transport_core::rma::RmaChannel;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::board::BoardState;
use super::call::{Call, CallLog, Stamp, mix};
use super::notice::Position;
use super::tally::{Closed, Tally};
use super::window::WindowState;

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

pub(super) const SAME_CALLS: &str = "all ranks must make the same calls in the same order";

/// Which of a group's messages can still be received. Only a group that failed for the loss of a
/// rank keeps any after its failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Remains {
    Nothing,
    /// Point-to-point messages.
    Messages,
    All,
}

impl Remains {
    pub(super) fn after(failure: &Error) -> Self {
        if failure.kind() == ErrorKind::RankFailed { Self::All } else { Self::Nothing }
    }

    pub(super) fn includes(self, collective: bool) -> bool {
        self >= if collective { Self::All } else { Self::Messages }
    }
}

pub(super) struct Context {
    pub(super) id: GroupId,
    /// A name that all the groups made by one call share, whatever their members.
    pub(super) family: GroupId,
    /// The world's rank of each member.
    pub(super) members: Arc<[usize]>,
    /// This rank's place in `members`.
    pub(super) rank: usize,
    pub(super) log: CallLog,
    /// The first cause. Once set, every call on the group fails with it, unless it can be
    /// [salvaged](super::salvage).
    pub(super) failure: Option<Error>,
    /// Whether a caller has been given the failure.
    pub(super) is_reported: Cell<bool>,
    /// Whether the failure ended a request that had been dropped to run on.
    pub(super) has_lost_request: bool,
    pub(super) remains: Remains,
    /// Whether a bad argument leaves the group usable when every member refuses the same call.
    pub(super) tolerates_refusals: bool,
    /// The number of the latest collective that this rank refused, and why it did.
    pub(super) refusal: Option<(u32, Error)>,
    pub(super) board: BoardState,
    pub(super) windows: FxHashMap<u64, WindowState>,
    /// Each also has an owner outside the engine, so it is never dropped under the lock.
    pub(super) conduits: FxHashMap<u64, Arc<dyn RmaChannel>>,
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
            family: id,
            members,
            rank,
            log,
            failure: None,
            is_reported: Cell::new(false),
            has_lost_request: false,
            remains: Remains::All,
            tolerates_refusals: false,
            refusal: None,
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

    /// The world's ranks of the members before and after this one, in a ring.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = usize> {
        let size = self.members.len();
        [1, size - 1]
            .into_iter()
            .take(size - 1)
            .map(move |step| self.members[(self.rank + step) % size])
    }

    /// Gives a caller the group's failure, if it has one.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err).inspect_err(|_| self.is_reported.set(true))
    }

    /// The group's failure, if no caller has been given it and it belies a call that seemed to
    /// succeed: it is a mismatch, or it ended a dropped request.
    pub(super) fn take_unreported(&self) -> Option<Error> {
        let is_news = !self.is_reported.get();
        let matters = |error: &Error| self.has_lost_request || error.kind() == ErrorKind::Mismatch;
        self.check().err().filter(|error| is_news && matters(error))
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
        if let Some((_, cause)) = self.refusal.as_ref().filter(|(seq, _)| *seq == mine.seq) {
            return cause.clone();
        }
        let called = |stamp: &Stamp| format!("called {}", (self.describe)(&stamp.call));
        let place = format!("the ranks differ in call #{}", self.log.ordinal(mine.seq));
        self.contrast(peer, &called(theirs), &called(mine), SAME_CALLS).during(place)
    }

    /// The error for `peer` having done one thing and this rank another.
    pub(super) fn contrast(&self, peer: usize, theirs: &str, mine: &str, remedy: &str) -> Error {
        contrast(&self.names, [(peer, theirs), (self.me(), mine)], remedy)
    }
}

/// The error for two ranks having done different things.
pub(super) fn contrast(names: &Members, deeds: [(usize, &str); 2], remedy: &str) -> Error {
    let [(peer, theirs), (me, mine)] = deeds;
    let message = format!("{} {theirs}, but {} {mine}; {remedy}", names.name(peer), names.name(me));
    Error::new(ErrorKind::Mismatch, message).blaming([peer.min(me), peer.max(me)])
}

/// The groups that are open, and what must be remembered about those that are not.
#[derive(Default)]
pub(super) struct Contexts {
    pub(super) open: Slab<Context>,
    by_id: FxHashMap<GroupId, usize>,
    /// The groups on which this rank will make no more calls. They may be open still, while it
    /// leaves the job.
    pub(super) closed: FxHashMap<GroupId, Closed>,
    /// The tallies of neighbours that have closed a group before this rank.
    pub(super) tallies: FxHashMap<GroupId, Vec<(usize, Tally)>>,
    /// Groups that failed on another rank before this one made them.
    pub(super) stillborn: FxHashMap<GroupId, Error>,
}

impl Contexts {
    pub(super) fn insert(&mut self, mut context: Context) -> usize {
        let id = context.id;
        context.failure = self.stillborn.remove(&id).or(context.failure);
        context.remains = context.failure.as_ref().map_or(Remains::All, Remains::after);
        let index = self.open.insert(context);
        self.by_id.insert(id, index);
        index
    }

    pub(super) fn remove(&mut self, index: usize) -> Context {
        let context = self.open.remove(index);
        self.by_id.remove(&context.id);
        if let Some(closed) = self.closed.get_mut(&context.id) {
            closed.is_sound &= context.failure.is_none();
        }
        context
    }

    pub(super) fn index(&self, id: GroupId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// Whether the group has failed or been dropped.
    pub(super) fn is_over(&self, id: GroupId) -> bool {
        match self.index(id) {
            Some(index) => self.open[index].failure.is_some(),
            None => self.closed.contains_key(&id) || self.stillborn.contains_key(&id),
        }
    }

    pub(super) fn remains(&self, id: GroupId) -> Remains {
        match self.index(id) {
            Some(index) => self.open[index].remains,
            None if self.closed.contains_key(&id) => Remains::Nothing,
            None => self.stillborn.get(&id).map_or(Remains::All, Remains::after),
        }
    }
}
