//! Letters between ranks, through the rings of one window.
//!
//! A letter is written where it will be read if the reader's window is mapped here. Otherwise it is
//! written in the second half of this rank's window, which mirrors the first, and put from there.
//!
//! A slot belongs to its writer until the signal that follows the letter, and then to its reader
//! until that has finished with it (see [`layout`](crate::layout)). By then the put has arrived,
//! so its source is free too. That ownership is what the `unsafe` blocks rely on.

use std::cell::{Cell, RefCell};

use bytemuck::Zeroable;
use tenon_collectives::Group;
use tenon_collectives::ext::{GroupExt, Span};
use tenon_engine::{Call, Communicator, Window, WindowExt};
use tenon_transport_core::{Error, Result};

use crate::Mode;
use crate::layout::{CLOSED, ChunkHeader, Layout, READ, Ring, SIGNALS, WRITTEN};
use crate::paths::Paths;
use crate::peers::{PeerErrors, Violation};
use crate::settings::ExchangePlan;

pub(super) struct Mailbox {
    pub(super) layout: Layout,
    pub(super) paths: Paths,
    /// The call under way.
    pub(super) call: Call,
    window: RefCell<Window<u8>>,
    communicator: Communicator,
    own: Span,
    peers: Vec<Peer>,
    acknowledges: bool,
}

struct Peer {
    ring: Ring,
    /// Its window, if that is mapped here.
    mapped: Option<Span>,
    written: Cell<u64>,
    opened: Cell<u64>,
}

/// A letter that has arrived. It must be closed before the next from its writer is opened, and
/// before the call ends.
pub(super) struct Letter<'a> {
    pub(super) from: usize,
    pub(super) count: usize,
    /// Its records, and whatever follows them in the slot.
    pub(super) body: &'a [u8],
}

impl Mailbox {
    pub(super) fn open(group: &mut Group, plan: &ExchangePlan) -> Result<Self> {
        let (&ExchangePlan { layout, mode, window_bytes, .. }, paths) = (plan, plan.paths.clone());
        let window = group.window::<u8>(window_bytes, SIGNALS)?;
        let peers = (0..paths.size()).map(|peer| {
            let (written, opened) = Default::default();
            let mapped = window.mapping(peer)?.map(|start| Span::new(start, window_bytes));
            Ok(Peer { ring: paths.ring(peer), mapped, written, opened })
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
        })
    }

    /// Sends `to` the letter for a `round` of the tokens of `source`. `write` fills in the records,
    /// and returns their number and their bytes.
    pub(super) fn send(
        &self,
        to: usize,
        (source, round): (usize, usize),
        write: impl FnOnce(&mut [u8]) -> Result<(usize, usize)>,
    ) -> Result<()> {
        let Peer { ring, mapped, written, .. } = &self.peers[to];
        let number = written.get();
        // Even a wait for nothing fails in a forked child, which must not touch the slot.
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
        written.set(number + 1);
        window.signal(to, WRITTEN, number + 1)
    }

    /// Waits for the next letter of `from`, which must be for that `round` of that `source`.
    pub(super) fn receive(
        &self,
        from: usize,
        (source, round): (usize, usize),
    ) -> Result<Letter<'_>> {
        let Peer { ring, opened, .. } = &self.peers[from];
        let number = opened.replace(opened.get() + 1);
        self.wait(from, WRITTEN, number + 1)?;
        let (index, size) = ((number % ring.slots as u64) as usize, self.layout.slot());
        // SAFETY: the window keeps the slot alive, and it is this rank's until the letter is closed.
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
        Ok(Letter { from, count, body })
    }

    pub(super) fn close(&self, letter: Letter<'_>) {
        if self.acknowledges {
            // Its writer may have finished and left. Any other failure shows at the next wait.
            let read = self.peers[letter.from].opened.get();
            let _ = self.window.borrow_mut().signal(letter.from, READ, read);
        }
    }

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

/// Tells the peers that nothing more will come, and sees off the letters of the last call, which
/// may have returned before they left.
impl Drop for Mailbox {
    fn drop(&mut self) {
        // A panic reaches the peers by itself, with its reason.
        if std::thread::panicking() {
            return;
        }
        let window = self.window.get_mut();
        for (rank, peer) in self.peers.iter().enumerate().filter(|(_, peer)| peer.ring.slots > 0) {
            // A peer that has left needs no telling.
            let _ = window.signal(rank, WRITTEN, peer.written.get() | CLOSED);
            let _ = window.signal(rank, READ, peer.opened.get() | CLOSED);
        }
        let _ = window.flush();
    }
}
