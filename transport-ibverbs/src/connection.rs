//! One reliable queue pair and its rings: posts what [`Flow`] allows, and tells it what completed.
//!
//! The registered memory is the inbox, which the peer writes, and then the outbox, where slices
//! are copied to be sent. A byte has the same offset in this outbox as in the peer's inbox, so
//! room in the one is room in the other.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenon_transport_core::net::nonce;
use tenon_transport_core::{Error, ErrorKind, Memory, Result};
use tenon_verbs::sys::{IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR, ibv_wc};
use tenon_verbs::{
    Capacity, CompletionQueue, ConnectAttempts, MemoryRegion, Nic, Operation, Path, QueuePair,
    ReceiveRequest, RemoteBuffer, Segment, SendRequest, random_psn,
};

use crate::address::Address;
use crate::counters::Counters;
use crate::door::{self, Door, KNOCK_BYTES};
use crate::flow::{Cargo, Flow, RECEIVES, REFILL, RING, SENDS, Ticket};

/// The most completions that a connection has waiting: a failure completes all that is posted.
pub(crate) const COMPLETIONS: usize = (SENDS + RECEIVES) as usize + door::COMPLETIONS;
/// Enough for a frame's header and a few numbers. More would make every slot of the queue larger.
const INLINE: u32 = 192;
/// A slice is copied and posted this much at a time, so that the copy overlaps the transfer.
const COPY_CHUNK: usize = 64 << 10;
/// The most of a registered buffer in one write, so that the peer can start on it early.
const CHUNK: usize = 256 << 10;
/// A driver may flush its queues before it says that their port is down, so a flush with no cause
/// is reported only after this long.
const SUSPENSE: Duration = Duration::from_millis(250);

/// Names a connection, and is never used for another: completions may outlive theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Token(pub u64);

// What a request was for. A failed completion does not say, so it is part of the request's id.
const WRITE: u64 = 0;
const ARRIVAL: u64 = 1;
const KNOCK: u64 = 2;
const KNOCK_HEARD: u64 = 3;

impl Token {
    fn id(self, purpose: u64) -> u64 {
        self.0 << 2 | purpose
    }

    pub(crate) fn of(completion: &ibv_wc) -> Self {
        Self(completion.wr_id >> 2)
    }
}

pub(crate) struct Connection {
    // The queue pairs come first, so that they stop before the memory goes.
    queue: QueuePair,
    /// Until both sides are known to have connected.
    door: Option<Door>,
    rings: MemoryRegion,
    nic: Arc<Nic>,
    counters: Arc<Counters>,
    token: Token,
    address: Address,
    /// Until this side has connected: the way to the peer, its door, and the tries that are left.
    dialling: Option<(Path, (u32, u32), ConnectAttempts)>,
    /// This side has connected.
    connected: bool,
    /// The peer's inbox.
    remote: RemoteBuffer,
    /// The peer is known to have connected.
    heard: bool,
    max_message: usize,
    flow: Flow,
    failure: Option<Error>,
    /// Since when the failure has been only a flush, whose cause may yet come.
    unexplained: Option<Instant>,
}

