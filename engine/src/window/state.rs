//! The engine's side of a window: its layout, and carrying out puts and signals.
//!
//! After the mesh's preamble come the signals, a few cache lines for each writer, and then the
//! data. A peer that shares memory is written to directly, and one that a conduit reaches is left to
//! `remote`. Any other is sent frames, which its engine applies, though where the transport can
//! put, the data itself goes straight to its place.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use tenon_transport_core::{Error, ErrorKind, Memory, Result};

use super::PIECE;
use crate::context::Context;
use crate::frame::{Header, Kind, violation};
use crate::heap;
use crate::link::{Origin, Put, Recall};
use crate::links::Links;
use crate::mesh::{LINE, Mapping, Mesh, PREAMBLE};
use crate::regions::Registration;
use crate::task::Activity;

/// The data starts on a page, which suits any element type and any device.
const PAGE: usize = 4096;

/// What to put.
pub(super) enum Bytes<'a> {
    Borrowed(&'a [u8]),
    /// A part of this rank's own data.
    Own(Range<usize>),
}

impl Bytes<'_> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Own(range) => range.len(),
        }
    }
}

/// Where things lie in a window's memory, alike on all members.
#[derive(Clone)]
pub(super) struct Layout {
    signals: usize,
    /// The bytes of one set of signals. A writer has a set for each lane.
    stride: usize,
    pub(super) lanes: usize,
    pub(super) data: Range<usize>,
    /// Room for slices on their way into a conduit.
    pub(super) stage: Range<usize>,
}

