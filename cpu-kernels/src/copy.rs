//! Copies for data that is in cache, and for data that should stay out of it.
//!
//! From a few KiB up, `memcpy` uses `rep movsb`. On AMD's CPUs that runs several times slower at
//! some distances between source and destination, and with shared memory the caller controls
//! neither.

/// Copies as much of `from` as fits to the start of `into`.
#[inline]
pub fn copy(into: &mut [u8], from: &[u8]) {
    let len = into.len().min(from.len());
    let (into, from) = (&mut into[..len], &from[..len]);
    // For copies larger than the caches, `memcpy` is faster.
    #[cfg(target_arch = "x86_64")]
    if (2 << 10..=1 << 20).contains(&len) && is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has AVX.
        return unsafe { avx::copy(into, from) };
    }
    into.copy_from_slice(from);
}

/// Copies as much of `from` as fits to the start of `into`, with stores that bypass the caches.
///
/// That saves reading `into` first, and pays if it is part of an output far larger than they are.
/// Where the processor has no such stores, this is a plain copy.
pub fn copy_past_cache(into: &mut [u8], from: &[u8]) {
    let len = into.len().min(from.len());
    let (into, from) = (&mut into[..len], &from[..len]);
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has AVX.
        return unsafe { avx::stream(into, from) };
    }
    into.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};
    use std::iter::zip;

    /// A long copy advances in this many places at once. The processor prefetches each on its own,
    /// and so keeps reading while one of them waits at the edge of a page.
    const RUNS: usize = 4;
    /// The shortest run, in cache lines. A shorter one ends before the prefetcher has detected it.
    const SHORTEST_RUN: usize = 64;

    /// A cache line. Streaming to a part of one is slow.
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(64))]
    struct Line([__m256i; 2]);

    /// Copies what lies outside the whole lines of `into`, and returns those and their sources.
    #[inline]
    fn copy_edges<'a>(into: &'a mut [u8], from: &'a [u8]) -> (&'a mut [Line], &'a [[u8; 64]]) {
        let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, Line>(into);
        let (from_head, from) = from.split_at(head.len());
        let (from_body, from_tail) = from.split_at(size_of_val(body));
        head.copy_from_slice(from_head);
        tail.copy_from_slice(from_tail);
        (body, from_body.as_chunks().0)
    }

    #[target_feature(enable = "avx")]
    pub(super) fn copy(into: &mut [u8], from: &[u8]) {
        let copy = |into: &mut Line, from: &[u8; 64]| {
            for (into, half) in zip(&mut into.0, bytemuck::cast::<_, Line>(*from).0) {
                // SAFETY: `into` is a valid reference.
                // Being volatile keeps the loop from becoming `memcpy`.
                unsafe { std::ptr::write_volatile(into, half) };
            }
        };
        let (into, from) = copy_edges(into, from);
        let run = Some(into.len() / RUNS).filter(|&run| run >= SHORTEST_RUN).unwrap_or(0);
        for line in 0..run {
            for index in (0..RUNS).map(|nth| nth * run + line) {
                copy(&mut into[index], &from[index]);
            }
        }
        zip(into, from).skip(RUNS * run).for_each(|(into, from)| copy(into, from));
    }

    /// Copies with non-temporal stores, in one run, since the processor has few write-combining
    /// buffers.
    #[target_feature(enable = "avx")]
    pub(super) fn stream(into: &mut [u8], from: &[u8]) {
        let (into, from) = copy_edges(into, from);
        for (into, from) in zip(into, from) {
            for (into, half) in zip(&mut into.0, bytemuck::cast::<_, Line>(*from).0) {
                // SAFETY: `into` is a valid reference, and nothing touches it again before the
                // fence.
                unsafe { _mm256_stream_si256(into, half) };
            }
        }
        #[allow(unused_unsafe, reason = "Rust 1.89 needs it")]
        // SAFETY: every x86-64 processor has the instruction.
        unsafe {
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_alignment_is_copied_exactly() {
        let from: Vec<u8> = (0..21_000).map(|index| (index % 251) as u8 + 1).collect();
        let lens = |offset| [100, 5000 + offset, 20_000 + 5 * offset].map(|len| (offset, len));
        for (offset, len) in (0..64).flat_map(lens) {
            for copy in [super::copy, super::copy_past_cache] {
                let mut into = vec![0; 21_000];
                copy(&mut into[offset..], &from[3..][..len]);
                assert_eq!(into[offset..][..len], from[3..][..len]);
                assert_eq!(into.iter().filter(|&&byte| byte != 0).count(), len);
            }
        }
    }

    #[test]
    fn a_short_copy_is_exact() {
        let mut copy = [0; 3];
        super::copy(&mut copy, &[1, 2, 3]);
        assert_eq!(copy, [1, 2, 3]);
    }
}