impl Connection {
    pub(crate) fn new(
        nic: &Arc<Nic>,
        counters: &Arc<Counters>,
        queue: &Arc<CompletionQueue>,
        token: Token,
    ) -> Result<Self> {
        let port = nic.port()?;
        let (domain, number) = (nic.domain(), nic.route().port);
        let rings = MemoryRegion::new(domain, &Memory::zeroed(2 * RING + KNOCK_BYTES)?)?;
        counters.registrations.add(1);

        // Keys with the top bit set are privileged.
        let (psn, key) = (random_psn()?, u128::from_le_bytes(nonce()?) as u32 >> 1);
        let target = rings.segment(2 * RING..2 * RING + KNOCK_BYTES);
        let knock = ReceiveRequest { id: token.id(KNOCK_HEARD), target };
        // SAFETY: nothing ever refers to the bytes behind the rings.
        let door = unsafe { Door::new(domain, queue, number, key, knock) }?;
        let capacity = Capacity { sends: SENDS, receives: RECEIVES, inline: INLINE };
        let queue = QueuePair::reliable(domain, queue, number, capacity)?;
        let address = Address {
            port: nic.address()?,
            qpn: queue.number(),
            psn,
            ring: RemoteBuffer::new(&rings, RING),
            door: (door.number(), key),
        };
        let this = Self {
            queue,
            door: Some(door),
            rings,
            nic: nic.clone(),
            counters: counters.clone(),
            token,
            address,
            remote: RemoteBuffer::default(),
            dialling: None,
            connected: false,
            heard: false,
            max_message: port.max_message,
            flow: Flow::new(),
            failure: None,
            unexplained: None,
        };
        (0..RECEIVES / REFILL).try_for_each(|_| this.post_receives())?;
        Ok(this)
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    /// The memory whose first [`RING`] bytes are the inbox.
    pub(crate) fn memory(&self) -> &Memory {
        self.rings.memory()
    }

    #[inline]
    pub(crate) fn flow(&self) -> &Flow {
        &self.flow
    }

    pub(crate) fn connect(&mut self, remote: &[u8]) -> Result<()> {
        self.check()?;
        if self.connected || self.dialling.is_some() {
            return Err(Error::new(ErrorKind::InvalidArgument, "the pair is connected already"));
        }
        let remote = Address::decode(remote)?;
        let path = self.address.path_to(&remote, self.nic.route());
        let path = path.map_err(|error| error.during(self.nic.name()))?;
        (self.remote, self.dialling) =
            (remote.ring, Some((path, remote.door, ConnectAttempts::default())));
        self.approach()
    }

    /// Connects this side if it has not, and then knocks if it is time to.
    fn approach(&mut self) -> Result<()> {
        let Some(door) = &mut self.door else { return Ok(()) };
        if let Some((path, other, attempts)) = &mut self.dialling {
            let faced = door.face(self.nic.domain(), path, *other);
            let result =
                attempts.record(faced.and_then(|()| self.queue.connect(path, self.address.psn)));
            if let Ok(false) = result {
                return Ok(());
            }
            self.dialling = None;
            self.connected = result?;
        }
        if self.heard { self.open() } else { door.knock(self.token.id(KNOCK), self.nic.name()) }
    }

    /// Both sides have connected. Tells the peer so, in case that it has heard no knock.
    fn open(&mut self) -> Result<()> {
        self.door = None;
        let greeting = self.flow.greet();
        self.post_own(greeting)
    }

    /// Whether it is connecting, or waits to hear that the peer has connected.
    pub(crate) fn is_knocking(&self) -> bool {
        (self.connected || self.dialling.is_some()) && self.door.is_some() && self.failure.is_none()
    }

    /// Knocks again, if it is time to.
    pub(crate) fn knock(&mut self) {
        if let Err(error) = self.approach() {
            self.fail(error);
        }
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        let failure = self.failure.as_ref().filter(|_| !self.awaits_cause());
        failure.map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Whether it has failed, and is holding that back in the hope of learning why.
    #[inline]
    pub(crate) fn awaits_cause(&self) -> bool {
        self.unexplained.is_some_and(|since| since.elapsed() < SUSPENSE)
    }

    #[cold]
    pub(crate) fn fail(&mut self, error: Error) {
        if self.failure.is_none() || self.unexplained.is_some() {
            (self.failure, self.unexplained) = (Some(error), None);
        }
    }

    #[inline]
    pub(crate) fn complete(&mut self, completion: &ibv_wc) {
        let purpose = completion.wr_id % 4;
        if matches!(purpose, KNOCK | KNOCK_HEARD) && self.door.is_none() {
            return;
        }
        if completion.status == IBV_WC_SUCCESS {
            // After a failure the counts stand still: a write that was refused left a gap.
            if self.failure.is_none()
                && let Err(error) = self.succeed(purpose, completion)
            {
                self.fail(error);
            }
        } else if self.failure.is_none() || completion.status != IBV_WC_WR_FLUSH_ERR {
            let first = self.failure.is_none();
            self.fail(self.nic.completion_error(completion));
            self.unexplained =
                (first && completion.status == IBV_WC_WR_FLUSH_ERR).then(Instant::now);
        }
    }

    #[inline]
    fn succeed(&mut self, purpose: u64, completion: &ibv_wc) -> Result<()> {
        match purpose {
            WRITE => self.flow.completed(),
            ARRIVAL if completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM => {
                self.door = None;
                let (immediate, len) = (u32::from_be(completion.imm_data), completion.byte_len);
                self.flow
                    .arrived(immediate, len as usize)
                    .map_err(|e| e.during(self.nic.name()))?;
                if self.flow.refill() {
                    self.post_receives()?;
                }
            }
            ARRIVAL => {
                let message = format!("{}: the peer sent what is not a write", self.nic.name());
                return Err(Error::new(ErrorKind::Protocol, message));
            }
            KNOCK => self.door.iter_mut().for_each(Door::knocked),
            _ if self.connected => self.open()?,
            _ => self.heard = true,
        }
        self.give_credit()
    }

    fn post_receives(&self) -> Result<()> {
        let receive = ReceiveRequest { id: self.token.id(ARRIVAL), target: Segment::default() };
        // SAFETY: the receives have no target.
        unsafe { self.queue.receive(&[receive; REFILL as usize]) }
    }

    #[inline]
    fn give_credit(&mut self) -> Result<()> {
        self.flow.update().map_or(Ok(()), |update| self.post_own(update))
    }

    /// Takes `count` of the readable bytes off the stream.
    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        self.flow.consume(count);
        if self.failure.is_none()
            && let Err(error) = self.give_credit()
        {
            self.fail(error);
        }
    }

    /// Whether a write would be taken now.
    #[inline]
    pub(crate) fn has_room(&self, cargo: Cargo) -> bool {
        self.door.is_none() && self.flow.allowance(cargo) > 0
    }

    /// Copies as much of `slices` into the stream as there is room for.
    #[inline]
    pub(crate) fn send(&mut self, slices: &[IoSlice<'_>]) -> Result<usize> {
        self.check()?;
        let total = slices.iter().fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
        let (mut slices, mut current, mut sent) = (slices.iter(), &[][..], 0);
        let chunk = COPY_CHUNK.min(self.max_message);
        while self.door.is_none()
            && let Some(ticket) = self.flow.write(Cargo::Copied, chunk.min(total - sent))
        {
            let (mut at, end) = (RING + ticket.offset, RING + ticket.offset + ticket.len);
            while at < end {
                while current.is_empty() {
                    current = slices.next().expect("a ticket for no more than there is");
                }
                let part;
                (part, current) = current.split_at(current.len().min(end - at));
                // SAFETY: the ticket's bytes lie in the outbox, to which nothing refers, and the
                // peer has received what they held before.
                unsafe {
                    let to = self.memory().as_ptr().add(at);
                    to.copy_from_nonoverlapping(part.as_ptr(), part.len());
                }
                at += part.len();
            }
            self.post_own(ticket).inspect_err(|error| self.fail(error.clone()))?;
            sent += ticket.len;
        }
        self.counters.copied_in.add(sent);
        Ok(sent)
    }

    /// Writes as much of `range` as there is room for, to the stream or else to a place in a
    /// buffer, in one chain of requests.
    pub(crate) fn send_from(
        &mut self,
        source: &MemoryRegion,
        range: Range<usize>,
        place: Option<(RemoteBuffer, usize)>,
    ) -> Result<usize> {
        self.check()?;
        let cargo = if place.is_some() { Cargo::Put } else { Cargo::Borrowed };
        let (mut chain, mut count, mut sent) = ([SendRequest::default(); QueuePair::CHAIN], 0, 0);
        let chunk = CHUNK.min(self.max_message);
        while self.door.is_none()
            && count < chain.len()
            && let Some(ticket) = self.flow.write(cargo, chunk.min(range.len() - sent))
        {
            let start = range.start + sent;
            let place = place.map_or((self.remote, ticket.offset), |(to, at)| (to, at + sent));
            chain[count] = self.request(ticket, source.segment(start..start + ticket.len), place);
            (count, sent) = (count + 1, sent + ticket.len);
        }
        self.post(&chain[..count]).inspect_err(|error| self.fail(error.clone()))?;
        Ok(sent)
    }

    /// Posts the write of the ticket's part of the outbox.
    #[inline]
    fn post_own(&self, ticket: Ticket) -> Result<()> {
        let start = RING + ticket.offset;
        let source = self.rings.segment(start..start + ticket.len);
        let inline = (1..=self.queue.inline_limit()).contains(&ticket.len);
        self.counters.inlined.add(inline.into());
        self.post(&[SendRequest {
            inline,
            ..self.request(ticket, source, (self.remote, ticket.offset))
        }])
    }

    #[inline]
    fn request(
        &self,
        ticket: Ticket,
        source: Segment,
        place: (RemoteBuffer, usize),
    ) -> SendRequest<'static> {
        let (RemoteBuffer { address, key, .. }, offset) = place;
        let (address, immediate) = (address + offset as u64, Some(ticket.immediate));
        let (id, operation) = (self.token.id(WRITE), Operation::Write { address, key, immediate });
        SendRequest { id, operation, source, signalled: ticket.signalled, inline: false }
    }

    #[inline]
    fn post(&self, chain: &[SendRequest<'_>]) -> Result<()> {
        let counters = &self.counters;
        counters.requests.add(chain.len());
        counters.signalled.add(chain.iter().filter(|request| request.signalled).count());
        counters.doorbells.add(chain.len().div_ceil(QueuePair::CHAIN));
        // SAFETY: only the outbox is sent inline. The card reads any other source through its
        // region, which holds on to the memory for as long as the key is good.
        unsafe { self.queue.post(chain) }
    }
}
