//! Copies for data that is in cache, and for data that should stay out of it.
//!
//! From a few KiB up, `memcpy` uses `rep movsb`. On AMD's CPUs that runs several times slower at
//! some distances between source and destination, and with shared memory the caller controls
//! neither.

/// Copies as much of `from` as fits to the start of `into`.
///
/// ```
/// let mut copy = [0; 3];
/// tenon_cpu_kernels::copy(&mut copy, &[1, 2, 3]);
/// assert_eq!(copy, [1, 2, 3]);
/// ```
#[inline]
pub fn copy(into: &mut [u8], from: &[u8]) {
    let len = into.len().min(from.len());
    let (into, from) = (&mut into[..len], &from[..len]);
    // Beyond the caches, `memcpy` has the better way of storing.
    #[cfg(target_arch = "x86_64")]
    if (2 << 10..=1 << 20).contains(&len) && is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has AVX.
        return unsafe { by_vectors(into, from) };
    }
    into.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn by_vectors(into: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::__m256i;

    let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m256i>(into);
    let (from_head, from) = from.split_at(head.len());
    let (from_body, from_tail) = from.split_at(size_of_val(body));
    head.copy_from_slice(from_head);
    for (vector, bytes) in body.iter_mut().zip(from_body.chunks_exact(size_of::<__m256i>())) {
        // SAFETY: it is a reference. Being volatile keeps the loop from becoming a `memcpy` again.
        unsafe { std::ptr::write_volatile(vector, bytemuck::pod_read_unaligned(bytes)) };
    }
    tail.copy_from_slice(from_tail);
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
        return unsafe { by_streaming(into, from) };
    }
    into.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn by_streaming(into: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    /// A cache line. Streaming to a part of one is slow.
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(64))]
    struct Line([__m256i; 2]);

    let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, Line>(into);
    let (from_head, from) = from.split_at(head.len());
    let (from_body, from_tail) = from.split_at(size_of_val(body));
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    for (line, bytes) in body.iter_mut().zip(from_body.chunks_exact(size_of::<Line>())) {
        let Line(halves) = bytemuck::pod_read_unaligned(bytes);
        for (into, half) in line.0.iter_mut().zip(halves) {
            // SAFETY: it is a reference, and nothing touches it again before the fence.
            unsafe { _mm256_stream_si256(into, half) };
        }
    }
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_alignment_is_copied_exactly() {
        let from: Vec<u8> = (0..6000).map(|index| (index % 251) as u8 + 1).collect();
        for (offset, len) in (0..64).flat_map(|offset| [(offset, 100), (offset, 5000 + offset)]) {
            for copy in [super::copy, super::copy_past_cache] {
                let mut into = vec![0; 6000];
                copy(&mut into[offset..], &from[3..][..len]);
                assert_eq!(into[offset..][..len], from[3..][..len]);
                assert_eq!(into.iter().filter(|&&byte| byte != 0).count(), len);
            }
        }
    }
}
