//! The engine's side of a window whose writer and reader are GPU kernels.
//!
//! Kernels describe their puts and signals in a proxy FIFO, and the engine sends them as the frames
//! of an emulated window. It never has the GPU do anything, since work queued on a GPU may sit behind
//! the very kernel that waits for it. So the bytes are in pinned host memory, which kernels load and
//! store, unless the network cards of both ranks can reach GPU memory. Signals are always pinned.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use tenon_transport_core::fifo::{Fifo, Source, Write};
use tenon_transport_core::{Error, ErrorKind, Memory, Result};

use crate::connections::Connections;
use crate::groups::GroupState;
use crate::memory::{Mapping, Registration};
use crate::protocol::{Put, PutSource, Revocation};
use crate::wire::{Header, Kind, violation};

/// The most writes that are taken from the FIFO before any is sent.
const BATCH: usize = 64;

/// The memory that the bytes between this rank and a peer leave from and land in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// Pinned host memory, over any transport.
    Pinned,
    /// The GPU's memory, which both ranks have registered with their cards.
    Device,
}

/// What a [`ProxiedWindow`](crate::ProxiedWindow) is made of. The engine may drop any of it under its
/// lock, so no drop may block.
pub struct ProxiedMemory {
    /// For each member that this window serves, where its bytes land.
    pub landings: Vec<Option<Landing>>,
    /// The FIFO to which kernels push. A word's offset counts within the peer's `signals`.
    pub fifo: Fifo,
    /// Pinned words, which only peers' signals change.
    pub signals: Memory,
    /// How many bytes of `signals` belong to each writer, in the order of the ranks.
    pub signal_bytes: usize,
    /// The window in pinned memory. It may be empty if no bytes land there.
    pub pinned: Memory,
    /// The window in the GPU's memory.
    pub device: Memory,
    /// The registrations of both windows. That of `device` is needed if any bytes land there.
    pub registrations: Vec<Registration>,
    /// Makes what a card has written to `device` visible to running kernels. It must be brief.
    pub flush: Box<dyn Fn() -> Result<()> + Send>,
}

impl fmt::Debug for ProxiedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxiedMemory").field("landings", &self.landings).finish_non_exhaustive()
    }
}

/// The engine's state for one such window.
pub(crate) struct ProxiedState {
    header: Header,
    landings: Vec<Option<Landing>>,
    fifo: Fifo,
    signals: Mapping,
    signal_bytes: usize,
    pinned: Mapping,
    device: Mapping,
    registrations: Arc<[Registration]>,
    flush: Box<dyn Fn() -> Result<()> + Send>,
    /// The world ranks that may have the remote key to one of the windows.
    put_peers: Vec<usize>,
    /// How many writes have been taken from the FIFO.
    taken: u64,
    /// The latest of those, from the oldest that is incomplete on: each one's world rank, and the
    /// count of written operations on that link at which it is complete.
    unwritten: VecDeque<(usize, u64)>,
}

impl ProxiedState {
    /// Sends the remote keys to the peers that can put.
    pub(crate) fn new(
        group: &GroupState,
        connections: &mut Connections,
        number: u64,
        memory: ProxiedMemory,
    ) -> Result<Self> {
        let mut header = Header::new(Kind::Put);
        (header.group, header.tag) = (group.id, number);
        let mut this = Self {
            header,
            landings: memory.landings,
            fifo: memory.fifo,
            signals: Mapping::new(memory.signals, group.members.len() * memory.signal_bytes)?,
            signal_bytes: memory.signal_bytes,
            pinned: Mapping::new(memory.pinned, 0)?,
            device: Mapping::new(memory.device, 0)?,
            registrations: memory.registrations.into(),
            flush: memory.flush,
            put_peers: Vec::new(),
            taken: 0,
            unwritten: VecDeque::new(),
        };
        for (rank, &peer) in group.members.iter().enumerate() {
            if let Some(window) = this.window_for(rank).filter(|_| connections.puts_to(peer)) {
                let bytes = window.slice(0..window.memory().len());
                connections.open(peer)?.send_window_key(header, bytes);
                this.put_peers.push(peer);
            }
        }
        Ok(this)
    }

    fn window_for(&self, rank: usize) -> Option<&Mapping> {
        self.landings.get(rank).copied().flatten().map(|landing| match landing {
            Landing::Pinned => &self.pinned,
            Landing::Device => &self.device,
        })
    }

