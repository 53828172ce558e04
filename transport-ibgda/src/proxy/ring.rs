//! The ring in which any number of feeders describe their writes to one proxy.
//!
//! A feeder draws a ticket, which names a slot. It fills the slot, and stores the head last, with a
//! stamp that counts the laps. The proxy takes slots in the order of their tickets, and publishes
//! how many writes have *ended*. That one count serves both to free slots and to flush.
//!
//! | Word of a slot | Holds |
//! |---|---|
//! | 0, the head | The peer in bits 0 to 23, the lane in 24 to 30, [`WORD`], and the stamp from 32 |
//! | 1 | The offset in the peer's block |
//! | 2 | The offset in this block, or the value of a word |
//! | 3 | The number of bytes |
//!
//! To sleep, the proxy raises a flag and then looks at the next slot, while a thread that feeds it
//! fills a slot and then looks at the flag. With a fence on each side, one of them sees the other.
//!
//! `kernels/proxy.cuh` is the feeder for kernels. `tests/models.rs` compiles this file with loom's
//! atomics, and checks both protocols.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::atomic::{AtomicU64, fence};

/// The first word is the count, and has a cache line to itself. The slots start at this one.
pub(crate) const FIRST_SLOT: usize = 16;
/// Set in the count while a write has failed.
const FAILED: u64 = 1 << 63;
/// Set in the head of a write that carries its value.
const WORD: u64 = 1 << 31;
const LAST_PEER: usize = (1 << 24) - 1;
const LAST_LANE: usize = (1 << 7) - 1;

/// The length of a ring of `slots`.
pub(crate) const fn words(slots: usize) -> usize {
    FIRST_SLOT + 4 * slots
}

/// What a slot says. Nothing about it has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Write {
    pub(crate) peer: usize,
    pub(crate) lane: usize,
    pub(crate) offset: u64,
    pub(crate) source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Block { start: u64, len: u64 },
    Word(u64),
}

/// A head has a stamp that no feeder would give it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Scribbled;

#[repr(align(128))]
#[derive(Default)]
struct Line(AtomicU64);

pub(crate) struct Ring<Words, const SLOTS: usize> {
    words: Words,
    /// Those that threads have drawn. Kernels have a counter of their own.
    tickets: Line,
    dozing: Line,
}

impl<Words: Deref<Target = [AtomicU64]>, const SLOTS: usize> Ring<Words, SLOTS> {
    /// Takes as many zeros as [`words`] says.
    pub(crate) fn new(words: Words) -> Self {
        Self { words, tickets: Line::default(), dozing: Line::default() }
    }

    /// The slot of a ticket, and the stamp that makes it valid.
    #[inline]
    fn slot(&self, ticket: u64) -> (&[AtomicU64], u32) {
        let (lap, index) = (ticket / SLOTS as u64, ticket % SLOTS as u64);
        (&self.words[words(index as usize)..][..4], (lap + 1) as u32)
    }

    /// Adds a write unless the ring is full or has failed, and calls `wake` if the proxy dozes.
    #[inline]
    pub(crate) fn try_push(&self, write: Write, wake: impl FnOnce()) -> bool {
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
        // A number that is too large must not turn into a valid one.
        let to = write.lane.min(LAST_LANE) << 24 | write.peer.min(LAST_PEER);
        slot[0].store(u64::from(stamp) << 32 | kind | to as u64, Release);
        fence(SeqCst);
        if self.dozing.0.load(Relaxed) != 0 {
            wake();
        }
        true
    }

    /// Whether all that threads have pushed has ended.
    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        let tickets = self.tickets.0.load(Relaxed);
        self.words[0].load(Acquire) & !FAILED >= tickets
    }

    /// The write of `ticket`, once it is whole. The proxy must have taken all those before it.
    #[inline]
    pub(crate) fn take(&self, ticket: u64) -> Result<Option<Write>, Scribbled> {
        let (slot, stamp) = self.slot(ticket);
        let head = slot[0].load(Acquire);
        match stamp.wrapping_sub((head >> 32) as u32) {
            0 => {}
            1 => return Ok(None),
            _ => return Err(Scribbled),
        }
        let [offset, start, len] = [1, 2, 3].map(|word| slot[word].load(Relaxed));
        let source =
            if head & WORD == 0 { Source::Block { start, len } } else { Source::Word(start) };
        let (peer, lane) = (head as usize & LAST_PEER, (head >> 24) as usize & LAST_LANE);
        Ok(Some(Write { peer, lane, offset, source }))
    }

    /// Tells feeders that the writes of all tickets below `ended` have ended.
    #[inline]
    pub(crate) fn publish(&self, ended: u64, failed: bool) {
        self.words[0].store(if failed { ended | FAILED } else { ended }, Release);
    }

    /// Calls `sleep` unless the slot of `ticket` is ready. A thread that fills it will wake it.
    pub(crate) fn doze(&self, ticket: u64, sleep: impl FnOnce()) {
        self.dozing.0.store(1, Relaxed);
        fence(SeqCst);
        if self.take(ticket) == Ok(None) {
            sleep();
        }
        self.dozing.0.store(0, Relaxed);
    }

    /// Whether a write has failed.
    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.words[0].load(Acquire) & FAILED != 0
    }
}
