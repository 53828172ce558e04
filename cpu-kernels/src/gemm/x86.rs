//! [`Simd`] for AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use bytemuck::cast;

use super::simd::{LINE, ODD, Simd};
use crate::{DType, Float, bf16};

/// Needs AVX2, FMA and F16C.
pub(super) struct Avx2<T>(PhantomData<T>);

impl<T: Float> Simd for Avx2<T> {
    type Element = T;
    type Vector = __m256;
    type Totals = [f32; 4];

    const PARTS: usize = LINE / size_of::<[T; 8]>();

    #[inline(always)]
    unsafe fn load(line: *const u8, part: usize) -> __m256 {
        // SAFETY: the caller vouches for the instructions and the line, and each part is within it.
        unsafe {
            match T::DTYPE {
                DType::Bf16 => {
                    let pairs = _mm256_loadu_si256(line.add(part / 2 * 32).cast());
                    _mm256_castsi256_ps(match part % 2 {
                        0 => _mm256_slli_epi32::<16>(pairs),
                        _ => _mm256_and_si256(pairs, _mm256_set1_epi32(ODD)),
                    })
                }
                DType::F16 => _mm256_cvtph_ps(_mm_loadu_si128(line.add(part * 16).cast())),
                _ => _mm256_loadu_ps(line.add(part * 32).cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(x: __m256, w: __m256, sums: __m256) -> __m256 {
        // SAFETY: the caller vouches for the instruction.
        unsafe { _mm256_fmadd_ps(x, w, sums) }
    }

    #[inline(always)]
    unsafe fn totals([a, b, c, d]: [__m256; 4]) -> [f32; 4] {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let (low, high) =
                (_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            let halves = _mm256_add_ps(low, high);
            cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }
}

/// Needs AVX-512F.
pub(super) struct Avx512<T>(PhantomData<T>);

impl<T: Float> Simd for Avx512<T> {
    type Element = T;
    type Vector = __m512;
    type Totals = [f32; 4];

    const PARTS: usize = LINE / size_of::<[T; 16]>();

    #[inline(always)]
    unsafe fn load(line: *const u8, part: usize) -> __m512 {
        // SAFETY: the caller vouches for the instructions and the line, and each part is within it.
        unsafe {
            match T::DTYPE {
                DType::Bf16 => {
                    let pairs = _mm512_loadu_si512(line.cast());
                    _mm512_castsi512_ps(match part {
                        0 => _mm512_slli_epi32::<16>(pairs),
                        _ => _mm512_and_si512(pairs, _mm512_set1_epi32(ODD)),
                    })
                }
                DType::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(line.add(part * 32).cast())),
                _ => _mm512_loadu_ps(line.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(x: __m512, w: __m512, sums: __m512) -> __m512 {
        // SAFETY: the caller vouches for the instruction.
        unsafe { _mm512_fmadd_ps(x, w, sums) }
    }

    #[inline(always)]
    unsafe fn totals(sums: [__m512; 4]) -> [f32; 4] {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            // Splitting a vector with `cast` would go through the stack.
            let all = quarter_totals(sums);
            let halves = _mm512_add_ps(all, _mm512_shuffle_f32x4::<0xee>(all, all));
            cast(_mm_add_ps(_mm512_castps512_ps128(halves), _mm512_extractf32x4_ps::<1>(halves)))
        }
    }
}

/// In each quarter, the totals of that quarter of the four vectors.
///
/// # Safety
///
/// The processor has AVX-512F.
#[inline(always)]
unsafe fn quarter_totals([a, b, c, d]: [__m512; 4]) -> __m512 {
    // SAFETY: the caller's promise.
    unsafe {
        let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
        let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
        _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd))
    }
}

/// Needs AVX-512F and AVX-512 BF16, whose `vdpbf16ps` multiplies pairs without widening them. It
/// takes subnormal operands and sums for zero.
///
/// Four rows share a vector, and `W` is loaded 16 bytes at a time. If `k` is a multiple of 8, no
/// such load from `malloc`'s memory crosses a cache line. There are also fewer lanes to add up.
pub(super) struct Avx512Bf16;

impl Simd for Avx512Bf16 {
    type Element = bf16;
    type Vector = __m512;
    type Totals = __m512;

    const PARTS: usize = 4;

    #[inline(always)]
    unsafe fn load(line: *const u8, part: usize) -> __m512 {
        // SAFETY: the caller vouches for the instruction and the line, and each part is within it.
        unsafe { _mm512_broadcast_f32x4(_mm_loadu_ps(line.add(part * 16).cast())) }
    }

    #[inline(always)]
    unsafe fn multiply_add(x: __m512, w: __m512, sums: __m512) -> __m512 {
        use std::mem::transmute;
        // SAFETY: the caller vouches for the instruction, and any bits are valid in either type.
        unsafe {
            _mm512_dpbf16_ps(
                sums,
                transmute::<__m512, __m512bh>(x),
                transmute::<__m512, __m512bh>(w),
            )
        }
    }

    #[inline(always)]
    unsafe fn totals(sums: [__m512; 4]) -> __m512 {
        // SAFETY: the caller vouches for AVX-512F.
        unsafe { quarter_totals(sums) }
    }
}
