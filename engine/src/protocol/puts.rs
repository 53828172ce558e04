//! The puts and signals of windows on their way to a peer that shares no memory with this rank.
//!
//! They leave strictly in order, so a signal that has arrived shows that the puts before it have.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::memory::Mapping;
use crate::wire::{HEADER, Header};

/// The most memory that queued operations may hold before their sender has to wait.
const BACKLOG: usize = 4 << 20;

/// Where the bytes of a put lie. It keeps them alive, since a put may outlive its window.
#[derive(Clone)]
pub(crate) enum PutSource {
    Nothing,
    Copy(Arc<Vec<u8>>),
    Window(Mapping),
}

/// An operation, or the piece of one that makes a frame.
#[derive(Clone)]
pub(crate) struct Put {
    /// Its `len` is the offset in the peer's window.
    pub(crate) header: Header,
    pub(crate) source: PutSource,
    pub(crate) range: std::ops::Range<usize>,
}

impl Put {
    /// An operation with no payload.
    pub(crate) fn bare(header: Header) -> Self {
        Self { header, source: PutSource::Nothing, range: 0..0 }
    }

    /// Whether its bytes are a GPU's, which the CPU cannot read.
    pub(super) fn is_on_device(&self) -> bool {
        matches!(&self.source, PutSource::Window(mapping) if !mapping.memory().is_host())
    }

    /// Where its bytes are.
    pub(super) fn address(&self) -> *const [u8] {
        match &self.source {
            PutSource::Nothing => &[],
            PutSource::Copy(bytes) => &bytes[self.range.clone()],
            PutSource::Window(mapping) => mapping.slice(self.range.clone()),
        }
    }

    /// Its bytes, which must be the host's.
    pub(super) fn bytes(&self) -> &[u8] {
        assert!(!self.is_on_device());
        // SAFETY: `source` keeps the bytes alive, and the slice lives for one write, under the
        // engine's lock. Outside it, this process writes only ranges of a window that no put names.
        unsafe { &*self.address() }
    }

    /// The memory that it counts against [`BACKLOG`].
    fn held(&self) -> usize {
        HEADER + if let PutSource::Copy(bytes) = &self.source { bytes.len() } else { 0 }
    }
}

/// The queue of operations for one peer.
#[derive(Default)]
pub(crate) struct Puts {
    waiting: VecDeque<Put>,
    held: usize,
    /// How many operations have been queued, and how many of them wholly written.
    pub(crate) queued: u64,
    pub(crate) written: u64,
}

impl Puts {
    /// Whether a sender may queue more without waiting.
    pub(crate) fn has_room(&self) -> bool {
        self.held < BACKLOG
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(crate) fn push(&mut self, put: Put) {
        self.held += put.held();
        self.queued += 1;
        self.waiting.push_back(put);
    }

    /// Cuts off the next frame, and says whether that ends its operation.
    pub(super) fn next(&mut self, frame_size: usize) -> Option<(Put, bool)> {
        let put = self.waiting.front_mut()?;
        if put.range.len() <= frame_size {
            self.held -= put.held();
            return self.waiting.pop_front().map(|put| (put, true));
        }
        let piece = Put { range: put.range.start..put.range.start + frame_size, ..put.clone() };
        put.range.start += frame_size;
        put.header.len += frame_size as u64;
        Some((piece, false))
    }
}
