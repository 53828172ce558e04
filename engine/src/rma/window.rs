//! The engine's side of a window: its layout, and carrying out puts and signals.
//!
//! A window's memory holds the wakeup flag of `shared_buffers`, then the signals, with a few cache
//! lines for each writer, and then the data. A peer that shares memory is written to directly. One
//! that an RMA channel reaches is served by `window::channel`, outside the engine. For any other
//! the window is *emulated*: the peer is sent frames, which its engine applies, though where the
//! transport can put, the data itself goes straight to its place.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use tenon_transport_core::{Error, ErrorKind, Memory, Result};

use super::shared_buffers::{PREAMBLE, SharedBuffers};
use crate::activity::Activity;
use crate::connections::Connections;
use crate::groups::GroupState;
use crate::memory::{CACHE_LINE_PAIR, Mapping, Registration, heap};
use crate::protocol::{Put, PutSource, Revocation};
use crate::wire::{Header, Kind, violation};

/// A slice is copied and queued in pieces of this many bytes, so a large one needs little memory.
pub(crate) const PIECE: usize = 256 << 10;

/// The data starts on a page, which suits any element type and any device.
const PAGE: usize = 4096;

/// What to put.
pub(crate) enum Bytes<'a> {
    Borrowed(&'a [u8]),
    /// A part of this rank's own data.
    Own(Range<usize>),
}

impl Bytes<'_> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Own(range) => range.len(),
        }
    }
}

/// Where things lie in a window's memory, alike on all members.
#[derive(Clone)]
pub(crate) struct Layout {
    /// How many signals each writer has.
    signals: usize,
    /// The bytes of one set of signals. A writer has a set for each queue.
    stride: usize,
    /// How many queues the window's RMA channel has, or one if there is none.
    pub(crate) queues: usize,
    pub(crate) data: Range<usize>,
    /// The staging buffer, to which a slice is copied so that an RMA channel can send it.
    pub(crate) staging: Range<usize>,
}

