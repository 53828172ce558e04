//! The contract between the engine and a piece of work such as one collective call.
//!
//! The engine holds no pointer into a task's memory. It asks for the bytes each time that it moves
//! some, so taking a task out of the engine is all that it takes to detach them. The exception is
//! registered memory, which a network card may be reading or writing. No thread leaves the engine
//! until the peers have confirmed that such access has stopped (see `progress::revocations`).

use std::any::Any;

use tenon_transport_core::{Error, Result};

use crate::activity::Activity;
use crate::connections::Connections;
use crate::groups::GroupState;
use crate::rma::{GroupRma, SharedScratch};
use crate::wire::{Call, Stamp};

/// A state machine that the engine drives from whichever thread is waiting.
///
/// A task names each of its transfers with a number of its own choosing.
///
/// # Safety
/// A device may reach a transfer's bytes with no further call. So from posting until the transfer
/// is complete, or the task has been handed back, [`source`](Self::source) and
/// [`target`](Self::target) must keep giving the same bytes, nothing else may write to either, and
/// nothing else may read a target. Only [`make_room`](Self::make_room) may still change a target.
pub unsafe trait Task: Any + Send {
    /// Posts the transfers that can start now, and returns whether none is left to post. The task
    /// is complete once that holds and its transfers have completed. The engine calls this when the
    /// task starts, and after any of its transfers completes.
    ///
    /// # Errors
    /// Whatever the task finds wrong. The error fails the task's group on every member.
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool>;

    /// Whether the task posts no transfers and needs at most one round in the shared scratch. The
    /// engine tries to complete such a task without entering it in its tables.
    fn is_brief(&self) -> bool {
        false
    }

    /// Whether the task receives a point-to-point message. If the task is dropped, the engine then
    /// passes that message on to the next matching receive.
    fn receives_message(&self) -> bool {
        false
    }

    /// Whether the task sends a point-to-point message from the host's memory, as its only send. The
    /// engine can then withdraw that send.
    fn sends_message(&self) -> bool {
        false
    }

    /// Whether the task is a point-to-point receive that sends no message, from any kind of memory.
    /// Dropping it before it has matched one loses nothing.
    fn only_receives(&self) -> bool {
        self.receives_message() && !self.sends_message()
    }

    /// Called when a point-to-point receive has matched a message of `len` bytes, before its
    /// [`target`](Self::target) is first asked for. A receive of unknown size allocates here.
    ///
    /// # Errors
    /// If there is no memory for the message. The error fails the task's group on every member.
    fn make_room(&mut self, transfer: usize, len: usize) -> Result<()> {
        let _ = (transfer, len);
        Ok(())
    }

    /// Whether its data lies in an accelerator's memory, and so moves by a protocol of its own.
    fn is_on_accelerator(&self) -> bool {
        false
    }

    /// The whole message of a send.
    fn source(&self, transfer: usize) -> &[u8] {
        let _ = transfer;
        &[]
    }

    /// Where a receive goes, or `None` to have it passed to [`absorb`](Self::absorb).
    fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        let _ = transfer;
        None
    }

    /// The sender, as a member of the group, and the number of elements of a message that the task has received
    /// into an accelerator's memory.
    fn received_on_accelerator(&self) -> Option<(usize, usize)> {
        None
    }

    /// Its number among its group's collectives on a GPU, from
    /// [`count_device_call`](crate::Communicator::count_device_call). A timeout then names the
    /// members that have made fewer.
    fn device_call(&self) -> Option<u64> {
        None
    }

    /// What the task waits for on this rank itself, if anything, as a phrase for a timeout's
    /// message.
    fn local_cause(&self) -> Option<&'static str> {
        None
    }

    /// Consumes the piece of a received message that starts at `offset`, as a reduction does. The
    /// offset is a multiple of eight.
    fn absorb(&mut self, transfer: usize, offset: usize, piece: &[u8]) {
        let _ = (transfer, offset, piece);
    }

    /// Called when a transfer of `len` bytes, with the world rank `peer`, has completed.
    fn completed(&mut self, transfer: usize, peer: usize, len: usize) {
        let _ = (transfer, peer, len);
    }
}

/// A transfer that a task has asked for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Post {
    /// Whether it is a send, and not a receive.
    pub(crate) sends: bool,
    /// A world rank; `None` receives from any.
    pub(crate) peer: Option<usize>,
    pub(crate) transfer: usize,
    pub(crate) tag: u64,
    pub(crate) len: usize,
}