    /// A world rank whose remote key is needed, and has not arrived.
    pub(crate) fn awaited(&self, group: &GroupState, connections: &Connections) -> Option<usize> {
        let Header { group: id, tag: number, .. } = self.header;
        let knows = |peer| connections.get(peer).is_some_and(|link| link.knows_window(id, number));
        let peers = group.members.iter().copied().zip(&self.landings);
        let mut direct = peers.filter(|&(_, &landing)| landing == Some(Landing::Device));
        direct.find(|&(peer, _)| !knows(peer)).map(|(peer, _)| peer)
    }

    /// Queues the writes that kernels have pushed, and tells them of those that have completed.
    /// Returns whether there were any of either.
    pub(crate) fn serve(
        &mut self,
        group: &GroupState,
        connections: &mut Connections,
    ) -> Result<bool> {
        let before = (self.taken, self.completed());
        for _ in 0..BATCH {
            let Some(write) = self.fifo.take(self.taken).map_err(|_| invalid_write())? else {
                break;
            };
            let put = self.frame_for(write).ok_or_else(invalid_write)?;
            let (peer, mut count) = (group.members[write.peer], 0);
            if !has_left(connections, peer)? {
                let puts = connections.open(peer)?.puts();
                puts.push(put);
                count = puts.queued;
            }
            self.unwritten.push_back((peer, count));
            self.taken += 1;
        }
        while let Some(&(peer, count)) = self.unwritten.front()
            && (has_left(connections, peer)?
                || connections.get_mut(peer).is_none_or(|link| link.puts().written >= count))
        {
            self.unwritten.pop_front();
        }
        let has_moved = (self.taken, self.completed()) != before;
        if has_moved {
            self.fifo.publish(self.completed(), false);
        }
        Ok(has_moved)
    }

    fn completed(&self) -> u64 {
        self.taken - self.unwritten.len() as u64
    }

    /// The operation that carries out `write`, or `None` if that is out of bounds.
    fn frame_for(&self, write: Write) -> Option<Put> {
        let window = self.window_for(write.peer)?;
        let mut header = self.header;
        header.len = write.offset;
        match write.source {
            Source::Word(value) => {
                header.stamp.call.count = value;
                Some(Put::bare(header.as_kind(Kind::Signal)))
            }
            Source::Block { start, len } => {
                let range = start as usize..start.checked_add(len)? as usize;
                let source = PutSource::Window(window.clone());
                (range.end <= window.memory().len()).then_some(Put { header, source, range })
            }
        }
    }

    /// Whether every write that kernels have pushed has been sent.
    pub(crate) fn is_flushed(&self) -> bool {
        self.unwritten.is_empty() && self.fifo.take(self.taken) == Ok(None)
    }

    /// Where the payload of a peer's put goes, if it comes in the stream.
    pub(crate) fn put_target(&self, header: &Header) -> Result<(Mapping, usize)> {
        if header.len.saturating_add(header.payload.into()) > self.pinned.memory().len() as u64 {
            return Err(violation("a put that ends outside its window"));
        }
        Ok((self.pinned.clone(), header.len as usize))
    }

    /// Applies a signal from the world rank `peer`.
    pub(crate) fn apply_signal(
        &self,
        group: &GroupState,
        peer: usize,
        header: &Header,
    ) -> Result<()> {
        let offset = header.len as usize;
        let writer = offset.checked_div(self.signal_bytes).filter(|_| offset.is_multiple_of(8));
        let writer = writer.filter(|&writer| group.members.get(writer) == Some(&peer));
        let writer = writer.ok_or_else(|| violation("a signal that is not its own"))?;
        if self.landings[writer] == Some(Landing::Device) {
            (self.flush)()?;
        }
        self.signals.word(offset).fetch_max(header.stamp.call.count, Release);
        Ok(())
    }

    /// Revokes the peers' remote keys. The memory stays registered until they have all answered.
    pub(crate) fn close(self, connections: &mut Connections) {
        for peer in self.put_peers {
            let revocation = Revocation::Window(self.header.tag, self.registrations.clone());
            connections.revoke_keys(peer, self.header.group, revocation);
        }
    }
}

/// Whether `peer` has left the job, so that writes to it are discarded. Fails if the connection to
/// it has broken.
fn has_left(connections: &Connections, peer: usize) -> Result<bool> {
    match connections.require(peer) {
        Err(error) if error.kind() == ErrorKind::RankFailed => Ok(true),
        other => other.map(|()| false),
    }
}

#[cold]
fn invalid_write() -> Error {
    let message =
        "a kernel has written over its channel's proxy FIFO; find it with compute-sanitizer";
    Error::new(ErrorKind::Transport, message)
}
