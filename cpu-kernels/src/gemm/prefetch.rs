//! Fetches the weights that come next from memory, while the present ones are multiplied.
//!
//! The rows of a panel are read side by side, in more streams than a processor's own prefetcher
//! follows. So the inner loops *tick* a cursor, which walks through the next weights in the order
//! in which they lie. Its pace is set so that it reaches their end as the present work ends.

use std::ops::Range;

pub(super) const STREAMS: usize = 4;

/// A cursor over some runs of memory at equal distances. It may stray anywhere, since a prefetch
/// never faults.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    at: usize,
    /// One stream does not keep memory busy, so the cursor has four, this far apart.
    quarter: usize,
    /// Where the two streams whose turn it is lie from `at`: at zero, or two quarters on.
    turn: usize,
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
        Self { quarter, ..Self::runs(bytes.as_ptr(), 1, quarter, 0) }
    }

    /// `count` runs of `length` bytes, which start `stride` apart.
    pub(super) fn runs(start: *const u8, count: usize, length: usize, stride: usize) -> Self {
        let at = start.addr();
        Self {
            at,
            quarter: count / STREAMS * stride,
            turn: 0,
            end: at + length,
            length,
            stride,
            pace: 0,
        }
    }

    #[inline(always)]
    pub(super) fn tick(&mut self) {
        let first = self.at.wrapping_add(self.turn);
        line(first);
        line(first.wrapping_add(self.quarter));
        self.turn ^= 2 * self.quarter;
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
    (addresses.start / 64..addresses.end.div_ceil(64)).for_each(|index| line(64 * index));
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn line(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 has the instruction, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}
