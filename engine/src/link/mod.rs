//! The protocol with one peer.
//!
//! A small message goes eagerly, if there is credit for it: the receiver has promised room for
//! that many unexpected bytes. Any other is announced, granted once a receive matches it, and then
//! read straight into its destination. Grants need no credit, so no group can block another.
//! A collective grants a large message as it posts the receive, which hides the round trip.

mod direct;
mod inbound;
mod loopback;
mod outbound;
mod puts;
mod reader;
mod stash;

use std::collections::VecDeque;

use tenon_transport_core::{Error, ErrorKind, Memory, Pair, Result};

pub(super) use self::direct::Recall;
use self::direct::{Access, Grant, Target};
use self::inbound::Body;
pub(super) use self::loopback::Loopback;
use self::outbound::{Outbound, Stream};
pub(super) use self::puts::{Origin, Put, Puts};
use self::reader::Reader;
use self::stash::Stash;
use super::context::{GroupId, Remains};
use super::frame::{GRAIN, HEADER, Header, Kind, Label, MAX_PAYLOAD};
use super::ledger::{Ledger, Owner, Receive};
use super::regions::Regions;
use super::traffic::Counters;

/// Credit is counted in units of this many bytes.
const CREDIT_UNIT: usize = HEADER;
/// The bytes of eager messages, headers included, that may await a receive.
const CREDIT_BYTES: usize = 1 << 20;
/// The most announcements, early grants or offers that a peer may have waiting here, of each.
pub(super) const MAX_WAITING: usize = 1 << 16;
/// Queues start with room for this many, so that steady use allocates nothing.
const ROOM: usize = 64;

/// The credit that an eager message of `len` bytes takes.
fn cost(len: usize) -> usize {
    1 + len.div_ceil(CREDIT_UNIT)
}

/// The thresholds of one link.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// `None` when no message may go eagerly.
    eager: Option<usize>,
    frame: usize,
}

impl Limits {
    pub(super) fn new(eager: usize, frame: usize) -> Self {
        let frame = frame.clamp(GRAIN, MAX_PAYLOAD) / GRAIN * GRAIN;
        Self { eager: (eager > 0).then_some(eager.min(CREDIT_BYTES / 2)), frame }
    }

    fn is_small(&self, len: usize) -> bool {
        self.eager.is_some_and(|limit| len <= limit)
    }
}

/// A buffer that the peer has let this rank map.
pub(super) struct Offer {
    pub(super) group: GroupId,
    pub(super) number: u64,
    pub(super) memory: Memory,
}

pub(super) struct Link {
    peer: usize,
    limits: Limits,
    /// The proof that the peer's first frame must bring; `None` once it has.
    challenge: Option<[u8; 32]>,
    /// Whether the peer's last frame has arrived.
    pub(super) ended: bool,
    /// Whether the peer has said that it will start no more sends or receives.
    pub(super) is_closing: bool,

    outbound: Outbound,
    /// Credit left to spend.
    credit: usize,
    /// Announced sends, oldest first.
    announced: VecDeque<(Header, Owner)>,
    /// Grants that came before their sends.
    early_grants: VecDeque<(Label, Grant)>,

    reader: Reader,
    body: Option<Body>,
    /// Credit that the peer has spent and not been given back.
    spent: usize,
    /// Unmatched receives, oldest first.
    posted: VecDeque<Receive>,
    /// Matched receives whose data is still to come.
    filling: VecDeque<Receive>,
    stash: Stash,

    access: Access,
    pub(super) offers: Vec<Offer>,
    pub(super) counters: Counters,
}

