//! The protocol of the proxy FIFO: a ring of slots in which any number of producers describe their writes to one
//! proxy thread.
//!
//! A producer takes a ticket from a counter, and the ticket names a slot. It fills the slot, and
//! stores the head last, with a stamp that counts the laps of the ring. The proxy takes slots in
//! the order of their tickets, and publishes how many writes have *completed*. Producers use that
//! one count both to find free slots and to flush.
//!
//! | Word of a slot | Holds |
//! |---|---|
//! | 0, the head | Peer in bits 0 to 23, queue in 24 to 30, [`WORD`], and stamp from 32 |
//! | 1 | The offset in the peer's block |
//! | 2 | The offset in this block, or the value of a word |
//! | 3 | The number of bytes |
//!
//! To sleep, the proxy sets a flag and then reads the next slot. A producer thread fills a slot and
//! then reads the flag. Both have a full fence in between, so at least one sees the other's store.
//!
//! `gpu-kernels/kernels/fifo.cuh` is the producer for kernels. `tests/models.rs` compiles this file with
//! loom's atomics, and checks both protocols.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::atomic::{AtomicU64, fence};

/// The index of the first slot's first word. Word 0 is the count of completed writes, and has a
/// cache line to itself.
pub(crate) const FIRST_SLOT: usize = 16;
/// Set in the count while a write has failed.
const FAILED: u64 = 1 << 63;
/// Set in the head of a write that carries its value.
const WORD: u64 = 1 << 31;
const LAST_PEER: usize = (1 << 24) - 1;
const LAST_QUEUE: usize = (1 << 7) - 1;

/// The number of 64-bit words in a FIFO of `slots`.
pub(crate) const fn words(slots: usize) -> usize {
    FIRST_SLOT + 4 * slots
}

/// The write that a slot describes. None of its fields has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    /// The group rank that it is for.
    pub peer: usize,
    /// The queue to that peer.
    pub queue: usize,
    /// Where it goes in the peer's block.
    pub offset: u64,
    /// What it writes.
    pub source: Source,
}

/// The bytes of a [`Write`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Bytes of this rank's block.
    Block {
        /// The offset of the first.
        start: u64,
        /// Their number.
        len: u64,
    },
    /// One word, which lands after the queue's earlier writes.
    Word(u64),
}

/// The error for a slot whose stamp is neither this lap's nor the last one's, as after a stray
/// store.
#[derive(Debug, PartialEq, Eq)]
pub struct BadStamp;

/// An atomic with a cache line to itself.
#[repr(align(128))]
#[derive(Debug, Default)]
struct CacheLine(AtomicU64);

/// A FIFO of `SLOTS` slots in `Words`.
#[derive(Debug)]
pub struct Ring<Words, const SLOTS: usize> {
    words: Words,
    /// The number of tickets that threads have taken. Kernels have a counter of their own.
    tickets: CacheLine,
    /// Nonzero while the proxy is asleep, or about to be.
    sleeping: CacheLine,
}

impl<Words: Deref<Target = [AtomicU64]>, const SLOTS: usize> Ring<Words, SLOTS> {
    /// Makes an empty FIFO in `words`, which must be zeroed and hold all the slots.
    pub fn new(words: Words) -> Self {
        Self { words, tickets: CacheLine::default(), sleeping: CacheLine::default() }
    }

    /// The slot of a ticket, and the stamp that makes it valid.
    #[inline]
    fn slot(&self, ticket: u64) -> (&[AtomicU64], u32) {
        let (lap, index) = (ticket / SLOTS as u64, ticket % SLOTS as u64);
        (&self.words[words(index as usize)..][..4], (lap + 1) as u32)
    }

    /// Adds a write unless the FIFO is full or has failed, and calls `wake` if the proxy is asleep.
    #[inline]
    pub fn try_push(&self, write: Write, wake: impl FnOnce()) -> bool {
        let progress = self.words[0].load(Acquire);
        let next = |ticket| {
            (progress & FAILED == 0 && ticket < progress + SLOTS as u64).then_some(ticket + 1)
        };
        let Ok(ticket) = self.tickets.0.fetch_update(Relaxed, Relaxed, next) else { return false };
        let (kind, source, len) = match write.source {
            Source::Block { start, len } => (0, start, len),
            Source::Word(value) => (WORD, value, 8),
        };
        let (slot, stamp) = self.slot(ticket);
        slot[1].store(write.offset, Relaxed);
        slot[2].store(source, Relaxed);
        slot[3].store(len, Relaxed);
        // Saturate, so that a peer or queue that is too large cannot wrap round to a valid one.
        let to = write.queue.min(LAST_QUEUE) << 24 | write.peer.min(LAST_PEER);
        slot[0].store(u64::from(stamp) << 32 | kind | to as u64, Release);
        fence(SeqCst);
        if self.sleeping.0.load(Relaxed) != 0 {
            wake();
        }
        true
    }

    /// Whether every write that threads have pushed has completed.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        let tickets = self.tickets.0.load(Relaxed);
        self.words[0].load(Acquire) & !FAILED >= tickets
    }

    /// The write of `ticket`, once its producer has filled the slot. The proxy must have taken all
    /// earlier tickets.
    ///
    /// # Errors
    /// If something other than a producer has written to the slot.
    #[inline]
    pub fn take(&self, ticket: u64) -> Result<Option<Write>, BadStamp> {
        let (slot, stamp) = self.slot(ticket);
        let head = slot[0].load(Acquire);
        match stamp.wrapping_sub((head >> 32) as u32) {
            0 => {}
            1 => return Ok(None),
            _ => return Err(BadStamp),
        }
        let [offset, start, len] = [1, 2, 3].map(|word| slot[word].load(Relaxed));
        let source =
            if head & WORD == 0 { Source::Block { start, len } } else { Source::Word(start) };
        let (peer, queue) = (head as usize & LAST_PEER, (head >> 24) as usize & LAST_QUEUE);
        Ok(Some(Write { peer, queue, offset, source }))
    }

    /// Tells producers that the writes of all tickets below `completed` have completed.
    #[inline]
    pub fn publish(&self, completed: u64, failed: bool) {
        self.words[0].store(if failed { completed | FAILED } else { completed }, Release);
    }

    /// Calls `sleep` unless the slot of `ticket` is filled. A thread that fills it later is told to
    /// wake the proxy.
    pub fn sleep_if_empty(&self, ticket: u64, sleep: impl FnOnce()) {
        self.sleeping.0.store(1, Relaxed);
        fence(SeqCst);
        if self.take(ticket) == Ok(None) {
            sleep();
        }
        self.sleeping.0.store(0, Relaxed);
    }

    /// Whether a write has failed.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.words[0].load(Acquire) & FAILED != 0
    }
}
