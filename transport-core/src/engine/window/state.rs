//! The engine's side of a window: its layout, and carrying out puts and signals.
//!
//! After the mesh's preamble come the signals, a few cache lines for each writer, and then the
//! data. A peer that shares memory is written to directly. Any other is sent frames, which its
//! engine applies, though where the transport can put, the data itself goes straight to its place.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::engine::context::Context;
use crate::engine::frame::{Header, Kind, violation};
use crate::engine::link::{Origin, Put, Recall};
use crate::engine::links::Links;
use crate::engine::mesh::{LINE, Mapping, Mesh, PREAMBLE};
use crate::engine::regions::Registration;
use crate::engine::task::Activity;
use crate::{Error, ErrorKind, Result};

/// The data starts on a page, which suits any element type and any device.
const PAGE: usize = 4096;

/// What to put.
pub(super) enum Bytes<'a> {
    Borrowed(&'a [u8]),
    /// A part of this rank's own data.
    Own(Range<usize>),
}

pub(in crate::engine) struct WindowState {
    pub(in crate::engine) mesh: Mesh,
    /// The header of this window's frames.
    header: Header,
    signals: usize,
    /// The bytes of signals that each writer has.
    stride: usize,
    data: Range<usize>,
    registrations: Arc<[Registration]>,
    /// The world's ranks that have leave to put into the data, and give the same in return.
    putters: Vec<usize>,
}

impl WindowState {
    pub(super) fn new(
        context: &Context,
        links: &mut Links,
        number: u64,
        len: usize,
        signals: usize,
    ) -> Result<Self> {
        let layout = || {
            let stride = signals.checked_mul(8)?.checked_next_multiple_of(LINE)?;
            let table = stride.checked_mul(context.members.len())?;
            let start = table.checked_add(PREAMBLE)?.checked_next_multiple_of(PAGE)?;
            Some((stride, start..start.checked_add(len)?))
        };
        let (stride, data) = layout().ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidArgument,
                "`len` and `signals` come to more than memory holds",
            )
        })?;
        let mut header = Header::new(Kind::Put);
        (header.group, header.tag) = (context.id, number);
        let mesh = Mesh::new(context, links, number, data.end)?;
        let mut putters = context.members.to_vec();
        putters.retain(|&peer| len > 0 && links.puts_to(peer) && !links.shares_memory(peer));
        let registrations = links.register(mesh.own().memory(), putters.iter().copied())?.into();
        for &peer in &putters {
            links.open(peer)?.expose(header, mesh.own().slice(data.clone()));
        }
        Ok(Self { mesh, header, signals, stride, data, registrations, putters })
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
        self.mesh.own().bytes(self.data.start + range.start, range.len())
    }

    pub(super) fn data_of(&self, rank: usize) -> Option<*mut u8> {
        Some(self.mesh.mapping(rank)?.bytes(self.data.start, self.data.len()))
    }

    pub(super) fn read_signal(&self, writer: usize, signal: usize) -> u64 {
        self.mesh.own().word(self.signal_at(writer, signal)).load(Acquire)
    }

    fn signal_at(&self, writer: usize, signal: usize) -> usize {
        PREAMBLE + writer * self.stride + signal * 8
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
            // SAFETY: both are in bounds, and may overlap. In this process a window is touched
            // only under the engine's lock, which the caller holds.
            unsafe { target.bytes(self.data.start + offset, len).copy_from(source, len) };
            links.count_mapped(peer, len);
            return Ok(());
        }
        let (origin, range) = match bytes {
            Bytes::Borrowed(bytes) => (Origin::Copy(bytes.into()), 0..bytes.len()),
            Bytes::Own(Range { start, end }) => (
                Origin::Window(self.mesh.own().clone()),
                self.data.start + start..self.data.start + end,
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
            target.word(self.signal_at(context.rank, signal)).store(value, Release);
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
    pub(in crate::engine) fn landing(&self, header: &Header) -> Result<(Mapping, usize)> {
        if header.len.saturating_add(header.payload.into()) > self.data.len() as u64 {
            return Err(violation("a put that ends outside its window"));
        }
        Ok((self.mesh.own().clone(), self.data.start + header.len as usize))
    }

    /// Applies a signal from `peer`.
    pub(in crate::engine) fn signalled(
        &self,
        context: &Context,
        peer: usize,
        header: &Header,
    ) -> Result<()> {
        let (writer, value) = (header.stamp.call.root as usize, header.stamp.call.count);
        if context.members.get(writer) != Some(&peer) || header.len >= self.signals as u64 {
            return Err(violation("a signal that is not its own"));
        }
        self.mesh.own().word(self.signal_at(writer, header.len as usize)).fetch_max(value, Release);
        Ok(())
    }
}