impl Link {
    /// `regions` is the memory registered with the pair's device, if that can put.
    pub(super) fn new(peer: usize, limits: Limits, regions: Option<Regions>) -> Result<Self> {
        Ok(Self {
            peer,
            limits,
            challenge: None,
            ended: false,
            is_closing: false,
            outbound: Outbound::new(),
            credit: CREDIT_BYTES / CREDIT_UNIT,
            announced: VecDeque::with_capacity(ROOM),
            early_grants: VecDeque::with_capacity(ROOM),
            reader: Reader::new()?,
            body: None,
            spent: 0,
            posted: VecDeque::with_capacity(ROOM),
            filling: VecDeque::with_capacity(ROOM),
            stash: Stash::new()?,
            access: Access::new(regions),
            offers: Vec::new(),
            counters: Counters::default(),
        })
    }

    /// Opens the conversation with `proof`, and demands `expected` of the peer.
    pub(super) fn greet(&mut self, proof: [u8; 32], expected: [u8; 32]) {
        self.challenge = Some(expected);
        self.outbound.push_first(Header::new(Kind::Hello), proof.to_vec());
    }

    /// Whether the peer's first frame has come, once this side has greeted it.
    pub(super) fn is_greeted(&self) -> bool {
        self.challenge.is_none()
    }

    /// Queues a frame for the peer's engine itself.
    pub(super) fn say(&mut self, header: Header, payload: Vec<u8>) {
        self.outbound.push_note(header, payload);
    }

    pub(super) fn puts(&mut self) -> &mut Puts {
        &mut self.outbound.puts
    }

