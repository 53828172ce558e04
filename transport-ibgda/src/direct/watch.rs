//! The host's look at a completion ring, which takes nothing from it.
//!
//! Kernels poll only to flush or to make room. One that waits for an answer to a write that has
//! failed would wait until its deadline, and nobody would learn the cause.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use tenon_transport_core::Memory;

use super::{Format, Place, Queue};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Absent,
    Fine,
    /// With the card's own status.
    Failure(u32),
}

/// Whole pages of the host's, and an offset in them.
struct Words(Memory, usize);

impl Words {
    fn load(&self, offset: usize) -> u64 {
        let offset = self.1 + offset;
        assert!(offset + 8 <= self.0.len() && offset.is_multiple_of(8));
        // SAFETY: the word is aligned and in the pages, which only a card or a GPU stores to.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().add(offset).cast()) }.load(Acquire)
    }
}

pub(super) struct Watch {
    ring: Words,
    depth: u64,
    entry_bytes: usize,
    /// How many completions kernels have read.
    bookmark: Words,
    /// How many are known not to be failures.
    fine: AtomicU64,
}

impl Watch {
    pub(super) fn new(queue: &Queue, bookmarks: &Memory, offset: usize) -> Option<Self> {
        let Place::Host(pages, start) = &queue.completions else { return None };
        Some(Self {
            ring: Words(pages.clone(), *start),
            depth: queue.completion_depth.into(),
            entry_bytes: queue.completion_bytes as usize,
            bookmark: Words(bookmarks.clone(), offset),
            fine: AtomicU64::new(0),
        })
    }

    /// The status of the first failure that no kernel has read. If the card laps this thread, it
    /// sees an absent entry or a later one, and nothing overwrites a failure.
    pub(super) fn look(&self, format: &Format) -> Option<u32> {
        let first = self.fine.load(Relaxed).max(self.bookmark.load(0));
        for number in first..first.saturating_add(self.depth) {
            let end = (number % self.depth + 1) as usize * self.entry_bytes;
            // The last word says whether the rest is there.
            let last = self.ring.load(end - 8);
            let bytes = bytemuck::cast([self.ring.load(end - 16), last]);
            match (format.read)(bytes, number & self.depth != 0) {
                Entry::Absent => break,
                Entry::Fine => _ = self.fine.fetch_max(number + 1, Relaxed),
                Entry::Failure(status) => return Some(status),
            }
        }
        None
    }
}
