//! Payloads that leave from registered memory, and land in it, with no copy.
//!
//! A grant, or a window's offer, may carry a [`Target`]: leave to put into the receiver's memory.
//! The sender then sends a `Placed` header and puts its payload, and the receiver reads no further
//! until that many more bytes have landed. With no target, a payload in registered memory still
//! enters the stream straight from there.
//!
//! Leave is taken back by a *recall*. Revoking the key instead would make a put in flight break
//! the pair, which other groups, and the survivors of a failure, still need. The answer to a recall
//! follows all that its sender has put, and shows that it has received all that came before.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenon_transport_core::{Buffer, Error, ErrorKind, Pair, Put, Result};

use super::{Link, MAX_WAITING};
use crate::call::Stamp;
use crate::context::GroupId;
use crate::frame::{Header, Kind, violation};
use crate::ledger::Owner;
use crate::regions::{Part, Regions, Registration};

/// A run of the peer's registered memory.
#[derive(Clone)]
pub(super) struct Target {
    key: Arc<[u8]>,
    offset: usize,
    len: usize,
}

impl Target {
    /// Describes `bytes` to the peer, if they are registered.
    pub(super) fn encode(regions: &Regions, bytes: *const [u8]) -> Option<Vec<u8>> {
        let Part { buffer, offset } = regions.find(bytes)?;
        let words = [offset as u64, bytes.len() as u64];
        Some([bytemuck::bytes_of(&words), &buffer.remote_key()].concat())
    }

