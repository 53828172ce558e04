//! [`Simd`] for AVX-512, with and without its instruction for `bf16`.
//!
//! Every quantised value is exact in `bf16`. So both widen weights to pairs of `bf16`, with tables
//! where they can, and the one that multiplies `f32` then splits the pairs.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

use super::simd::{HIGH_HALF, Simd, Transpose, table};
use crate::gemm::code::{Code, E2M1};

/// Needs AVX-512 F and BW.
pub(super) struct Avx512;

/// Also needs AVX-512 BF16, whose `vdpbf16ps` multiplies pairs without widening them. It takes
/// subnormal operands and sums for zero.
pub(super) struct Avx512Bf16;

impl Simd for Avx512 {
    type Vector = __m512;

    #[inline(always)]
    unsafe fn splat(word: u32) -> __m512 {
        // SAFETY: the caller vouches for the instruction.
        unsafe { _mm512_set1_ps(f32::from_bits(word)) }
    }

    #[inline(always)]
    unsafe fn widen(code: Code, words: __m512, index: usize, zero_points: __m512) -> __m512 {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let bits = _mm512_castps_si512(words);
            match code {
                Code::F32 => words,
                Code::F16 => {
                    let low = if index == 0 { bits } else { _mm512_srli_epi32::<16>(bits) };
                    _mm512_cvtph_ps(_mm512_cvtepi32_epi16(low))
                }
                Code::I8 => _mm512_castsi512_ps(signed_byte(bits, index)),
                _ => {
                    let pairs = Avx512Bf16::widen(code, words, index / 2, zero_points);
                    let pairs = _mm512_castps_si512(pairs);
                    _mm512_castsi512_ps(match index % 2 {
                        0 => _mm512_slli_epi32::<16>(pairs),
                        _ => _mm512_and_si512(pairs, _mm512_set1_epi32(HIGH_HALF)),
                    })
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: the caller vouches for the instruction.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    unsafe fn settle(sums: __m512) -> __m512 {
        // SAFETY: the caller vouches for the registers.
        unsafe { settle(sums) }
    }
}

impl Simd for Avx512Bf16 {
    type Vector = __m512;

    const OPERAND: Code = Code::Bf16;

    #[inline(always)]
    unsafe fn splat(word: u32) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe { Avx512::splat(word) }
    }

    #[inline(always)]
    unsafe fn widen(code: Code, words: __m512, index: usize, zero_points: __m512) -> __m512 {
        // SAFETY: the caller vouches for AVX-512 F and BW, and these are all that this needs.
        unsafe {
            let bits = _mm512_castps_si512(words);
            _mm512_castsi512_ps(match code {
                Code::E4m3 => {
                    let (first, second) = (2 * index as u8, 2 * index as u8 + 1);
                    e4m3(_mm512_shuffle_epi8(bits, byte_order([first, first, second, second])))
                }
                Code::I8 => {
                    let first = signed_byte(bits, 2 * index);
                    let second = signed_byte(bits, 2 * index + 1);
                    _mm512_mask_shuffle_epi8(second, LOW_HALVES, first, byte_order([2, 3, 0, 0]))
                }
                Code::U4 => {
                    let zero_points = _mm512_castps_si512(zero_points);
                    let low = centre(bits, zero_points);
                    let high = centre(_mm512_srli_epi16::<4>(bits), zero_points);
                    _mm512_permutexvar_epi16(pair(low, high, index), cast(FIVE_BIT_INTEGERS))
                }
                Code::E2m1 => {
                    let indices = pair(bits, _mm512_srli_epi16::<4>(bits), index);
                    _mm512_permutexvar_epi16(indices, cast(E2M1_REPEATED))
                }
                _ => bits,
            })
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe { Avx512::multiply_add(a, b, c) }
    }

    #[inline(always)]
    unsafe fn settle(sums: __m512) -> __m512 {
        // SAFETY: the caller vouches for the registers.
        unsafe { settle(sums) }
    }

    #[inline(always)]
    unsafe fn dot(x: __m512, w: __m512, sums: __m512) -> __m512 {
        // SAFETY: the caller vouches for the instruction, and any bits are valid in either type.
        unsafe {
            _mm512_dpbf16_ps(
                sums,
                transmute::<__m512, __m512bh>(x),
                transmute::<__m512, __m512bh>(w),
            )
        }
    }
}

/// A tile is a cache line of each of eight rows. Sixteen rows would fill a vector, but where they
/// are not aligned they evict each other's second lines.
impl Transpose for Avx512 {
    type Tile = [__m256; 16];

    const ROWS: usize = 8;

    #[inline(always)]
    unsafe fn transpose(rows: *const u8, stride: usize) -> Self::Tile {
        // SAFETY: the caller vouches for the instructions, and for 16 words of eight rows.
        unsafe {
            let row = |index: usize| rows.add(index * stride).cast::<__m512>().read_unaligned();
            let top = transpose_quarters([row(0), row(1), row(2), row(3)]);
            let bottom = transpose_quarters([row(4), row(5), row(6), row(7)]);
            // These interleave the first two quarters of two vectors, or the last two.
            let first: __m512i = cast([0u64, 1, 8, 9, 2, 3, 10, 11]);
            let last: __m512i = cast([4u64, 5, 12, 13, 6, 7, 14, 15]);
            let mut tile = [_mm256_setzero_ps(); 16];
            for word in 0..4 {
                let (top, bottom) = (cast(top[word]), cast(bottom[word]));
                [tile[word], tile[4 + word]] = cast(_mm512_permutex2var_pd(top, first, bottom));
                [tile[8 + word], tile[12 + word]] = cast(_mm512_permutex2var_pd(top, last, bottom));
            }
            tile
        }
    }
}

/// Transposes four words of four rows, in each quarter of the vectors.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose_quarters([a, b, c, d]: [__m512; 4]) -> [__m512; 4] {
    let (ab, cd) = (_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d));
    let (ba, dc) = (_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d));
    [
        _mm512_shuffle_ps::<0x44>(ab, cd),
        _mm512_shuffle_ps::<0xee>(ab, cd),
        _mm512_shuffle_ps::<0x44>(ba, dc),
        _mm512_shuffle_ps::<0xee>(ba, dc),
    ]
}

