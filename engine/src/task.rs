//! The contract between the engine and a piece of work such as one collective call.
//!
//! The engine holds no pointer into a task's memory. It asks for the bytes each time that it moves
//! some, so taking a task out of the engine is all that it takes to detach them. Only registered
//! memory is left with a device, and no thread leaves the engine until `reclaim` has that back.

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
/// nothing else may read a target. The same goes for [`device_bytes`](Self::device_bytes).
pub unsafe trait Task: Any + Send {
    /// Starts what can start, and returns whether nothing is left to start. The task is complete
    /// once that holds and its transfers are. Called at first, and after any transfer completes.
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool>;

    /// Whether it makes no transfers, and takes no longer than one round on the board.
    fn is_brief(&self) -> bool {
        false
    }

    /// Whether it receives a point-to-point message, which must not be lost if it is dropped.
    fn receives_message(&self) -> bool {
        false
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

    /// The bytes of a transfer that lie in an accelerator's registered memory. The engine only looks
    /// their address up, and never asks for them as a source or a target. A receive that gives some
    /// must be met by [`Io::put`].
    fn device_bytes(&self, transfer: usize) -> Option<*const [u8]> {
        let _ = transfer;
        None
    }

    /// What it waits for on this rank itself, if anything, for the words of a timeout.
    fn local_cause(&self) -> Option<&'static str> {
        None
    }

    /// Takes the piece of a message that starts at `offset`, which is a multiple of eight.
    fn absorb(&mut self, transfer: usize, offset: usize, piece: &[u8]) {
        let _ = (transfer, offset, piece);
    }

    /// Notes that a transfer of `len` bytes, with the world's rank `peer`, is complete.
    fn completed(&mut self, transfer: usize, peer: usize, len: usize) {
        let _ = (transfer, peer, len);
    }
}

/// A transfer that a task has asked for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Post {
    pub(crate) sends: bool,
    /// Whether a send must wait for a grant, however small it is.
    pub(crate) is_on_device: bool,
    /// The world's rank; `None` receives from any.
    pub(crate) peer: Option<usize>,
    pub(crate) transfer: usize,
    pub(crate) tag: u64,
    pub(crate) len: usize,
}

/// What a task can do while it advances. Ranks are its group's.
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
    #[inline]
    pub fn send(&mut self, transfer: usize, to: usize, tag: u64, len: usize) -> Result<()> {
        let peer = Some(self.group.world_rank(to)?);
        self.posts.push(Post { sends: true, is_on_device: false, peer, transfer, tag, len });
        Ok(())
    }

    /// Like [`send`](Self::send) for the bytes of [`Task::device_bytes`], which go by grant and put alone.
    pub fn put(&mut self, transfer: usize, to: usize, tag: u64, len: usize) -> Result<()> {
        let peer = Some(self.group.world_rank(to)?);
        self.posts.push(Post { sends: true, is_on_device: true, peer, transfer, tag, len });
        Ok(())
    }

    /// Receives from one rank, or from any. A message of a collective must have exactly `len`
    /// bytes, and any other at most that.
    #[inline]
    pub fn recv(
        &mut self,
        transfer: usize,
        from: Option<usize>,
        tag: u64,
        len: usize,
    ) -> Result<()> {
        let peer = from.map(|from| self.group.world_rank(from)).transpose()?;
        self.posts.push(Post { sends: false, is_on_device: false, peer, transfer, tag, len });
        Ok(())
    }

    /// Asks to be advanced again at once: the task stopped only to let others have a turn.
    pub fn yield_now(&mut self) {
        self.activity.worked = true;
        self.activity.polls = true;
    }

    /// Asks to be advanced again soon: the task waits for something that wakes nobody.
    pub fn poll_later(&mut self) {
        self.activity.polls = true;
        self.activity.naps = true;
    }

    /// The error for the member `rank` having done one thing, and this rank another.
    #[cold]
    pub fn mismatch(&self, rank: usize, theirs: &str, mine: &str, remedy: &str) -> Error {
        let contrast = |peer| self.group.mismatch(peer, theirs, mine, remedy);
        self.group.world_rank(rank).map_or_else(|error| error, contrast)
    }

    /// The address of the `len` bytes that `rank` publishes on the board in `round`, once the task
    /// has entered it.
    #[inline]
    pub fn slot(&self, rank: usize, round: u64, len: usize) -> Option<*mut u8> {
        self.rma.scratch.slot(rank, round, len)
    }

    /// The group's board, for a group whose ranks all share memory.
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
