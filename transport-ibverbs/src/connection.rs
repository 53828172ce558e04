//! One side of a connection: a reliable queue pair and its two rings. It posts the writes that
//! [`Flow`] allows, and passes completions on to it.
//!
//! One registered block holds the receive ring, which the peer writes, and then the send ring, into
//! which slices are copied to be sent. A byte has the same offset in this side's send ring as in
//! the peer's receive ring, so one count of free room serves both.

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
use crate::flow::{Flow, RECEIVES, REFILL, RING, Reservation, SENDS, WriteKind};
use crate::handshake::{self, HELLO_BYTES, Handshake};

/// The most completions that one connection can have waiting, as when a failure flushes every
/// posted request.
pub(crate) const COMPLETIONS: usize = (SENDS + RECEIVES) as usize + handshake::COMPLETIONS;
/// The most bytes that are sent inline: a frame's header and a few numbers. More would make every
/// slot of the send queue larger.
const INLINE: u32 = 192;
/// A slice is copied and posted this much at a time, so that the copy overlaps the transfer.
const COPY_CHUNK: usize = 64 << 10;
/// The most of a registered buffer in one write, so that the peer can start on it early.
const CHUNK: usize = 256 << 10;
/// A driver may flush its queues before it reports that their port is down. So a flush with no
/// known cause is reported only after this long, in case the cause follows.
const FLUSH_GRACE: Duration = Duration::from_millis(250);

/// Identifies a connection. Tokens are never reused, since a completion may outlive its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Token(pub u64);