/// See [`Simd::settle`].
#[inline]
#[target_feature(enable = "avx512f")]
fn settle(mut sums: __m512) -> __m512 {
    // SAFETY: it is only a comment.
    unsafe { asm!("/* {} */", inout(zmm_reg) sums, options(nostack, preserves_flags)) };
    sums
}

// These tables are for `vpermw`, which looks at five bits of an index.
const FIVE_BIT_INTEGERS: [u16; 32] = table!(32, index => bf16(((index as i8) << 3 >> 3) as f32));
const E2M1_REPEATED: [u16; 32] =
    table!(32, index => bf16(E2M1[index % 8]) | (index as u16 & 8) << 12);
/// NaN, and then zero and the subnormals of FP8.
const E4M3_EXCEPTIONS: [u16; 32] =
    table!(32, index => bf16(if index == 0 { f32::NAN } else { (index - 1) as f32 / 512.0 }));

const fn bf16(exact: f32) -> u16 {
    (exact.to_bits() >> 16) as u16
}

/// The bytes that make up the low 16 bits of each word.
const LOW_HALVES: u64 = 0x3333_3333_3333_3333;

/// The operand of `vpshufb` that gives each word these of its own bytes.
#[inline]
#[target_feature(enable = "avx512f")]
fn byte_order(order: [u8; 4]) -> __m512i {
    let from = |word: i32| i32::from_le_bytes(order) + word * 0x0404_0404;
    _mm512_broadcast_i32x4(_mm_setr_epi32(from(0), from(1), from(2), from(3)))
}

/// The byte numbered `index` of each word of `low` and of `high`, at the bottom of the two halves of
/// that word. Two pairs share each shuffle.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn pair(low: __m512i, high: __m512i, index: usize) -> __m512i {
    let both = match index / 2 {
        0 => _mm512_mask_shuffle_epi8(low, !LOW_HALVES, high, byte_order([0, 1, 0, 1])),
        _ => _mm512_mask_shuffle_epi8(high, LOW_HALVES, low, byte_order([2, 3, 2, 3])),
    };
    if index.is_multiple_of(2) { both } else { _mm512_srli_epi16::<8>(both) }
}

/// The low nibble of each byte, less its zero point.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn centre(bytes: __m512i, zero_points: __m512i) -> __m512i {
    _mm512_sub_epi8(_mm512_and_si512(bytes, _mm512_set1_epi8(0xf)), zero_points)
}

/// One signed byte of each word as an `f32`, whose low 16 bits are zero.
#[inline]
#[target_feature(enable = "avx512f")]
fn signed_byte(words: __m512i, index: usize) -> __m512i {
    let top = _mm512_sllv_epi32(words, _mm512_set1_epi32(24 - 8 * index as i32));
    _mm512_castps_si512(_mm512_cvtepi32_ps(_mm512_srai_epi32::<24>(top)))
}

/// Widens FP8 numbers to `bf16`. Each is in both bytes of its 16 bits.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn e4m3(numbers: __m512i) -> __m512i {
    let splat = |value: u16| _mm512_set1_epi16(value as i16);
    // Adding one wraps a NaN round to lie next to the subnormals.
    let successors = _mm512_and_si512(_mm512_add_epi16(numbers, splat(1)), splat(0x7f));
    let normal = _mm512_add_epi16(_mm512_slli_epi16::<4>(successors), splat(((127 - 7) << 7) - 16));
    let is_exception = _mm512_cmple_epu16_mask(successors, splat(8));
    let magnitudes =
        _mm512_mask_permutexvar_epi16(normal, is_exception, successors, cast(E4M3_EXCEPTIONS));
    _mm512_or_si512(magnitudes, _mm512_and_si512(numbers, splat(0x8000)))
}