impl Layout {
    /// `len` is in bytes. `queues` is zero if the group has no RMA channels.
    pub(crate) fn new(ranks: usize, queues: usize, len: usize, signals: usize) -> Result<Self> {
        let (staging, queues) = (if queues > 0 { len.min(4 * PIECE) } else { 0 }, queues.max(1));
        let layout = || {
            let stride = signals.checked_mul(8)?.checked_next_multiple_of(CACHE_LINE_PAIR)?;
            let table = stride.checked_mul(ranks * queues)?;
            let start = table.checked_add(PREAMBLE)?.checked_next_multiple_of(PAGE)?;
            let end = start.checked_add(len)?;
            let staging = end..end.checked_add(staging)?;
            Some(Self { signals, stride, queues, data: start..end, staging })
        };
        layout().ok_or_else(|| {
            let message = "`len` and `signals` come to more than memory holds";
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }

    /// The offset of the counter that `writer` raises through `queue`.
    pub(crate) fn signal(&self, writer: usize, queue: usize, signal: usize) -> usize {
        PREAMBLE + (writer * self.queues + queue) * self.stride + signal * 8
    }
}

/// The engine's state for one window.
pub(crate) struct WindowState {
    pub(crate) buffers: SharedBuffers,
    /// The header of this window's frames.
    header: Header,
    layout: Layout,
    /// For each member, whether an RMA channel joins it to this rank.
    pub(crate) by_rma: Vec<bool>,
    /// Whether some member sends frames, which this engine must be running to apply.
    pub(super) is_emulated: bool,
    registrations: Arc<[Registration]>,
    /// The world ranks that have the remote key to this rank's data, and send their own in return.
    put_peers: Vec<usize>,
}

impl WindowState {
    /// Allocates and registers the window's memory, and sends its remote key to the peers that can
    /// put.
    pub(crate) fn new(
        group: &GroupState,
        connections: &mut Connections,
        number: u64,
        layout: Layout,
        by_rma: Vec<bool>,
    ) -> Result<Self> {
        let mut header = Header::new(Kind::Put);
        (header.group, header.tag) = (group.id, number);
        let buffers = SharedBuffers::new(group, connections, number, layout.staging.end)?;
        let others = group.members.iter().zip(&by_rma).filter(|&(_, &joined)| !joined);
        let mut others: Vec<_> = others.map(|(&peer, _)| peer).collect();
        others.retain(|&peer| peer != group.me() && !connections.shares_memory(peer));
        let (is_emulated, mut put_peers) = (!others.is_empty(), others);
        put_peers.retain(|&peer| !layout.data.is_empty() && connections.puts_to(peer));
        let registrations =
            connections.register(buffers.own().memory(), put_peers.iter().copied())?.into();
        for &peer in &put_peers {
            connections
                .open(peer)?
                .send_window_key(header, buffers.own().slice(layout.data.clone()));
        }
        Ok(Self { buffers, header, layout, by_rma, is_emulated, registrations, put_peers })
    }

    /// Goes on exchanging mappings and remote keys. Returns whether that is complete.
    pub(crate) fn poll_exchange(
        &mut self,
        connections: &mut Connections,
        activity: &mut Activity,
    ) -> Result<bool> {
        if !self.buffers.poll_exchange(connections, activity)? {
            return Ok(false);
        }
        connections.poll_soon = true;
        let Header { group, tag: number, .. } = self.header;
        let knows =
            |peer| connections.get(peer).is_some_and(|link| link.knows_window(group, number));
        let awaited = self.put_peers.iter().find(|&&peer| !knows(peer));
        awaited.map_or(Ok(true), |&peer| activity.wait_for(peer, connections))
    }

    /// Revokes the peers' remote keys. The memory stays registered until they have all answered.
    pub(super) fn close(self, connections: &mut Connections) {
        for peer in self.put_peers {
            let revocation = Revocation::Window(self.header.tag, self.registrations.clone());
            connections.revoke_keys(peer, self.header.group, revocation);
        }
    }

    /// The address of a part of this rank's data.
    pub(crate) fn own(&self, range: Range<usize>) -> *mut u8 {
        self.buffers.own().bytes(self.layout.data.start + range.start, range.len())
    }

    /// This rank's memory, and the byte at which its data starts.
    pub(crate) fn memory(&self) -> (Memory, usize) {
        (self.buffers.own().memory().clone(), self.layout.data.start)
    }

    /// The address of the data of the member `rank`, if it is mapped here.
    pub(crate) fn data_of(&self, rank: usize) -> Option<*mut u8> {
        Some(self.buffers.mapping(rank)?.bytes(self.layout.data.start, self.layout.data.len()))
    }

    /// The value of a signal from `writer`. An RMA channel's queues are not ordered with each
    /// other, so a signal counts only once it has arrived through all of them.
    pub(crate) fn read_signal(&self, writer: usize, signal: usize) -> u64 {
        let queues = if self.by_rma[writer] { self.layout.queues } else { 1 };
        let word = |queue| self.buffers.own().word(self.layout.signal(writer, queue, signal));
        (0..queues).map(|queue| word(queue).load(Acquire)).min().unwrap_or(0)
    }

    /// Puts bytes into the data of the member `to`, whose world rank is `peer`. The caller has
    /// checked the bounds.
    pub(crate) fn put(
        &self,
        to: usize,
        peer: usize,
        offset: usize,
        bytes: Bytes<'_>,
        connections: &mut Connections,
    ) -> Result<()> {
        if let Some(target) = self.buffers.mapping(to) {
            let (source, len) = match bytes {
                Bytes::Borrowed(bytes) => (bytes.as_ptr(), bytes.len()),
                Bytes::Own(range) => (self.own(range.clone()).cast_const(), range.len()),
            };
            // SAFETY: both are in bounds, and may overlap. The caller holds the engine's lock,
            // outside which this process touches only ranges that no put names.
            unsafe { target.bytes(self.layout.data.start + offset, len).copy_from(source, len) };
            connections.count_mapped(peer, len);
            return Ok(());
        }
        let (source, range) = match bytes {
            Bytes::Borrowed(bytes) => {
                (PutSource::Copy(heap::copy_of(bytes)?.into()), 0..bytes.len())
            }
            Bytes::Own(Range { start, end }) => (
                PutSource::Window(self.buffers.own().clone()),
                self.layout.data.start + start..self.layout.data.start + end,
            ),
        };
        let mut header = self.header;
        header.len = offset as u64;
        connections.open(peer)?.puts().push(Put { header, source, range });
        Ok(())
    }

    /// Raises a signal on the member `to`, behind the puts that this rank has made to it.
    pub(crate) fn signal(
        &self,
        group: &GroupState,
        to: usize,
        signal: usize,
        value: u64,
        connections: &mut Connections,
    ) -> Result<()> {
        if let Some(target) = self.buffers.mapping(to) {
            target.word(self.layout.signal(group.rank, 0, signal)).store(value, Release);
            self.buffers.wake_sleepers(to..to + 1, &group.members, connections);
            return Ok(());
        }
        let mut header = self.header.as_kind(Kind::Signal);
        (header.len, header.stamp.call.count) = (signal as u64, value);
        header.stamp.call.root = group.rank as u32;
        connections.open(group.members[to])?.puts().push(Put::bare(header));
        Ok(())
    }

    /// Where the payload of a peer's put goes.
    pub(crate) fn put_target(&self, header: &Header) -> Result<(Mapping, usize)> {
        if header.len.saturating_add(header.payload.into()) > self.layout.data.len() as u64 {
            return Err(violation("a put that ends outside its window"));
        }
        Ok((self.buffers.own().clone(), self.layout.data.start + header.len as usize))
    }

    /// Applies a signal from `peer`.
    pub(crate) fn apply_signal(
        &self,
        group: &GroupState,
        peer: usize,
        header: &Header,
    ) -> Result<()> {
        let (writer, value) = (header.stamp.call.root as usize, header.stamp.call.count);
        if group.members.get(writer) != Some(&peer) || header.len >= self.layout.signals as u64 {
            return Err(violation("a signal that is not its own"));
        }
        self.buffers
            .own()
            .word(self.layout.signal(writer, 0, header.len as usize))
            .fetch_max(value, Release);
        Ok(())
    }
}
