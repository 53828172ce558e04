//! Sends and receives chunks through the rings of one window, as [`layout`](crate::layout) defines
//! them.
//!
//! If the receiver's window is mapped here, a chunk is written straight into its slot. Otherwise it
//! is staged in the second half of this rank's window, which mirrors the first, and put from there.
//!
//! A slot belongs to the sender until it signals the chunk, and then to the receiver until that
//! releases it. By then the put has arrived, so the staging slot is free too. The `unsafe` blocks
//! rely on that ownership.

use std::cell::{Cell, RefCell};
use std::task::Waker;

use bytemuck::Zeroable;
use tenon_collectives::Group;
use tenon_collectives::ext::{CallKind, GroupExt, Span};
use tenon_cpu_kernels::rows::Term;
use tenon_engine::{Call, Communicator, Pending, Window, WindowExt};
use tenon_transport_core::{Error, Result};

use crate::Mode;
use crate::layout::{CLOSED, ChunkHeader, Layout, READ, Ring, SIGNALS, WRITTEN};
use crate::memory::Spare;
use crate::paths::Paths;
use crate::peers::{PeerErrors, Peers, Violation};
use crate::settings::ExchangePlan;

/// This rank's ends of the rings to and from all its peers.
pub(super) struct Rings {
    pub(super) layout: Layout,
    pub(super) paths: Paths,
    /// The call in progress, which every chunk's header must match.
    call: Call,
    window: RefCell<Window<u8>>,
    communicator: Communicator,
    /// This rank's window.
    own: Span,
    peers: Vec<Peer>,
    /// Whether a receiver signals each slot that it releases, which only throughput mode needs.
    acknowledges: bool,
    chunks: Spare<Chunk<'static>>,
    /// Kept here for combine, so that a warm call allocates nothing.
    pub(super) terms: Spare<Term<'static, f32>>,
}

struct Peer {
    ring: Ring,
    /// The peer's window, if that is mapped here.
    mapped: Option<Span>,
    /// The number of chunks sent to the peer, and received from it.
    sent: Cell<u64>,
    received: Cell<u64>,
}

/// A chunk that has arrived. It must be released before its sender's next chunk is received, and
/// before the call ends.
pub(super) struct Chunk<'a> {
    pub(super) from: usize,
    /// The number of records that have not been consumed.
    pub(super) count: usize,
    /// Its records, and whatever follows them in the slot.
    pub(super) body: &'a [u8],
}

impl Rings {
    pub(super) fn open(group: &mut Group, plan: &ExchangePlan) -> Result<Self> {
        let (&ExchangePlan { layout, mode, window_bytes, .. }, paths) = (plan, plan.paths.clone());
        let window = group.window_for(CallKind::Exchange, window_bytes, SIGNALS)?;
        let peers = (0..paths.size()).map(|peer| {
            let (sent, received) = Default::default();
            let mapped = window.mapping(peer)?.map(|start| Span::new(start, window_bytes));
            Ok(Peer { ring: paths.ring(peer), mapped, sent, received })
        });
        let peers: Vec<_> = peers.collect::<Result<_>>()?;
        let (own, communicator) =
            (peers[paths.me].mapped.unwrap_or_default(), group.communicator().share()?);
        let (call, acknowledges) = (Call::default(), mode == Mode::Throughput);
        Ok(Self {
            layout,
            paths,
            call,
            window: window.into(),
            communicator,
            own,
            peers,
            acknowledges,
            chunks: Spare::new(),
            terms: Spare::new(),
        })
    }

    /// Makes what follows part of the call that `peers` are in.
    pub(super) fn enter(&mut self, peers: &Peers) {
        self.call = peers.call;
        self.window.get_mut().serve(peers.call, peers.timeout);
    }

    /// Whether every peer's chunk of a low-latency call has arrived. `wait` is for the first peer
    /// whose chunk has not, and the arguments are those of `Backend::poll`.
    pub(super) fn poll_all(
        &self,
        peers: &Peers,
        wait: &mut Option<Pending>,
        waker: Option<&Waker>,
    ) -> Result<bool> {
        let waker = waker.map(|waker| (waker, peers.timeout));
        let mut senders = self.paths.sources(true);
        loop {
            if let Some(pending) = wait {
                let polled = pending.poll(waker).map_err(|error| {
                    // The peers put their own call's name in front, so they get the error without it.
                    self.communicator.fail(error.clone());
                    pending.attribute(error)
                });
                let Some(finished) = polled? else { return Ok(false) };
                *wait = None;
                finished.result?;
            }
            let Some(from) = senders.next() else { return Ok(true) };
            let due = self.peers[from].received.get() + 1;
            // A wait for zero only reads the signal.
            if self.window.borrow_mut().wait(from, WRITTEN, 0)? < due {
                *wait = Some(self.window.borrow().start_wait(from, WRITTEN, due)?);
            }
        }
    }

