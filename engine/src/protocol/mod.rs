//! The protocol between two ranks: framing, matching and flow control. It does no I/O.
//!
//! A [`Link`] is a state machine. Its caller asks what to write with [`Link::transmit`], asks where
//! the next bytes should go with [`Link::expects`], moves the bytes, and reports how many moved.
//!
//! A small message is sent eagerly if the sender has credit for it: the receiver has promised to
//! keep that many bytes of unexpected messages. Any other message starts with a request to send
//! (RTS). Once a receive matches it, the receiver answers with a clear to send (CTS), and reads the
//! data straight into its destination. Neither needs credit, so no group can block another.
//! A collective sends the CTS for a large message as it posts the receive, without waiting for the
//! RTS, which hides the round trip.

mod inbound;
mod outbound;
mod posted;
mod puts;
mod queue;
mod unexpected;
mod upper;
mod withdrawal;
mod zero_copy;

use std::io::IoSlice;

use tenon_transport_core::{Error, ErrorKind, Result};

use self::inbound::Body;
pub(crate) use self::inbound::{Expects, SharedKey};
use self::outbound::{ClearedSend, Outbound};
pub(crate) use self::outbound::{MAX_SLICES, Transmit};
use self::posted::Posted;
use self::puts::Puts;
pub(crate) use self::puts::{Put, PutSource};
pub(crate) use self::queue::MatchQueue;
use self::unexpected::Unexpected;
pub(crate) use self::upper::{Owner, Receivable, Receive, UpperLayer};
pub(crate) use self::zero_copy::Revocation;
use self::zero_copy::{Cts, RemoteAccess, RemoteRegion};
use crate::memory::Regions;
use crate::wire::{Envelope, GRAIN, GroupId, HEADER, Header, Kind, MAX_PAYLOAD};

/// Credit is counted in units of this many bytes.
const CREDIT_UNIT: usize = HEADER;
/// The bytes of eager messages, headers included, that may await a receive.
const CREDIT_BYTES: usize = 1 << 20;
/// The most unmatched RTS frames that a peer may have waiting here. The same limit holds for its
/// early CTS frames, its windows' keys and its shared buffers.
pub(crate) const MAX_WAITING: usize = 1 << 16;
/// Queues start with room for this many, so that steady use allocates nothing.
const INITIAL_CAPACITY: usize = 64;

/// The credit that an eager message of `len` bytes takes.
fn cost(len: usize) -> usize {
    1 + len.div_ceil(CREDIT_UNIT)
}

/// The thresholds of one link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// `None` when no message may go eagerly.
    eager: Option<usize>,
    /// The most payload in one frame of a large message or a put.
    frame: usize,
}

impl Limits {
    /// Takes the largest eager message, or zero for none, and the frame size, both in bytes.
    pub(crate) fn new(eager: usize, frame: usize) -> Self {
        let frame = frame.clamp(GRAIN, MAX_PAYLOAD) / GRAIN * GRAIN;
        Self { eager: (eager > 0).then_some(eager.min(CREDIT_BYTES / 2)), frame }
    }

    /// Whether a message of `len` bytes goes eagerly when there is credit for it.
    fn is_small(&self, len: usize) -> bool {
        self.eager.is_some_and(|limit| len <= limit)
    }
}

/// The running totals of one link.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
    pub(crate) messages_sent: u64,
    pub(crate) messages_received: u64,
    pub(crate) bytes_mapped: u64,
}

/// This rank's state of the protocol with one peer.
pub(crate) struct Link {
    /// The peer's world rank.
    peer: usize,
    limits: Limits,
    /// The proof that the peer's `Hello` must carry; `None` once it has.
    expected_proof: Option<[u8; 32]>,
    /// Whether the peer's `Goodbye`, which is its last frame, has arrived.
    pub(crate) ended: bool,
    /// Whether the peer has said that it will start no more sends or receives.
    pub(crate) is_closing: bool,

    outbound: Outbound,
    /// The credit that this rank has left for eager sends, in units of [`CREDIT_UNIT`].
    credit: usize,
    /// Sends whose RTS has been queued and not answered, by the ordinal of that RTS.
    awaiting_cts: MatchQueue<Envelope, (Header, Owner)>,
    /// The ordinal of the last `Eager` or `Rts` frame that was queued. They count from one.
    last_sent: u64,
    /// CTS frames that arrived before their sends were posted.
    early_cts: MatchQueue<Envelope, Cts>,

    /// The frame that is being read; `None` between frames.
    body: Option<Body>,
    /// Credit that the peer has spent and not been given back.
    spent: usize,
    /// The ordinal of the last `Eager` or `Rts` frame that has begun to arrive.
    last_arrived: u64,
    posted: Posted,
    /// Matched receives whose data is still to come, by their serial numbers.
    filling: MatchQueue<u64, Receive>,
    unexpected: Unexpected,

    access: RemoteAccess,
    pub(crate) counters: Counters,
}

