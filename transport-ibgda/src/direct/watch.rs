//! Lets the host find an error in a completion ring, without consuming any entry.
//!
//! Kernels poll for completions only when they have to wait for their own writes. A kernel that
//! waits for the peer's answer to a failed write would wait until its deadline, and nobody would
//! learn the cause.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use tenon_transport_core::Memory;

use super::{Format, Location, VendorQueue};

/// What an entry of a completion ring holds.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Absent,
    Success,
    /// An error completion, with the card's own status.
    Failure(u32),
}

/// Host memory that a card or a GPU writes, from an offset on.
struct Words(Memory, usize);

impl Words {
    fn load(&self, offset: usize) -> u64 {
        let offset = self.1 + offset;
        assert!(offset + 8 <= self.0.len() && offset.is_multiple_of(8));
        // SAFETY: the word is aligned and in the pages, which only a card or a GPU stores to.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().add(offset).cast()) }.load(Acquire)
    }
}

pub(super) struct ErrorWatch {
    ring: Words,
    depth: u64,
    entry_bytes: usize,
    /// How many completions kernels have read.
    read_count: Words,
    /// How many completions the host has already seen to be successes.
    successes: AtomicU64,
}

impl ErrorWatch {
    pub(super) fn new(queue: &VendorQueue, read_counts: &Memory, offset: usize) -> Option<Self> {
        let Location::Host(pages, start) = &queue.completions else { return None };
        Some(Self {
            ring: Words(pages.clone(), *start),
            depth: queue.completion_depth.into(),
            entry_bytes: queue.completion_bytes as usize,
            read_count: Words(read_counts.clone(), offset),
            successes: AtomicU64::new(0),
        })
    }

    /// The status of the first failure that no kernel has read. The card may lap this thread, which
    /// then sees an absent or a later entry. That loses nothing, since a failure is never
    /// overwritten.
    pub(super) fn first_failure(&self, format: &Format) -> Option<u32> {
        let first = self.successes.load(Relaxed).max(self.read_count.load(0));
        for number in first..first.saturating_add(self.depth) {
            let end = (number % self.depth + 1) as usize * self.entry_bytes;
            // Load the last word first: its phase bit says whether the rest has been written.
            let last = self.ring.load(end - 8);
            let bytes = bytemuck::cast([self.ring.load(end - 16), last]);
            match (format.read)(bytes, number & self.depth != 0) {
                Entry::Absent => break,
                Entry::Success => _ = self.successes.fetch_max(number + 1, Relaxed),
                Entry::Failure(status) => return Some(status),
            }
        }
        None
    }
}
