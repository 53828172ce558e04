//! The engine's transfers of one task: notes between the two ends of a message, and its chunks.

use std::ptr::slice_from_raw_parts;

use bytemuck::{Pod, Zeroable};
use slab::Slab;
use tenon_engine::Io;
use tenon_transport_core::Result;

use super::HANDLE;
use crate::executor::Span;

/// What one end of a message tells the other. Each kind of note uses some of the fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Note {
    pub(super) len: u64,
    pub(super) serial: u32,
    pub(super) code: u32,
    pub(super) handle: [u8; HANDLE],
}

impl Note {
    pub(super) fn of(code: usize) -> Self {
        Self { code: code as u32, ..Self::zeroed() }
    }
}

pub(super) enum Body {
    Note(Box<Note>),
    Pinned(Span),
    /// Registered memory of the accelerator.
    Placed(Span),
}

impl Body {
    pub(super) fn blank() -> Self {
        Self::Note(Box::new(Note::zeroed()))
    }

    fn len(&self) -> usize {
        match self {
            Self::Note(_) => size_of::<Note>(),
            Self::Pinned(span) | Self::Placed(span) => span.len(),
        }
    }
}

/// Names a transfer until [`Transfers::collect`] has given its end.
#[derive(Clone, Copy)]
pub(super) struct Ticket(usize);

struct Entry {
    body: Body,
    /// Whether anyone holds its ticket.
    awaited: bool,
    /// The world's rank at the other end, once it is complete.
    delivered: Option<usize>,
}

#[derive(Default)]
pub(super) struct Transfers(Slab<Entry>);

impl Transfers {
    pub(super) fn send(
        &mut self,
        io: &mut Io<'_>,
        to: usize,
        tag: u64,
        body: Body,
    ) -> Result<Ticket> {
        let (transfer, len) = (self.0.vacant_key(), body.len());
        match body {
            Body::Placed(_) => io.put(transfer, to, tag, len)?,
            _ => io.send(transfer, to, tag, len)?,
        }
        Ok(self.file(body))
    }

    /// Sends a note whose end only the engine waits for.
    pub(super) fn tell(&mut self, io: &mut Io<'_>, to: usize, tag: u64, note: Note) -> Result<()> {
        let Ticket(transfer) = self.send(io, to, tag, Body::Note(Box::new(note)))?;
        self.0[transfer].awaited = false;
        Ok(())
    }

    pub(super) fn recv(
        &mut self,
        io: &mut Io<'_>,
        from: Option<usize>,
        tag: u64,
        body: Body,
    ) -> Result<Ticket> {
        io.recv(self.0.vacant_key(), from, tag, body.len())?;
        Ok(self.file(body))
    }

    fn file(&mut self, body: Body) -> Ticket {
        Ticket(self.0.insert(Entry { body, awaited: true, delivered: None }))
    }

    /// If the transfer is complete, the world's rank at its other end and its note, if it has one.
    pub(super) fn collect(&mut self, Ticket(transfer): Ticket) -> Option<(usize, Note)> {
        let peer = self.0[transfer].delivered?;
        match self.0.remove(transfer).body {
            Body::Note(note) => Some((peer, *note)),
            _ => Some((peer, Note::zeroed())),
        }
    }

    pub(super) fn source(&self, transfer: usize) -> &[u8] {
        match &self.0[transfer].body {
            Body::Note(note) => bytemuck::bytes_of(&**note),
            // SAFETY: a flow holds the slot, with its queue idle, until the transfer is complete.
            Body::Pinned(span) => unsafe { span.read() },
            Body::Placed(_) => &[],
        }
    }

    pub(super) fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        match &mut self.0[transfer].body {
            Body::Note(note) => Some(bytemuck::bytes_of_mut(&mut **note)),
            // SAFETY: as for `source`.
            Body::Pinned(span) => Some(unsafe { span.write() }),
            Body::Placed(_) => None,
        }
    }

    pub(super) fn device_bytes(&self, transfer: usize) -> Option<*const [u8]> {
        let Body::Placed(span) = self.0[transfer].body else { return None };
        Some(slice_from_raw_parts(
            std::ptr::without_provenance(span.address() as usize),
            span.len(),
        ))
    }

    /// Returns whether `len` is all the bytes of the transfer.
    pub(super) fn completed(&mut self, transfer: usize, peer: usize, len: usize) -> bool {
        let is_whole = len == self.0[transfer].body.len();
        self.0[transfer].delivered = Some(peer);
        if !self.0[transfer].awaited {
            self.0.remove(transfer);
        }
        is_whole
    }
}