impl Link {
    /// `regions` is the memory registered with the pair's device, if that can put.
    pub(crate) fn new(peer: usize, limits: Limits, regions: Option<Regions>) -> Result<Self> {
        Ok(Self {
            peer,
            limits,
            expected_proof: None,
            ended: false,
            is_closing: false,
            outbound: Outbound::new(),
            credit: CREDIT_BYTES / CREDIT_UNIT,
            awaiting_cts: MatchQueue::default(),
            last_sent: 0,
            early_cts: MatchQueue::default(),
            body: None,
            spent: 0,
            last_arrived: 0,
            posted: Posted::default(),
            filling: MatchQueue::default(),
            unexpected: Unexpected::new()?,
            access: RemoteAccess::new(regions),
            counters: Counters::default(),
        })
    }

    /// Queues the `Hello` with this rank's `proof`, and sets the proof `expected` in the peer's.
    pub(crate) fn send_hello(&mut self, proof: [u8; 32], expected: [u8; 32]) {
        self.expected_proof = Some(expected);
        self.outbound.push_first(Header::new(Kind::Hello), proof.to_vec());
    }

    /// Whether the peer's `Hello` has arrived and was valid. It means nothing before
    /// [`send_hello`](Self::send_hello).
    pub(crate) fn is_authenticated(&self) -> bool {
        self.expected_proof.is_none()
    }

    /// Queues a frame that belongs to the protocol itself, and to no task.
    pub(crate) fn send_frame(&mut self, header: Header, payload: Vec<u8>) {
        self.outbound.push_owned(header, payload);
    }

    /// The queue of windows' puts and signals for this peer.
    pub(crate) fn puts(&mut self) -> &mut Puts {
        &mut self.outbound.puts
    }

    /// Starts sending the message that `header` describes. If it has to wait for a CTS, returns the
    /// ordinal of its RTS.
    pub(crate) fn send(&mut self, header: Header, owner: Owner) -> Result<Option<u64>> {
        let len = header.len as usize;
        self.counters.messages_sent += 1;
        if self.limits.is_small(len) && cost(len) <= self.credit {
            self.credit -= cost(len);
            self.last_sent += 1;
            self.outbound.push_message(header.as_kind(Kind::Eager), owner);
        } else if let Some(cts) = self.early_cts.take(header.envelope()) {
            self.outbound.push_cleared(ClearedSend::new(header, owner, cts));
        } else if self.awaiting_cts.len() < MAX_WAITING {
            self.last_sent += 1;
            self.awaiting_cts.push(header.envelope(), self.last_sent, (header, owner));
            self.send_frame(header.as_kind(Kind::Rts), Vec::new());
            return Ok(Some(self.last_sent));
        } else {
            let message = format!(
                "{MAX_WAITING} sends to rank {} await a receive; wait for some, or withdraw some, \
                 before starting more",
                self.peer
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(None)
    }

    /// Matches `receive` with an unexpected message, or else posts it. `header` describes the
    /// message that it expects.
    pub(crate) fn receive(
        &mut self,
        mut receive: Receive,
        header: Header,
        tasks: &mut impl UpperLayer,
    ) {
        if let Some(arrival) = self.unexpected.take(receive.envelope) {
            return self.claim(receive, arrival, tasks);
        }
        let large = header.is_collective() && !self.limits.is_small(receive.len);
        if large && self.posted.queue().len() < MAX_WAITING {
            self.send_cts(&mut receive, header, tasks);
        }
        self.posted.push(receive);
    }

    /// Queues the CTS for `receive`, unless it has had one or its group has failed. If the
    /// receive's buffer is registered, the CTS carries its remote key.
    fn send_cts(&mut self, receive: &mut Receive, mut header: Header, tasks: &mut impl UpperLayer) {
        if tasks.has_failed(receive.owner.task) || std::mem::replace(&mut receive.is_cleared, true)
        {
            return;
        }
        let target = self.access.regions.as_ref().and_then(|regions| {
            let bytes = tasks.target(receive.owner)?;
            RemoteRegion::encode(regions, bytes.get(..receive.len)?)
        });
        (header.len, receive.has_remote_key) = (receive.serial, target.is_some());
        self.send_frame(header.as_kind(Kind::Cts), target.unwrap_or_default());
    }

    /// The serial number and the header of the oldest unexpected message that matches `envelope`.
    pub(crate) fn oldest(&self, envelope: Envelope) -> Option<(u64, &Header)> {
        self.unexpected.oldest(envelope)
    }

    /// The headers of the unexpected messages.
    pub(crate) fn unmatched(&self) -> impl Iterator<Item = &Header> {
        self.unexpected.headers()
    }

    /// Queues the next frames of large messages and puts. Call it before each
    /// [`transmit`](Self::transmit).
    pub(crate) fn prepare(&mut self, tasks: &impl UpperLayer) {
        self.spent -= self.outbound.prepare(self.limits, &self.access, tasks);
    }

    /// What to write next, if anything, and its length. `slices` is room to describe it in.
    pub(crate) fn transmit<'a: 'b, 'b>(
        &'a self,
        tasks: &'a impl UpperLayer,
        slices: &'b mut [IoSlice<'a>; MAX_SLICES],
    ) -> Result<Option<(Transmit<'b>, usize)>> {
        self.outbound.transmit(tasks, slices)
    }