// The kinds of request. A failed completion has no valid opcode, so the kind is kept in the low two
// bits of the request's id.
const WRITE: u64 = 0;
const RECEIVE: u64 = 1;
const HELLO_SENT: u64 = 2;
const HELLO_RECEIVED: u64 = 3;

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
    /// `None` once both sides are known to have connected. Nothing is written before that.
    handshake: Option<Handshake>,
    rings: MemoryRegion,
    nic: Arc<Nic>,
    counters: Arc<Counters>,
    token: Token,
    address: Address,
    /// From `connect` until the queue pair has connected: the path to the peer, the number and
    /// Q_Key of its handshake, and the attempts so far.
    connecting: Option<(Path, (u32, u32), ConnectAttempts)>,
    /// This side has connected.
    connected: bool,
    /// The peer's receive ring.
    remote: RemoteBuffer,
    /// The peer's hello has arrived, so the peer has connected.
    peer_connected: bool,
    max_message: usize,
    flow: Flow,
    failure: Option<Error>,
    /// When `failure` was recorded, if it is only a flush whose cause may yet be reported.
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
        let rings = MemoryRegion::new(domain, &Memory::zeroed(2 * RING + HELLO_BYTES)?)?;
        counters.registrations.add(1);

        // Q_Keys with the top bit set are privileged.
        let (psn, key) = (random_psn()?, u128::from_le_bytes(nonce()?) as u32 >> 1);
        let target = rings.segment(2 * RING..2 * RING + HELLO_BYTES);
        let hello = ReceiveRequest { id: token.id(HELLO_RECEIVED), target };
        // SAFETY: nothing ever refers to the bytes behind the rings.
        let handshake = unsafe { Handshake::new(domain, queue, number, key, hello) }?;
        let capacity = Capacity { sends: SENDS, receives: RECEIVES, inline: INLINE };
        let queue = QueuePair::reliable(domain, queue, number, capacity)?;
        let address = Address {
            port: nic.address()?,
            qpn: queue.number(),
            psn,
            ring: RemoteBuffer::new(&rings, RING),
            handshake: (handshake.number(), key),
        };
        let this = Self {
            queue,
            handshake: Some(handshake),
            rings,
            nic: nic.clone(),
            counters: counters.clone(),
            token,
            address,
            remote: RemoteBuffer::default(),
            connecting: None,
            connected: false,
            peer_connected: false,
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

    /// The registered block, whose first [`RING`] bytes are the receive ring.
    pub(crate) fn memory(&self) -> &Memory {
        self.rings.memory()
    }

    #[inline]
    pub(crate) fn flow(&self) -> &Flow {
        &self.flow
    }

    pub(crate) fn connect(&mut self, remote: &[u8]) -> Result<()> {
        self.check()?;
        if self.connected || self.connecting.is_some() {
            return Err(Error::new(ErrorKind::InvalidArgument, "the pair is connected already"));
        }
        let remote = Address::decode(remote)?;
        let path = self.address.path_to(&remote, self.nic.route());
        let path = path.map_err(|error| error.during(self.nic.name()))?;
        (self.remote, self.connecting) =
            (remote.ring, Some((path, remote.handshake, ConnectAttempts::default())));
        self.advance_handshake()
    }

    /// Connects the queue pair if it has not yet. Then finishes the handshake if the peer's hello
    /// has arrived, and otherwise sends a hello if one is due.
    fn advance_handshake(&mut self) -> Result<()> {
        let Some(handshake) = &mut self.handshake else { return Ok(()) };
        if let Some((path, peer, attempts)) = &mut self.connecting {
            let resolved = handshake.set_peer(self.nic.domain(), path, *peer);
            let result =
                attempts.record(resolved.and_then(|()| self.queue.connect(path, self.address.psn)));
            if let Ok(false) = result {
                return Ok(());
            }
            self.connecting = None;
            self.connected = result?;
        }
        if self.peer_connected {
            self.finish_handshake()
        } else {
            handshake.send_hello(self.token.id(HELLO_SENT), self.nic.name())
        }
    }

    /// Ends the handshake, now that both sides have connected. An empty write tells the peer so, in
    /// case every hello from this side was lost.
    fn finish_handshake(&mut self) -> Result<()> {
        self.handshake = None;
        let first = self.flow.reserve_first();
        self.post_from_ring(first)
    }

    /// Whether it is connecting, or waits to hear that the peer has connected.
    pub(crate) fn is_connecting(&self) -> bool {
        (self.connected || self.connecting.is_some())
            && self.handshake.is_some()
            && self.failure.is_none()
    }

    /// Takes the next step of the handshake, if one is due. An error fails the connection.
    pub(crate) fn on_timer(&mut self) {
        if let Err(error) = self.advance_handshake() {
            self.fail(error);
        }
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        let failure = self.failure.as_ref().filter(|_| !self.awaits_cause());
        failure.map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Whether the connection has been flushed, and is holding that error back in case its cause is
    /// reported.
    #[inline]
    pub(crate) fn awaits_cause(&self) -> bool {
        self.unexplained.is_some_and(|since| since.elapsed() < FLUSH_GRACE)
    }

    /// Records the connection's first failure, or replaces a flush that had no known cause.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) {
        if self.failure.is_none() || self.unexplained.is_some() {
            (self.failure, self.unexplained) = (Some(error), None);
        }
    }

    /// Handles one of this connection's completions.
    #[inline]
    pub(crate) fn complete(&mut self, completion: &ibv_wc) {
        let purpose = completion.wr_id % 4;
        if matches!(purpose, HELLO_SENT | HELLO_RECEIVED) && self.handshake.is_none() {
            return;
        }
        if completion.status == IBV_WC_SUCCESS {
            // Ignore successes after a failure: a refused write left a gap, so the byte counts must
            // not advance past it.
            if self.failure.is_none()
                && let Err(error) = self.handle_success(purpose, completion)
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
    fn handle_success(&mut self, purpose: u64, completion: &ibv_wc) -> Result<()> {
        match purpose {
            WRITE => self.flow.completed(),
            RECEIVE if completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM => {
                self.handshake = None;
                let (immediate, len) = (u32::from_be(completion.imm_data), completion.byte_len);
                self.flow
                    .arrived(immediate, len as usize)
                    .map_err(|e| e.during(self.nic.name()))?;
                if self.flow.refill() {
                    self.post_receives()?;
                }
            }
            RECEIVE => {
                let message = format!("{}: the peer sent what is not a write", self.nic.name());
                return Err(Error::new(ErrorKind::Protocol, message));
            }
            HELLO_SENT => self.handshake.iter_mut().for_each(Handshake::hello_sent),
            _ if self.connected => self.finish_handshake()?,
            _ => self.peer_connected = true,
        }
        self.give_credit()
    }

    fn post_receives(&self) -> Result<()> {
        let receive = ReceiveRequest { id: self.token.id(RECEIVE), target: Segment::default() };
        // SAFETY: the receives have no target.
        unsafe { self.queue.receive(&[receive; REFILL as usize]) }
    }

    /// Returns credits to the peer in an empty write, if enough are owed.
    #[inline]
    fn give_credit(&mut self) -> Result<()> {
        self.flow.update().map_or(Ok(()), |update| self.post_from_ring(update))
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

    /// Whether a write of this kind could be posted now.
    #[inline]
    pub(crate) fn has_room(&self, kind: WriteKind) -> bool {
        self.handshake.is_none() && self.flow.allowance(kind) > 0
    }

    /// Copies as much of `slices` into the stream as there is room for.
    #[inline]
    pub(crate) fn send(&mut self, slices: &[IoSlice<'_>]) -> Result<usize> {
        self.check()?;
        let total = slices.iter().fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
        let (mut slices, mut current, mut sent) = (slices.iter(), &[][..], 0);
        let chunk = COPY_CHUNK.min(self.max_message);
        while self.handshake.is_none()
            && let Some(reservation) = self.flow.write(WriteKind::Copied, chunk.min(total - sent))
        {
            let (mut at, end) =
                (RING + reservation.offset, RING + reservation.offset + reservation.len);
            while at < end {
                while current.is_empty() {
                    current = slices.next().expect("no more is reserved than the slices hold");
                }
                let part;
                (part, current) = current.split_at(current.len().min(end - at));
                // SAFETY: the reserved bytes lie in the send ring, to which nothing refers, and the
                // peer has received what they held before.
                unsafe {
                    let to = self.memory().as_ptr().add(at);
                    to.copy_from_nonoverlapping(part.as_ptr(), part.len());
                }
                at += part.len();
            }
            self.post_from_ring(reservation).inspect_err(|error| self.fail(error.clone()))?;
            sent += reservation.len;
        }
        self.counters.copied_in.add(sent);
        Ok(sent)
    }

    /// Posts as much of `range` as there is room for, in one chain of requests. It goes to `place`,
    /// a peer's buffer and an offset in it, or to the stream if that is `None`.
    pub(crate) fn send_from(
        &mut self,
        source: &MemoryRegion,
        range: Range<usize>,
        place: Option<(RemoteBuffer, usize)>,
    ) -> Result<usize> {
        self.check()?;
        let kind = if place.is_some() { WriteKind::Put } else { WriteKind::Borrowed };
        let (mut chain, mut count, mut sent) = ([SendRequest::default(); QueuePair::CHAIN], 0, 0);
        let chunk = CHUNK.min(self.max_message);
        while self.handshake.is_none()
            && count < chain.len()
            && let Some(reservation) = self.flow.write(kind, chunk.min(range.len() - sent))
        {
            let start = range.start + sent;
            let place = place.map_or((self.remote, reservation.offset), |(to, at)| (to, at + sent));
            chain[count] =
                self.request(reservation, source.segment(start..start + reservation.len), place);
            (count, sent) = (count + 1, sent + reservation.len);
        }
        self.post(&chain[..count]).inspect_err(|error| self.fail(error.clone()))?;
        Ok(sent)
    }

    /// Posts the write of the reserved part of the send ring.
    #[inline]
    fn post_from_ring(&self, reservation: Reservation) -> Result<()> {
        let start = RING + reservation.offset;
        let source = self.rings.segment(start..start + reservation.len);
        let inline = (1..=self.queue.inline_limit()).contains(&reservation.len);
        self.counters.inlined.add(inline.into());
        self.post(&[SendRequest {
            inline,
            ..self.request(reservation, source, (self.remote, reservation.offset))
        }])
    }

    #[inline]
    fn request(
        &self,
        reservation: Reservation,
        source: Segment,
        place: (RemoteBuffer, usize),
    ) -> SendRequest<'static> {
        let (RemoteBuffer { address, key, .. }, offset) = place;
        let (address, immediate) = (address + offset as u64, Some(reservation.immediate));
        let (id, operation) = (self.token.id(WRITE), Operation::Write { address, key, immediate });
        SendRequest { id, operation, source, signalled: reservation.signalled, inline: false }
    }

    #[inline]
    fn post(&self, chain: &[SendRequest<'_>]) -> Result<()> {
        let counters = &self.counters;
        counters.requests.add(chain.len());
        counters.signalled.add(chain.iter().filter(|request| request.signalled).count());
        counters.doorbells.add(chain.len().div_ceil(QueuePair::CHAIN));
        // SAFETY: only the send ring is sent inline. The card reads any other source through its
        // region, which holds on to the memory for as long as the key is good.
        unsafe { self.queue.post(chain) }
    }
}
