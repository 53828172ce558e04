//! One open group: who is in it and what this rank has called, and the errors for calls that
//! differ.

use std::sync::Arc;

use tenon_bootstrap::Members;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::Health;
use crate::wire::{Call, CallLog, GroupId, Stamp};

/// Puts a call into words, such as `all_reduce(1024 × f32, sum)`.
pub type Describe = fn(&Call) -> String;

/// The remedy for most mismatches.
pub(crate) const SAME_CALLS: &str = "all ranks must make the same calls in the same order";

/// This rank's collectives on a GPU. They are not in the group's log, since the host does not see a
/// graph replay them. Kernels compare them with each other, and this count is for finding one that
/// has met a collective on the host.
#[derive(Default)]
pub(crate) struct DeviceCalls {
    /// How many were not captured.
    eager: u64,
    has_captured: bool,
    last: Call,
}

impl DeviceCalls {
    pub(crate) fn record(&mut self, call: Call, is_captured: bool) {
        if is_captured {
            self.has_captured = true;
        } else {
            (self.eager, self.last) = (self.eager + 1, call);
        }
    }

    /// How many there have been, unless a graph may have added to them.
    pub(crate) fn exact(&self) -> Option<u64> {
        (!self.has_captured).then_some(self.eager)
    }
}

/// The engine's state for one communicator.
pub(crate) struct GroupState {
    pub(crate) id: GroupId,
    /// A name that all the groups made by one call share, as the groups of one `split` do.
    pub(crate) family: GroupId,
    /// The world rank of each member.
    pub(crate) members: Arc<[usize]>,
    /// This rank's place in `members`.
    pub(crate) rank: usize,
    pub(crate) health: Health,
    /// How many handles and tasks keep the group open.
    pub(crate) holders: usize,
    /// This rank's collective calls on the group.
    pub(crate) log: CallLog,
    pub(crate) device_calls: DeviceCalls,
    /// Whether it only serves another group, through which the user hears of its failure.
    pub(crate) is_internal: bool,
    /// Whether a bad argument leaves the group usable when every member refuses the same call.
    pub(crate) tolerates_refusals: bool,
    /// The number of the latest collective that this rank refused, and why it did.
    refusal: Option<(u32, Error)>,
    pub(crate) describe: Describe,
    names: Members,
}

impl GroupState {
    pub(crate) fn new(
        id: GroupId,
        members: Arc<[usize]>,
        rank: usize,
        describe: Describe,
        names: Members,
    ) -> Self {
        Self {
            id,
            family: id,
            members,
            rank,
            health: Health::new(None),
            holders: 1,
            log: CallLog::new(),
            device_calls: DeviceCalls::default(),
            is_internal: false,
            tolerates_refusals: false,
            refusal: None,
            describe,
            names,
        }
    }

    /// This rank's number in the world.
    pub(crate) fn me(&self) -> usize {
        self.members[self.rank]
    }

    /// The world ranks of the members before and after this one, in a ring.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = usize> {
        let size = self.members.len();
        [1, size - 1]
            .into_iter()
            .take(size - 1)
            .map(move |step| self.members[(self.rank + step) % size])
    }

    /// Translates a rank of this group into the world's numbering.
    #[inline]
    pub(crate) fn world_rank(&self, rank: usize) -> Result<usize> {
        self.members.get(rank).copied().ok_or_else(|| self.no_such_rank(rank))
    }

    #[cold]
    fn no_such_rank(&self, rank: usize) -> Error {
        let message = format!("rank {rank} is outside this group of {}", self.members.len());
        Error::new(ErrorKind::InvalidArgument, message)
    }

    /// A number for a window or an RMA channel that all members are making now. It is the same on
    /// all of them, and never repeats, since making either includes a collective call. Zero is left
    /// for the shared scratch.
    pub(crate) fn next_number(&self) -> u64 {
        self.log.calls() + 1
    }

    /// Logs a collective that this rank refused to make because of `error`.
    pub(crate) fn record_refusal(&mut self, error: Error) {
        self.refusal = Some((self.log.record(Call::REFUSED).seq, error));
    }

    /// Compares `peer`'s call with the one that this rank made in the same place, if any.
    pub(crate) fn compare(&self, peer: usize, theirs: &Stamp) -> Result<()> {
        match self.log.get(theirs.seq) {
            Some(mine) if mine.call != theirs.call => Err(self.calls_differ(peer, theirs, &mine)),
            _ => Ok(()),
        }
    }

    /// The error, if any, for `peer` having reached the call `theirs`, which would be this rank's
    /// next, after only `count` collectives on a GPU.
    pub(crate) fn compare_device_calls(
        &self,
        peer: usize,
        theirs: &Stamp,
        count: u64,
    ) -> Option<Error> {
        let called = |call| format!("called {}", (self.describe)(call));
        (theirs.seq == self.log.calls() as u32 && count < self.device_calls.eager).then(|| {
            self.mismatch(peer, &called(&theirs.call), &called(&self.device_calls.last), SAME_CALLS)
        })
    }

    /// The error for two collective calls that have the same number and differ.
    #[cold]
    pub(crate) fn calls_differ(&self, peer: usize, theirs: &Stamp, mine: &Stamp) -> Error {
        if let Some((_, cause)) = self.refusal.as_ref().filter(|(seq, _)| *seq == mine.seq) {
            return cause.clone();
        }
        let called = |stamp: &Stamp| format!("called {}", (self.describe)(&stamp.call));
        let place = format!("the ranks differ in call #{}", self.log.ordinal(mine.seq));
        self.mismatch(peer, &called(theirs), &called(mine), SAME_CALLS).during(place)
    }

    /// The error for `peer` having done one thing and this rank another.
    pub(crate) fn mismatch(&self, peer: usize, theirs: &str, mine: &str, remedy: &str) -> Error {
        mismatch_between(&self.names, [(peer, theirs), (self.me(), mine)], remedy)
    }
}

/// The error for two ranks having done different things. Each comes with a phrase that follows its
/// name, such as "sent 4 elements".
pub(crate) fn mismatch_between(names: &Members, ranks: [(usize, &str); 2], remedy: &str) -> Error {
    let [(peer, theirs), (me, mine)] = ranks;
    let message = format!("{} {theirs}, but {} {mine}; {remedy}", names.name(peer), names.name(me));
    Error::new(ErrorKind::Mismatch, message).blaming([peer.min(me), peer.max(me)])
}
