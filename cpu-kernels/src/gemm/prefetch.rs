//! Fetches the weights that come next from memory, while the present ones are multiplied.
//!
//! The rows of a panel are read side by side, in more streams than a processor's own prefetcher
//! follows. So the inner loops *tick* a cursor, which walks through the next weights in the order
//! in which they lie. Its pace is set so that it reaches their end as the present work ends.

use std::ops::Range;

/// The streams of a cursor, unless the weights are packed. One does not keep memory busy.
pub(super) const STREAMS: usize = 4;

/// How far ahead packed weights are fetched. So much fits in the first-level cache beside the
/// present stretch, and is near enough that the processor's own prefetcher follows the same stream.
const LEAD: usize = 16 << 10;

const LINE: usize = 64;

/// A cursor over some runs of memory at equal distances. It may stray anywhere, since a prefetch
/// never faults.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    at: usize,
    /// The distance between the two lines that a tick asks for.
    apart: usize,
    /// Where the first of them lies from `at`. It alternates between zero and `other_turn`.
    turn: usize,
    other_turn: usize,
    /// The end of the present run.
    end: usize,
    length: usize,
    stride: usize,
    /// The bytes that a tick advances each stream by.
    pub(super) pace: usize,
}

impl Prefetch {
    /// A cursor for work that nothing follows. It stays in one place.
    pub(super) fn idle() -> Self {
        static PLACE: u8 = 0;
        Self::runs(&raw const PLACE, 0, 0, 0)
    }

    pub(super) fn contiguous(bytes: &[u8]) -> Self {
        let quarter = bytes.len() / STREAMS;
        // With no stride, a cursor that arrives early starts again and fetches nothing else.
        Self::streams(bytes.as_ptr(), quarter, quarter, 0)
    }

    /// `count` runs of `length` bytes, which start `stride` apart.
    pub(super) fn runs(start: *const u8, count: usize, length: usize, stride: usize) -> Self {
        Self::streams(start, count / STREAMS * stride, length, stride)
    }

    fn streams(start: *const u8, apart: usize, length: usize, stride: usize) -> Self {
        let (at, other_turn) = (start.addr(), 2 * apart);
        Self { at, apart, turn: 0, other_turn, end: at + length, length, stride, pace: 0 }
    }

    /// One stream, which keeps [`LEAD`] ahead of a reader of `present` and then of `next`.
    pub(super) fn ahead(present: &[u8], next: &[u8]) -> Self {
        let [end, next_end] = [present, next].map(|bytes| bytes.as_ptr_range().end.addr());
        let (length, stride) = (next.len(), next_end.wrapping_sub(end));
        let at = present.as_ptr().addr() + LEAD.min(present.len());
        Self { at, apart: LINE, turn: 0, other_turn: 0, end, length, stride, pace: 0 }
    }

    #[inline(always)]
    pub(super) fn tick(&mut self) {
        let first = self.at.wrapping_add(self.turn);
        line(first);
        line(first.wrapping_add(self.apart));
        self.turn ^= self.other_turn;
        self.at = self.at.wrapping_add(self.pace);
        if self.at >= self.end {
            self.next_run();
        }
    }

    #[cold]
    #[inline(always)]
    fn next_run(&mut self) {
        self.end = self.end.wrapping_add(self.stride);
        self.at = self.end.wrapping_sub(self.length);
    }
}

/// Asks at once for all the cache lines of some `addresses`.
pub(super) fn lines(addresses: Range<usize>) {
    (addresses.start / LINE..addresses.end.div_ceil(LINE)).for_each(|index| line(LINE * index));
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn line(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 has the instruction, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}