/// What a task can do while it advances. Its methods take group ranks.
pub struct Io<'a> {
    pub(crate) group: &'a GroupState,
    pub(crate) rma: &'a mut GroupRma,
    pub(crate) connections: &'a mut Connections,
    pub(crate) posts: &'a mut Vec<Post>,
    pub(crate) stamp: &'a Stamp,
    pub(crate) activity: Activity,
}

impl Io<'_> {
    /// Sends the `len` bytes of [`Task::source`]. Only the low 63 bits of `tag` count.
    ///
    /// # Errors
    /// `InvalidArgument` if the group has no rank `to`.
    #[inline]
    pub fn send(&mut self, transfer: usize, to: usize, tag: u64, len: usize) -> Result<()> {
        let peer = Some(self.group.world_rank(to)?);
        self.posts.push(Post { sends: true, peer, transfer, tag, len });
        Ok(())
    }

    /// Receives from one rank, or from any. A message of a collective must have exactly `len`
    /// bytes, and any other at most that.
    ///
    /// # Errors
    /// `InvalidArgument` if the group has no rank `from`.
    #[inline]
    pub fn recv(
        &mut self,
        transfer: usize,
        from: Option<usize>,
        tag: u64,
        len: usize,
    ) -> Result<()> {
        let peer = from.map(|from| self.group.world_rank(from)).transpose()?;
        self.posts.push(Post { sends: false, peer, transfer, tag, len });
        Ok(())
    }

    /// Asks to be advanced again at once: the task stopped only to let others have a turn.
    pub fn yield_now(&mut self) {
        self.activity.worked = true;
        self.activity.polls = true;
    }

    /// Asks to be advanced again soon, because the task waits for something that cannot wake a
    /// sleeping thread, such as an RDMA write.
    pub fn poll_later(&mut self) {
        self.activity.polls = true;
        self.activity.cannot_wake = true;
    }

    /// Notes that peers count on the task though it has sent them nothing, so that it cannot be
    /// withdrawn, and leaving the job waits for it.
    pub fn commit(&mut self) {
        self.activity.commits = true;
    }

    /// Notes that the task waits for the member `rank` other than through a transfer, so that a
    /// timeout names that rank.
    ///
    /// # Errors
    /// If that rank is gone, and all that it sent has been read.
    pub fn wait_for(&mut self, rank: usize) -> Result<()> {
        self.activity.wait_for(self.group.world_rank(rank)?, self.connections).map(drop)
    }

    /// The group rank of the world rank `peer`, if that is a member.
    pub fn member(&self, peer: usize) -> Option<usize> {
        self.group.members.iter().position(|&member| member == peer)
    }

    /// A `Mismatch` error which says that the member `rank` did `theirs`, but this rank did `mine`.
    #[cold]
    pub fn mismatch(&self, rank: usize, theirs: &str, mine: &str, remedy: &str) -> Error {
        let mismatch = |peer| self.group.mismatch(peer, theirs, mine, remedy);
        self.group.world_rank(rank).map_or_else(|error| error, mismatch)
    }

    /// The address of the `len` bytes that `rank` publishes in the shared scratch in `round`. It is
    /// `None` before [`SharedScratch::enter`] has succeeded, or if a slot cannot hold `len` bytes.
    #[inline]
    pub fn slot(&self, rank: usize, round: u64, len: usize) -> Option<*mut u8> {
        self.rma.scratch.slot(rank, round, len)
    }

    /// The group's shared scratch, which works only if all its ranks share memory.
    #[inline]
    pub fn shared_scratch(&mut self) -> SharedScratch<'_> {
        SharedScratch::new(
            self.group,
            &mut self.rma.scratch,
            self.connections,
            self.stamp,
            &mut self.activity,
        )
    }
}

/// A task, and the call that it carries out.
pub struct Work {
    /// What the call's peers must agree with.
    pub call: Call,
    /// Whether all members make the call, in the same order.
    pub collective: bool,
    /// The state machine.
    pub task: Box<dyn Task>,
}

/// A task that has left the engine, and how it ended.
pub struct Finished {
    /// The task, to be reused or to have its buffers taken back.
    pub task: Box<dyn Task>,
    /// How it ended.
    pub result: Result<()>,
}

impl std::fmt::Debug for Work {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Work").field("call", &self.call).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Finished {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Finished").field("result", &self.result).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Io<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Io").field("stamp", &self.stamp).finish_non_exhaustive()
    }
}