    /// Notes that the first `count` bytes of the last [`transmit`](Self::transmit) were taken, and
    /// completes the sends that they finish.
    pub(crate) fn on_sent(&mut self, count: usize, tasks: &mut impl UpperLayer) {
        self.counters.bytes_sent += count as u64;
        self.outbound.on_sent(count, self.peer, tasks);
    }

    /// Whether the device may still be reading registered memory that it was given.
    pub(crate) fn has_in_flight(&self) -> bool {
        self.outbound.has_in_flight()
    }

    /// Notes that the device has finished with the first `released` of all the zero-copy bytes that
    /// it was ever given. Returns whether that completed any frame.
    pub(crate) fn on_released(&mut self, released: u64, tasks: &mut impl UpperLayer) -> bool {
        self.outbound.release(released, self.peer, tasks)
    }

    /// Completes the sends that were wholly written before the pair was dropped. The peer may have
    /// received them and left before the device said so here.
    pub(crate) fn release_all(&mut self, tasks: &mut impl UpperLayer) {
        self.on_released(u64::MAX, tasks);
    }

    /// Whether anything is still to be written, or to be released by the device.
    pub(crate) fn has_output(&self) -> bool {
        !self.outbound.is_empty()
    }

    /// Whether a receive is waiting for the peer, or a frame is half read.
    pub(crate) fn is_receiving(&self) -> bool {
        !self.posted.queue().is_empty() || !self.filling.is_empty() || self.body.is_some()
    }

    /// Whether some transfer needs a frame from the peer.
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_receiving() || !self.awaiting_cts.is_empty()
    }

    /// If the peer [is closing](Self::is_closing), the tasks with a point-to-point send or receive
    /// that it has not matched, and so never will.
    pub(crate) fn unmatchable(&self) -> impl Iterator<Item = usize> {
        let receives = self.posted.queue().iter().map(|receive| (receive.envelope, receive.owner));
        let sends = self.awaiting_cts.iter().map(|(header, owner)| (header.envelope(), *owner));
        let messages = receives.chain(sends).filter(|(envelope, _)| !envelope.is_collective());
        messages.filter(|_| self.is_closing).map(|(_, owner)| owner.task)
    }

    /// How many receives of `task` are still open on this link.
    pub(crate) fn receives_of(&self, task: usize) -> usize {
        self.receives().filter(|receive| receive.owner.task == task).count()
    }

    /// Whether the peer may put into a receive of `task` that it has matched.
    pub(crate) fn has_remote_key(&self, task: usize) -> bool {
        self.matched().any(|receive| receive.owner.task == task && receive.has_remote_key)
    }

    /// Whether the receive with that envelope and serial number is still unmatched.
    pub(crate) fn is_posted(&self, envelope: Envelope, serial: u64) -> bool {
        self.posted.queue().get(envelope, serial).is_some()
    }

    /// Forgets that receive, if it is.
    pub(crate) fn unpost(&mut self, envelope: Envelope, serial: u64) {
        self.posted.remove(envelope, serial);
    }

    /// The tasks that have a transfer here, some more than once.
    pub(crate) fn tasks(&self) -> impl Iterator<Item = usize> {
        let sends = self.awaiting_cts.iter().map(|&(_, owner)| owner).chain(self.outbound.owners());
        self.receives().map(|receive| receive.owner).chain(sends).map(|owner| owner.task)
    }

    fn receives(&self) -> impl Iterator<Item = &Receive> {
        self.posted.queue().iter().chain(self.matched())
    }

    fn matched(&self) -> impl Iterator<Item = &Receive> {
        self.filling.iter().chain(self.body.as_ref().and_then(Body::receive))
    }

    /// Forgets the transfers of `task`, and keeps the byte streams in both directions usable for
    /// other groups. Returns whether a device may still touch the task's memory.
    pub(crate) fn detach(&mut self, task: usize, tasks: &impl UpperLayer) -> bool {
        let has_remote_key = self.receives().any(|it| it.owner.task == task && it.has_remote_key);
        self.posted.detach(task);
        self.filling.retain(|_, receive| receive.owner.task != task);
        self.awaiting_cts.retain(|_, (_, owner)| owner.task != task);
        if let Some(body) = &mut self.body {
            body.detach(task);
        }
        self.outbound.detach(task, tasks) || has_remote_key
    }

    /// Drops what the peer sent for a group that is over, but for the messages in `receivable`.
    pub(crate) fn forget(&mut self, group: GroupId, receivable: Receivable) {
        self.early_cts.retain(|envelope, _| envelope.group != group);
        self.access.windows.retain(|&(other, _), _| other != group);
        let credit = self.unexpected.forget(group, receivable);
        self.outbound.return_credit(credit);
    }
}