impl Layout {
    /// With no `lanes`, the group has no conduits.
    pub(super) fn new(ranks: usize, lanes: usize, len: usize, signals: usize) -> Result<Self> {
        let (stage, lanes) = (if lanes > 0 { len.min(4 * PIECE) } else { 0 }, lanes.max(1));
        let layout = || {
            let stride = signals.checked_mul(8)?.checked_next_multiple_of(LINE)?;
            let table = stride.checked_mul(ranks * lanes)?;
            let start = table.checked_add(PREAMBLE)?.checked_next_multiple_of(PAGE)?;
            let end = start.checked_add(len)?;
            let stage = end..end.checked_add(stage)?;
            Some(Self { signals, stride, lanes, data: start..end, stage })
        };
        layout().ok_or_else(|| {
            let message = "`len` and `signals` come to more than memory holds";
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }

    pub(super) fn signal(&self, writer: usize, lane: usize, signal: usize) -> usize {
        PREAMBLE + (writer * self.lanes + lane) * self.stride + signal * 8
    }
}

pub(crate) struct WindowState {
    pub(crate) mesh: Mesh,
    /// The header of this window's frames.
    header: Header,
    layout: Layout,
    /// For each member, whether a conduit joins it to this rank.
    pub(super) by_conduit: Vec<bool>,
    /// Whether some member sends frames, which this engine must be running to apply.
    pub(super) is_emulated: bool,
    registrations: Arc<[Registration]>,
    /// The world's ranks that have leave to put into the data, and give the same in return.
    putters: Vec<usize>,
}

impl WindowState {
    pub(super) fn new(
        context: &Context,
        links: &mut Links,
        number: u64,
        layout: Layout,
        by_conduit: Vec<bool>,
    ) -> Result<Self> {
        let mut header = Header::new(Kind::Put);
        (header.group, header.tag) = (context.id, number);
        let mesh = Mesh::new(context, links, number, layout.stage.end)?;
        let others = context.members.iter().zip(&by_conduit).filter(|&(_, &joined)| !joined);
        let mut others: Vec<_> = others.map(|(&peer, _)| peer).collect();
        others.retain(|&peer| peer != context.me() && !links.shares_memory(peer));
        let (is_emulated, mut putters) = (!others.is_empty(), others);
        putters.retain(|&peer| !layout.data.is_empty() && links.puts_to(peer));
        let registrations = links.register(mesh.own().memory(), putters.iter().copied())?.into();
        for &peer in &putters {
            links.open(peer)?.expose(header, mesh.own().slice(layout.data.clone()));
        }
        Ok(Self { mesh, header, layout, by_conduit, is_emulated, registrations, putters })
    }

    /// Carries on swapping mappings and keys, and returns whether that is complete.
    pub(super) fn settle(&mut self, links: &mut Links, activity: &mut Activity) -> Result<bool> {
        if !self.mesh.settle(links, activity)? {
            return Ok(false);
        }
        links.poll_soon = true;
        let Header { group, tag: number, .. } = self.header;
        let knows = |peer| links.get(peer).is_some_and(|link| link.knows_window(group, number));
        let awaited = self.putters.iter().find(|&&peer| !knows(peer));
        awaited.map_or(Ok(true), |&peer| activity.wait_for(peer, links))
    }

    /// Takes back the peers' leave to put. The memory lasts until they have all answered.
    pub(super) fn close(self, links: &mut Links) {
        for peer in self.putters {
            let recall = Recall::Window(self.header.tag, self.registrations.clone());
            links.recall(peer, self.header.group, recall);
        }
    }

    /// The address of a part of this rank's data.
    pub(super) fn own(&self, range: Range<usize>) -> *mut u8 {
        self.mesh.own().bytes(self.layout.data.start + range.start, range.len())
    }

    /// This rank's memory, and the byte at which its data starts.
    pub(super) fn memory(&self) -> (Memory, usize) {
        (self.mesh.own().memory().clone(), self.layout.data.start)
    }

    pub(super) fn data_of(&self, rank: usize) -> Option<*mut u8> {
        Some(self.mesh.mapping(rank)?.bytes(self.layout.data.start, self.layout.data.len()))
    }

    pub(super) fn read_signal(&self, writer: usize, signal: usize) -> u64 {
        let lanes = if self.by_conduit[writer] { self.layout.lanes } else { 1 };
        let word = |lane| self.mesh.own().word(self.layout.signal(writer, lane, signal));
        (0..lanes).map(|lane| word(lane).load(Acquire)).min().unwrap_or(0)
    }

    /// Puts bytes into the data of `to`, within bounds that the caller has checked.
    pub(super) fn put(
        &self,
        to: usize,
        peer: usize,
        offset: usize,
        bytes: Bytes<'_>,
        links: &mut Links,
    ) -> Result<()> {
        if let Some(target) = self.mesh.mapping(to) {
            let (source, len) = match bytes {
                Bytes::Borrowed(bytes) => (bytes.as_ptr(), bytes.len()),
                Bytes::Own(range) => (self.own(range.clone()).cast_const(), range.len()),
            };
            // SAFETY: both are in bounds, and may overlap. The caller holds the engine's lock,
            // outside which this process touches only ranges that no put names.
            unsafe { target.bytes(self.layout.data.start + offset, len).copy_from(source, len) };
            links.count_mapped(peer, len);
            return Ok(());
        }
        let (origin, range) = match bytes {
            Bytes::Borrowed(bytes) => (Origin::Copy(heap::copy_of(bytes)?.into()), 0..bytes.len()),
            Bytes::Own(Range { start, end }) => (
                Origin::Window(self.mesh.own().clone()),
                self.layout.data.start + start..self.layout.data.start + end,
            ),
        };
        let mut header = self.header;
        header.len = offset as u64;
        links.open(peer)?.puts().push(Put { header, origin, range });
        Ok(())
    }

    pub(super) fn signal(
        &self,
        context: &Context,
        to: usize,
        signal: usize,
        value: u64,
        links: &mut Links,
    ) -> Result<()> {
        if let Some(target) = self.mesh.mapping(to) {
            target.word(self.layout.signal(context.rank, 0, signal)).store(value, Release);
            self.mesh.rouse(to..to + 1, &context.members, links);
            return Ok(());
        }
        let mut header = self.header.as_kind(Kind::Signal);
        (header.len, header.stamp.call.count) = (signal as u64, value);
        header.stamp.call.root = context.rank as u32;
        links.open(context.members[to])?.puts().push(Put::bare(header));
        Ok(())
    }

    /// Where the payload of a peer's put goes.
    pub(crate) fn landing(&self, header: &Header) -> Result<(Mapping, usize)> {
        if header.len.saturating_add(header.payload.into()) > self.layout.data.len() as u64 {
            return Err(violation("a put that ends outside its window"));
        }
        Ok((self.mesh.own().clone(), self.layout.data.start + header.len as usize))
    }

    /// Applies a signal from `peer`.
    pub(crate) fn signalled(&self, context: &Context, peer: usize, header: &Header) -> Result<()> {
        let (writer, value) = (header.stamp.call.root as usize, header.stamp.call.count);
        if context.members.get(writer) != Some(&peer) || header.len >= self.layout.signals as u64 {
            return Err(violation("a signal that is not its own"));
        }
        self.mesh
            .own()
            .word(self.layout.signal(writer, 0, header.len as usize))
            .fetch_max(value, Release);
        Ok(())
    }
}