    /// Sends `to` the chunk for a `round` of the tokens of `source`. `write` fills in the records,
    /// and returns their number and their bytes.
    pub(super) fn send(
        &self,
        to: usize,
        (source, round): (usize, usize),
        write: impl FnOnce(&mut [u8]) -> Result<(usize, usize)>,
    ) -> Result<()> {
        let Peer { ring, mapped, sent, .. } = &self.peers[to];
        let number = sent.get();
        // Wait even if no acknowledgement is due: the wait fails in a forked child, which must not
        // touch the slot.
        let due =
            if self.acknowledges { (number + 1).saturating_sub(ring.slots as u64) } else { 0 };
        self.wait(to, READ, due)?;
        let (index, size) = ((number % ring.slots as u64) as usize, self.layout.slot());
        let (target, staged) = (
            (ring.send_start + index) * size,
            self.own.len() / 2 + (ring.recv_start + index) * size,
        );
        let slot =
            mapped.map_or_else(|| self.own.part(staged, size), |window| window.part(target, size));
        // SAFETY: the window keeps the slot alive, and it is this rank's until the signal.
        let (head, body) = unsafe { slot.write() }.split_at_mut(size_of::<ChunkHeader>());
        let (count, len) = write(body)?;
        let header = ChunkHeader { count: count as u32, ..self.header(source, round) };
        head.copy_from_slice(bytemuck::bytes_of(&header));

        let (mut window, len) = (self.window.borrow_mut(), size_of::<ChunkHeader>() + len);
        match mapped {
            Some(_) => window.count_stored(to, len)?,
            None => window.put(to, target, staged..staged + len)?,
        }
        sent.set(number + 1);
        window.signal(to, WRITTEN, number + 1)
    }

    /// Waits for the next chunk of `from`, which must be for that `round` of that `source`.
    pub(super) fn receive(
        &self,
        from: usize,
        (source, round): (usize, usize),
    ) -> Result<Chunk<'_>> {
        let Peer { ring, received, .. } = &self.peers[from];
        let number = received.replace(received.get() + 1);
        self.wait(from, WRITTEN, number + 1)?;
        let (index, size) = ((number % ring.slots as u64) as usize, self.layout.slot());
        // SAFETY: the window keeps the slot alive, and it is this rank's until the chunk is
        // released.
        let slot = unsafe { self.own.part((ring.recv_start + index) * size, size).read() };
        let (head, body) = slot.split_at(size_of::<ChunkHeader>());
        let header: ChunkHeader = bytemuck::pod_read_unaligned(head);
        if header.call != self.call {
            return Err(PeerErrors(&self.communicator).mismatch(from, &header.call, &self.call));
        }
        let count = header.count as usize;
        if (ChunkHeader { count: 0, ..header }) != self.header(source, round)
            || count > self.layout.chunk
        {
            return Err(self.violation(from, Violation::OutOfOrder));
        }
        Ok(Chunk { from, count, body })
    }

    /// Waits for the next chunk of each of `senders`, which come with their sources.
    pub(super) fn receive_all(
        &self,
        senders: impl Iterator<Item = (usize, usize)>,
        round: usize,
    ) -> Result<Vec<Chunk<'_>>> {
        let mut chunks = self.chunks.take();
        for (from, source) in senders {
            chunks.push(self.receive(from, (source, round))?);
        }
        Ok(chunks)
    }

    /// Releases what is left of a list from [`receive_all`](Self::receive_all), and keeps its memory.
    pub(super) fn release_all(&self, mut chunks: Vec<Chunk<'_>>) {
        chunks.drain(..).for_each(|chunk| self.release(chunk));
        self.chunks.keep(chunks);
    }

    /// Gives a chunk's slot back to its sender.
    pub(super) fn release(&self, chunk: Chunk<'_>) {
        if self.acknowledges {
            // The sender may have finished and left. Any other failure shows at the next wait.
            let read = self.peers[chunk.from].received.get();
            let _ = self.window.borrow_mut().signal(chunk.from, READ, read);
        }
    }

    /// Waits until `signal` from `peer` reaches `count`. Fails if the peer drops its exchange
    /// first.
    fn wait(&self, peer: usize, signal: usize, count: u64) -> Result<()> {
        if self.window.borrow_mut().wait(peer, signal, count)? & !CLOSED >= count {
            return Ok(());
        }
        Err(PeerErrors(&self.communicator).dropped(peer, &self.call))
    }

    fn header(&self, source: usize, round: usize) -> ChunkHeader {
        ChunkHeader {
            call: self.call,
            source: source as u32,
            round: round as u32,
            ..ChunkHeader::zeroed()
        }
    }

    pub(super) fn violation(&self, rank: usize, violation: Violation) -> Error {
        PeerErrors(&self.communicator).violation(rank, violation)
    }
}

/// Tells the peers that nothing more will come, and flushes the chunks of the last call, which
/// may have returned before they were sent.
impl Drop for Rings {
    fn drop(&mut self) {
        // A panic reaches the peers by itself, with its reason.
        if std::thread::panicking() {
            return;
        }
        let window = self.window.get_mut();
        for (rank, peer) in self.peers.iter().enumerate().filter(|(_, peer)| peer.ring.slots > 0) {
            // Errors are ignored, since the peer may already have left.
            let _ = window.signal(rank, WRITTEN, peer.sent.get() | CLOSED);
            let _ = window.signal(rank, READ, peer.received.get() | CLOSED);
        }
        let _ = window.flush();
    }
}
