//! Payloads that leave from registered memory, and land in it, with no copy.
//!
//! A CTS or a `WindowKey` frame may carry a [`RemoteRegion`], which is the remote key to some of
//! the receiver's memory. The sender then sends a `Placed` header and writes the payload by RDMA,
//! and the receiver reads no further until that many more bytes have landed. With no remote key, a
//! payload in registered memory is still sent straight from there into the stream.
//!
//! A rank *revokes* a key by sending a `Revoke` frame, which asks the peer to stop using it.
//! Invalidating the key in the card instead would make a write in flight break the pair, which
//! other groups and the survivors of a failure still need. The peer's `Revoked` follows all that it
//! has written, and shows that it has received all that was sent before the `Revoke`.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenon_transport_core::{Buffer, Result};

use super::{Link, MAX_WAITING, Owner, Put, Transmit};
use crate::memory::{Part, Regions, Registration};
use crate::wire::{GroupId, Header, Kind, Stamp, violation};

/// A range of the peer's registered memory, with its remote key.
#[derive(Clone)]
pub(super) struct RemoteRegion {
    key: Arc<[u8]>,
    offset: usize,
    len: usize,
}

impl RemoteRegion {
    /// Describes `bytes` to the peer, if they are registered.
    pub(super) fn encode(regions: &Regions, bytes: *const [u8]) -> Option<Vec<u8>> {
        let Part { buffer, offset } = regions.find(bytes)?;
        let words = [offset as u64, bytes.len() as u64];
        Some([bytemuck::bytes_of(&words), &buffer.remote_key()].concat())
    }

    /// Reads what the peer's [`encode`](Self::encode) made.
    pub(super) fn decode(metadata: &[u8]) -> Result<Self> {
        let decoded = metadata.split_first_chunk::<16>().and_then(|(words, key)| {
            let [offset, len] = bytemuck::cast::<_, [u64; 2]>(*words).map(usize::try_from);
            let (offset, len) = (offset.ok()?, len.ok()?);
            offset.checked_add(len).map(|_| Self { key: key.into(), offset, len })
        });
        decoded.ok_or_else(|| violation("an unreadable remote key"))
    }

    /// The `len` bytes at `offset`, if they lie within it.
    pub(super) fn part(&self, offset: usize, len: usize) -> Option<Self> {
        let fits = offset <= self.len && len <= self.len - offset;
        fits.then(|| Self { key: self.key.clone(), offset: self.offset + offset, len })
    }
}

/// A clear to send (CTS) for one message.
pub(super) struct Cts {
    /// Names the receive. The message's data frames carry it as their tag.
    pub(super) serial: u64,
    /// The receive's buffer if it is registered, with the call that the receiver made.
    pub(super) target: Option<Box<(RemoteRegion, Stamp)>>,
}

impl Cts {
    /// Where `message` may be put. A message whose call or length differs from the receive's will
    /// be refused, and so must not touch the receiver's memory.
    pub(super) fn target_for(self, message: &Header) -> Option<RemoteRegion> {
        let (target, stamp) = *self.target?;
        (stamp == message.stamp && target.len as u64 == message.len).then_some(target)
    }
}

/// The payload of one frame, in registered memory.
pub(super) struct ZeroCopy {
    pub(super) source: Part,
    /// Where it is put; `None` if it goes through the stream.
    pub(super) target: Option<RemoteRegion>,
}

impl ZeroCopy {
    /// The write that carries the bytes `unsent` of this payload.
    pub(super) fn transmit(&self, unsent: Range<usize>) -> Transmit<'_> {
        let Part { buffer, offset } = &self.source;
        let (source, range) = (&**buffer, offset + unsent.start..offset + unsent.end);
        match &self.target {
            Some(RemoteRegion { key, offset, .. }) => {
                Transmit::Put { source, range, remote_key: key, offset: offset + unsent.start }
            }
            None => Transmit::Send { source, range },
        }
    }
}

/// What completes once a frame's payload is no longer needed.
#[derive(Clone, Copy)]
pub(super) enum Completion {
    Nothing,
    /// A piece of a task's message, with the message's length if it is the last.
    Piece(Owner, Option<usize>),
    /// A window's put or signal, of which this frame is the last.
    Put,
}

impl Completion {
    /// For the frame that `header` heads, whose payload starts at `offset` of its message.
    #[inline]
    pub(super) fn piece(owner: Owner, offset: usize, header: &Header) -> Self {
        let end = offset + header.payload as usize;
        Self::Piece(owner, (end as u64 == header.len).then_some(end))
    }

    pub(super) fn owner(self) -> Option<Owner> {
        match self {
            Self::Piece(owner, _) => Some(owner),
            Self::Nothing | Self::Put => None,
        }
    }
}

/// The frames that have been written, and whose payloads the device may still read.
#[derive(Default)]
pub(super) struct InFlight {
    open: VecDeque<InFlightFrame>,
    /// All the bytes of registered memory that the pair has taken.
    pub(super) submitted: u64,
}

struct InFlightFrame {
    /// The frame completes once the device has released this many bytes in all.
    until: u64,
    completion: Completion,
    /// Keeps the payload registered until then.
    _source: Option<Arc<dyn Buffer>>,
}

impl InFlight {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Adds a frame that completes once all the bytes submitted so far have been released.
    pub(super) fn push(&mut self, completion: Completion, source: Option<Arc<dyn Buffer>>) {
        self.open.push_back(InFlightFrame { until: self.submitted, completion, _source: source });
    }