    pub(super) fn decode(note: &[u8]) -> Result<Self> {
        let decoded = note.split_first_chunk::<16>().and_then(|(words, key)| {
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

/// A receiver's leave to send one message.
pub(super) struct Grant {
    pub(super) ticket: u64,
    /// With the call that the receiver made.
    pub(super) target: Option<Box<(Target, Stamp)>>,
}

impl Grant {
    /// Where `message` may be put. One that the receiver will refuse must not touch its memory.
    pub(super) fn target_for(self, message: &Header) -> Option<Target> {
        let (target, stamp) = *self.target?;
        (stamp == message.stamp && target.len as u64 == message.len).then_some(target)
    }
}

/// The payload of one frame, in registered memory.
pub(super) struct Direct {
    pub(super) source: Part,
    pub(super) target: Option<Target>,
}

/// What has ended once a frame's payload is no longer needed.
#[derive(Clone, Copy)]
pub(super) enum Ends {
    Nothing,
    /// A piece of a task's message, with the message's length if it is the last.
    Piece(Owner, Option<usize>),
    Put,
}

impl Ends {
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
pub(super) struct Loans {
    open: VecDeque<Loan>,
    lent: u64,
}

struct Loan {
    /// The count of released bytes at which it ends.
    until: u64,
    ends: Ends,
    _source: Option<Arc<dyn Buffer>>,
}

impl Loans {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Hands the pair as much as it takes of the `len` bytes of `direct`, from `done` on.
    pub(super) fn lend(
        &mut self,
        pair: &mut dyn Pair,
        Direct { source, target }: &Direct,
        (done, len): (usize, usize),
    ) -> Result<usize> {
        let (buffer, range) = (&*source.buffer, source.offset + done..source.offset + len);
        let count = match target {
            Some(target) => putter(pair)?.try_put(buffer, range, &target.key, target.offset + done),
            None => putter(pair)?.try_send_from(buffer, range),
        }?;
        self.lent += count as u64;
        Ok(count)
    }

    /// Notes a frame that ends after all that has been lent so far.
    pub(super) fn push(&mut self, ends: Ends, source: Option<Arc<dyn Buffer>>) {
        self.open.push_back(Loan { until: self.lent, ends, _source: source });
    }

    pub(super) fn pop(&mut self, released: u64) -> Option<Ends> {
        self.open.front().filter(|loan| loan.until <= released)?;
        self.open.pop_front().map(|loan| loan.ends)
    }

    pub(super) fn ends(&self) -> impl Iterator<Item = Ends> {
        self.open.iter().map(|loan| loan.ends)
    }

    pub(super) fn ends_mut(&mut self) -> impl Iterator<Item = &mut Ends> {
        self.open.iter_mut().map(|loan| &mut loan.ends)
    }
}

pub(super) fn putter(pair: &mut dyn Pair) -> Result<&mut dyn Put> {
    let message = "bytes were to be put, which this transport cannot do";
    pair.putter().ok_or_else(|| Error::new(ErrorKind::Protocol, message))
}

/// What a recall takes back.
pub(crate) enum Recall {
    /// The memory of a group's calls, which their callers are waiting to have back.
    Calls,
    /// The window of this number, which stays registered until the answer.
    Window(u64, #[allow(dead_code, reason = "it is only held")] Arc<[Registration]>),
}

/// What each side of a link may put into.
#[derive(Default)]
pub(super) struct Access {
    /// `None` if the pair cannot put.
    pub(super) regions: Option<Regions>,
    /// The peer's windows, by group and number; `None` once recalled.
    pub(super) windows: FxHashMap<(GroupId, u64), Option<Target>>,
    /// This side's unanswered recalls, oldest first.
    recalls: VecDeque<Recall>,
    /// How many recalls the peer has announced, less those that have arrived.
    recalls_due: isize,
    /// How many of the bytes that the peer has put belong to frames that have been read.
    pub(super) landed: u64,
}

impl Access {
    pub(super) fn new(regions: Option<Regions>) -> Self {
        Self { regions, ..Self::default() }
    }

    /// How a piece of a put leaves, if its bytes are registered.
    pub(super) fn for_put(&self, header: &Header, bytes: &[u8]) -> Option<Direct> {
        let source = self.regions.as_ref()?.find(bytes)?;
        let window = self.windows.get(&(header.group, header.tag)).and_then(Option::as_ref);
        Some(Direct {
            source,
            target: window.and_then(|w| w.part(header.len as usize, bytes.len())),
        })
    }
}

impl Link {
    /// Lets the peer put into `data`, the window that `header` names, if that is registered.
    pub(crate) fn expose(&mut self, header: Header, data: *const [u8]) {
        if let Some(note) = self.access.regions.as_ref().and_then(|r| Target::encode(r, data)) {
            self.say(header.as_kind(Kind::Expose), note);
        }
    }

    pub(super) fn exposed(&mut self, header: &Header, note: &[u8]) -> Result<()> {
        if self.access.windows.len() == MAX_WAITING {
            return Err(violation(format!("the keys of over {MAX_WAITING} windows")));
        }
        self.access.windows.insert((header.group, header.tag), Some(Target::decode(note)?));
        Ok(())
    }

    /// Whether the peer has exposed that window.
    pub(crate) fn knows_window(&self, group: GroupId, number: u64) -> bool {
        self.access.windows.contains_key(&(group, number))
    }

    pub(crate) fn recall(&mut self, group: GroupId, recall: Recall) {
        let mut header = Header::new(Kind::Recall);
        header.group = group;
        if let Recall::Window(number, _) = recall {
            header.tag = number;
            self.access.windows.remove(&(group, number));
        }
        self.access.recalls.push_back(recall);
        self.say(header, Vec::new());
    }

    /// Notes that a recall is on its way, so that the link is read even if nobody waits.
    pub(crate) fn expect_recall(&mut self) {
        self.access.recalls_due += 1;
    }

    /// Stops putting where the peer says. What is left goes through the stream.
    pub(super) fn obey_recall(&mut self, header: &Header) {
        self.access.recalls_due -= 1;
        if header.tag == 0 {
            let early =
                self.early_grants.iter_mut().filter(|(label, _)| label.group == header.group);
            early.for_each(|(_, grant)| grant.target = None);
            self.outbound.forget_targets(header.group);
        } else if let Some(window) = self.access.windows.get_mut(&(header.group, header.tag)) {
            *window = None;
        }
        self.say(Header::new(Kind::Recalled), Vec::new());
    }

    pub(super) fn recalled(&mut self) -> Result<()> {
        let answered = self.access.recalls.pop_front();
        answered.map(drop).ok_or_else(|| violation("an answer to no recall"))
    }

    /// Whether either side awaits the other over a recall.
    pub(crate) fn is_recalling(&self) -> bool {
        self.access.recalls_due > 0 || !self.access.recalls.is_empty()
    }

    /// Whether a device may yet touch the memory of a call that has ended.
    pub(crate) fn holds_callers_memory(&self) -> bool {
        self.access.recalls.iter().any(|recall| matches!(recall, Recall::Calls))
    }

    /// Ends the recalls, since the pair has been dropped.
    pub(crate) fn disconnected(&mut self) {
        self.access.recalls.clear();
        self.access.recalls_due = 0;
    }
}
