//! What a link needs from the layer above it, which owns the tasks and their buffers.

use tenon_transport_core::Result;

use super::MatchQueue;
use crate::memory::Mapping;
use crate::wire::{Envelope, GroupId, Header};

/// The task and the transfer that a send or a receive belongs to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    pub(crate) task: usize,
    /// The number that the task chose for it.
    pub(crate) transfer: usize,
}

/// A posted receive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receive {
    pub(crate) owner: Owner,
    pub(crate) envelope: Envelope,
    /// Grows with each receive, so it both orders receives and names one in a CTS.
    pub(super) serial: u64,
    /// The room for the message, and once matched its length.
    pub(crate) len: usize,
    /// How many of those bytes have arrived.
    pub(super) filled: usize,
    /// Whether a CTS has been sent for it.
    pub(super) is_cleared: bool,
    /// Whether that CTS gave the sender a remote key to the receive's memory.
    pub(super) has_remote_key: bool,
}

impl Receive {
    pub(crate) fn new(owner: Owner, envelope: Envelope, serial: u64, len: usize) -> Self {
        Self { owner, envelope, serial, len, filled: 0, is_cleared: false, has_remote_key: false }
    }

    /// The same receive, matched with a message of `len` bytes.
    pub(crate) fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }
}

/// Which of a group's messages can still be received, from fewest to most. Only a group that failed
/// for the loss of a rank keeps any after its failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Receivable {
    Nothing,
    PointToPoint,
    All,
}

impl Receivable {
    /// Whether a collective's message, or else a point-to-point one, can be received.
    pub(crate) fn includes(self, collective: bool) -> bool {
        self >= if collective { Self::All } else { Self::PointToPoint }
    }
}

/// The owner of the transfers that links carry. A link keeps no pointer to a transfer's bytes, and
/// asks for them here each time that it moves some. `peer` is always a rank of the world.
pub(crate) trait UpperLayer {
    /// A number above all earlier ones, which orders receives and arrivals across links.
    fn next_serial(&mut self) -> u64;

    /// How many transfers have been posted, on any link, and have not completed.
    fn open_transfers(&self) -> usize;

    /// The unmatched receives that take a message from any rank, oldest first.
    fn wildcards(&mut self) -> &mut MatchQueue<Envelope, Receive>;

    /// The whole message of a send.
    fn source(&self, owner: Owner) -> &[u8];

    /// Where a receive's bytes go, or `None` if they must be passed to [`absorb`](Self::absorb).
    fn target(&mut self, owner: Owner) -> Option<&mut [u8]>;

    /// Hands a receive that has no target the piece of its message that starts at `offset`.
    fn absorb(&mut self, owner: Owner, offset: usize, piece: &[u8]);

    /// Matches `receive` with the message that `header` heads, and returns it with that message's
    /// length. Returns `None`, and sees to it that the group fails, if the two calls disagree.
    fn accept(&mut self, peer: usize, receive: Receive, header: &Header) -> Option<Receive>;

    /// Checks the call behind a frame that matched nothing. Returns whether to keep the frame.
    fn check_unmatched(&mut self, peer: usize, header: &Header) -> bool;

    /// Completes a send of `len` bytes.
    fn sent(&mut self, owner: Owner, peer: usize, len: usize);

    /// Ends a send that its receiver will never match. Returns `false` if the task cannot end that
    /// way, and the send must go on waiting.
    fn withdrawn(&mut self, owner: Owner) -> bool;

    /// Whether this rank has dropped the group and stays in the job, so that nothing else would tell
    /// a sender to stop waiting for it.
    fn declines(&self, group: GroupId) -> bool;

    /// Completes a receive whose message is whole.
    fn received(&mut self, receive: Receive, peer: usize);

    /// Whether the group of `task` has failed.
    fn has_failed(&self, task: usize) -> bool;

    /// Whether the group has failed or been dropped.
    fn is_over(&self, group: GroupId) -> bool;

    /// The memory and the offset at which the payload of a `Put` frame goes, or `None` if its
    /// window has been dropped. Fails if the put is out of bounds.
    fn window_target(&self, header: &Header) -> Result<Option<(Mapping, usize)>>;

    /// Applies a `Signal` frame, unless its window has been dropped.
    fn raise_signal(&self, peer: usize, header: &Header) -> Result<()>;

    /// Hands `receive` the next piece of its message, by whichever way it takes bytes.
    fn deliver(&mut self, receive: &mut Receive, piece: &[u8]) {
        match self.target(receive.owner) {
            Some(target) => target[receive.filled..][..piece.len()].copy_from_slice(piece),
            None => self.absorb(receive.owner, receive.filled, piece),
        }
        receive.filled += piece.len();
    }
}