    /// Removes the oldest frame if the device has `released` its payload.
    pub(super) fn pop(&mut self, released: u64) -> Option<Completion> {
        self.open.front().filter(|frame| frame.until <= released)?;
        self.open.pop_front().map(|frame| frame.completion)
    }

    pub(super) fn completions(&self) -> impl Iterator<Item = Completion> {
        self.open.iter().map(|frame| frame.completion)
    }

    pub(super) fn completions_mut(&mut self) -> impl Iterator<Item = &mut Completion> {
        self.open.iter_mut().map(|frame| &mut frame.completion)
    }
}

/// Which remote keys a `Revoke` frame takes back.
pub(crate) enum Revocation {
    /// The memory of a group's calls, which their callers are waiting to have back.
    Calls,
    /// The window of this number, which stays registered until the answer.
    Window(u64, #[allow(dead_code, reason = "it is only held")] Arc<[Registration]>),
}

/// The remote keys that the two ends of a link hold, and the revocations between them.
#[derive(Default)]
pub(super) struct RemoteAccess {
    /// This rank's registered memory; `None` if the pair cannot put.
    pub(super) regions: Option<Regions>,
    /// The peer's windows, by group and number; `None` once the peer has revoked the key.
    pub(super) windows: FxHashMap<(GroupId, u64), Option<RemoteRegion>>,
    /// This rank's revocations that the peer has not answered, oldest first.
    revocations: VecDeque<Revocation>,
    /// How many `Revoke` and `Withdraw` frames the peer has announced on the control plane, less
    /// those that have arrived here.
    /// It is negative while a frame is ahead of its announcement.
    revocations_due: isize,
    /// How many of the bytes that the peer has put belong to frames that have been read.
    pub(super) landed: u64,
}

impl RemoteAccess {
    pub(super) fn new(regions: Option<Regions>) -> Self {
        Self { regions, ..Self::default() }
    }

    /// Notes the arrival of a frame that the peer also announces on the control plane.
    pub(super) fn note_announced_frame(&mut self) {
        self.revocations_due -= 1;
    }

    /// How a piece of a put leaves, if its bytes are registered.
    pub(super) fn for_put(&self, piece: &Put) -> Option<ZeroCopy> {
        let (header, bytes) = (&piece.header, piece.address());
        let source = self.regions.as_ref()?.find(bytes)?;
        let window = self.windows.get(&(header.group, header.tag)).and_then(Option::as_ref);
        Some(ZeroCopy {
            source,
            target: window.and_then(|w| w.part(header.len as usize, bytes.len())),
        })
    }
}

impl Link {
    /// Sends the peer the remote key of `data`, the window that `header` names, if it is
    /// registered.
    pub(crate) fn send_window_key(&mut self, header: Header, data: *const [u8]) {
        if let Some(metadata) =
            self.access.regions.as_ref().and_then(|r| RemoteRegion::encode(r, data))
        {
            self.send_frame(header.as_kind(Kind::WindowKey), metadata);
        }
    }

    pub(super) fn on_window_key(&mut self, header: &Header, metadata: &[u8]) -> Result<()> {
        if self.access.windows.len() == MAX_WAITING {
            return Err(violation(format!("the keys of over {MAX_WAITING} windows")));
        }
        self.access
            .windows
            .insert((header.group, header.tag), Some(RemoteRegion::decode(metadata)?));
        Ok(())
    }

    /// Whether the peer's remote key for that window has arrived.
    pub(crate) fn knows_window(&self, group: GroupId, number: u64) -> bool {
        self.access.windows.contains_key(&(group, number))
    }

    /// Asks the peer to stop using some of this rank's remote keys.
    pub(crate) fn revoke_keys(&mut self, group: GroupId, revocation: Revocation) {
        let mut header = Header::new(Kind::Revoke);
        header.group = group;
        if let Revocation::Window(number, _) = revocation {
            header.tag = number;
            self.access.windows.remove(&(group, number));
        }
        self.access.revocations.push_back(revocation);
        self.send_frame(header, Vec::new());
    }

    /// Notes that a `Revoke` or `Withdraw` is on its way, so the link is read even if no task waits.
    pub(crate) fn expect_revocation(&mut self) {
        self.access.revocations_due += 1;
    }

    /// Stops using the keys that the peer names, and answers. What is left to send goes through the
    /// stream.
    pub(super) fn on_revoke(&mut self, header: &Header) {
        self.access.note_announced_frame();
        if header.tag == 0 {
            self.early_cts.retain(|envelope, cts| {
                cts.target.take_if(|_| envelope.group == header.group);
                true
            });
            self.outbound.forget_targets(header.group);
        } else if let Some(window) = self.access.windows.get_mut(&(header.group, header.tag)) {
            *window = None;
        }
        self.send_frame(Header::new(Kind::Revoked), Vec::new());
    }

    /// Ends the oldest revocation, since the peer answers them in order.
    pub(super) fn on_revoked(&mut self) -> Result<()> {
        let answered = self.access.revocations.pop_front();
        answered.map(drop).ok_or_else(|| violation("an answer to no revocation"))
    }

    /// Whether a revocation by either side is still unanswered.
    pub(crate) fn is_revoking(&self) -> bool {
        self.access.revocations_due > 0 || !self.access.revocations.is_empty()
    }

    /// Whether a device may yet touch the memory of a call that has ended.
    pub(crate) fn holds_callers_memory(&self) -> bool {
        self.access.revocations.iter().any(|revocation| matches!(revocation, Revocation::Calls))
    }

    /// Ends all revocations, since dropping the pair has stopped the device.
    pub(crate) fn disconnected(&mut self) {
        self.access.revocations.clear();
        self.access.revocations_due = 0;
    }
}