    /// Starts sending the message that `header` describes. A `placed` one is never copied.
    pub(super) fn send(&mut self, header: Header, owner: Owner, placed: bool) -> Result<()> {
        let len = header.len as usize;
        self.counters.messages_sent += 1;
        if self.limits.is_small(len) && cost(len) <= self.credit && !placed {
            self.credit -= cost(len);
            self.outbound.push_message(header.as_kind(Kind::Eager), owner);
        } else if let Some((_, grant)) = take(&mut self.early_grants, |g| g.0 == header.label()) {
            self.outbound.push_stream(Stream::new(header, owner, grant));
        } else if self.announced.len() < MAX_WAITING {
            self.announced.push_back((header, owner));
            self.say(header.as_kind(Kind::Announce), Vec::new());
        } else {
            let message = format!(
                "{MAX_WAITING} sends to rank {} await a receive; wait for some before starting more",
                self.peer
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(())
    }

    /// Matches `receive` with a message that came early, or else posts it.
    pub(super) fn receive(&mut self, mut receive: Receive, header: Header, ledger: &mut Ledger) {
        if let Some(arrival) = self.stash.take(receive.label) {
            return self.claim(receive, arrival, ledger);
        }
        let large = header.is_collective() && !self.limits.is_small(receive.len);
        if large && self.posted.len() < MAX_WAITING {
            self.grant(&mut receive, header, ledger);
        }
        self.posted.push_back(receive);
    }

    fn grant(&mut self, receive: &mut Receive, mut header: Header, ledger: &mut Ledger) {
        let has_failed =
            ledger.contexts.open[ledger.tasks[receive.owner.task].context].failure.is_some();
        if has_failed || std::mem::replace(&mut receive.granted, true) {
            return;
        }
        let target = self.access.regions.as_ref().and_then(|regions| {
            if let Some(bytes) = ledger.placed(receive.owner) {
                return Target::encode(regions, bytes).filter(|_| bytes.len() == receive.len);
            }
            let bytes = ledger.tasks[receive.owner.task].task.target(receive.owner.transfer)?;
            Target::encode(regions, bytes.get(..receive.len)?)
        });
        (header.len, receive.exposed) = (receive.ticket, target.is_some());
        self.say(header.as_kind(Kind::Grant), target.unwrap_or_default());
    }

    /// When the oldest message that would match `label` arrived, as a ticket.
    pub(super) fn oldest(&self, label: Label) -> Option<u64> {
        self.stash.oldest(label)
    }

    /// The messages that await a receive.
    pub(super) fn unmatched(&self) -> impl Iterator<Item = &Header> {
        self.stash.headers()
    }

    /// Writes what it can, and returns whether that was anything.
    pub(super) fn flush(&mut self, pair: &mut dyn Pair, ledger: &mut Ledger) -> Result<bool> {
        self.spent -= self.outbound.prepare(self.limits, &self.access, ledger);
        let written = self.outbound.write(pair, self.peer, ledger)?;
        self.counters.bytes_sent += written as u64;
        let released = self.outbound.has_loans() && {
            let released = direct::putter(pair)?.released()?;
            self.outbound.release(released, self.peer, ledger)
        };
        Ok(written > 0 || released)
    }

    /// Completes the sends that were wholly written before the pair was dropped. The peer may have
    /// received them and left before the device said so here.
    pub(super) fn release_all(&mut self, ledger: &mut Ledger) {
        self.outbound.release(u64::MAX, self.peer, ledger);
    }

    pub(super) fn has_output(&self) -> bool {
        !self.outbound.is_empty()
    }

    pub(super) fn is_receiving(&self) -> bool {
        !self.posted.is_empty() || !self.filling.is_empty() || self.body.is_some()
    }

    /// Whether some transfer needs a frame from the peer.
    pub(super) fn is_waiting(&self) -> bool {
        self.is_receiving() || !self.announced.is_empty()
    }

    /// The tasks whose send or receive would need a new one of a peer that [is
    /// closing](Self::is_closing).
    pub(super) fn unmatchable(&self) -> impl Iterator<Item = usize> {
        let receives = self.posted.iter().map(|receive| (receive.label, receive.owner));
        let sends = self.announced.iter().map(|(header, owner)| (header.label(), *owner));
        let messages = receives.chain(sends).filter(|(label, _)| !label.is_collective());
        messages.filter(|_| self.is_closing).map(|(_, owner)| owner.task)
    }

    pub(super) fn receives_of(&self, task: usize) -> usize {
        self.receives().filter(|receive| receive.owner.task == task).count()
    }

    /// Whether the peer may put into a receive of `task`.
    pub(super) fn is_exposed(&self, task: usize) -> bool {
        self.receives().any(|receive| receive.owner.task == task && receive.exposed)
    }

    /// Forgets the receives of `task` that nothing has matched.
    pub(super) fn withdraw_receives(&mut self, task: usize) {
        self.posted.retain(|receive| receive.owner.task != task);
    }

    /// The tasks that have a transfer here, some more than once.
    pub(super) fn tasks(&self) -> impl Iterator<Item = usize> {
        let sends = self.announced.iter().map(|&(_, owner)| owner).chain(self.outbound.owners());
        self.receives().map(|receive| receive.owner).chain(sends).map(|owner| owner.task)
    }

    fn receives(&self) -> impl Iterator<Item = &Receive> {
        self.posted.iter().chain(&self.filling).chain(self.body.as_ref().and_then(Body::receive))
    }

    /// Forgets the transfers of `task`, leaving both streams whole for other groups. Returns
    /// whether the device may still touch its memory.
    pub(super) fn strike(&mut self, task: usize, ledger: &Ledger) -> bool {
        let exposed = self.is_exposed(task);
        self.withdraw_receives(task);
        self.filling.retain(|receive| receive.owner.task != task);
        self.announced.retain(|(_, owner)| owner.task != task);
        if let Some(body) = &mut self.body {
            body.strike(task);
        }
        self.outbound.strike(task, ledger) || exposed
    }

    /// Drops what the peer sent for a group that is over, but for the messages in `remains`.
    pub(super) fn forget(&mut self, group: GroupId, remains: Remains) {
        self.early_grants.retain(|(label, _)| label.group != group);
        self.offers.retain(|offer| offer.group != group);
        self.access.windows.retain(|&(other, _), _| other != group);
        let credit = self.stash.forget(group, remains);
        self.outbound.refund(credit);
    }
}

/// Removes the first item that `wanted` accepts.
fn take<T>(queue: &mut VecDeque<T>, wanted: impl FnMut(&T) -> bool) -> Option<T> {
    queue.remove(queue.iter().position(wanted)?)
}
