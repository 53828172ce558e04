//! [`Simd`] for AVX2, with FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::simd::{HIGH_HALF, Simd, Transpose};
use crate::gemm::code::Code;

pub(super) struct Avx2;

/// Twice each value of [`Code::E2m1`], which is an integer.
const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl Simd for Avx2 {
    type Vector = __m256;

    #[inline(always)]
    unsafe fn splat(word: u32) -> __m256 {
        // SAFETY: the caller vouches for the instruction.
        unsafe { _mm256_set1_ps(f32::from_bits(word)) }
    }

    // Steps that several of a word's operands have in common are written for each, and the compiler
    // merges them.
    #[inline(always)]
    unsafe fn widen(code: Code, words: __m256, index: usize, zero_points: __m256) -> __m256 {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let bits = _mm256_castps_si256(words);
            match code {
                Code::Bf16 => _mm256_castsi256_ps(match index {
                    0 => _mm256_slli_epi32::<16>(bits),
                    _ => _mm256_and_si256(bits, _mm256_set1_epi32(HIGH_HALF)),
                }),
                Code::F16 => {
                    let firsts_then_seconds =
                        [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
                    let sorted = _mm256_shuffle_epi8(bits, in_both_halves(firsts_then_seconds));
                    half_of(_mm256_permute4x64_epi64::<0xd8>(sorted), index)
                }
                Code::E4m3 => e4m3(bits, index),
                Code::I8 => signed_byte(bits, index),
                Code::U4 => {
                    let zero_points = _mm256_castps_si256(zero_points);
                    signed_byte(_mm256_sub_epi8(nibbles(bits, index % 2), zero_points), index / 2)
                }
                Code::E2m1 => {
                    let table = in_both_halves(DOUBLED_E2M1);
                    signed_byte(_mm256_shuffle_epi8(table, nibbles(bits, index % 2)), index / 2)
                }
                _ => words,
            }
        }
    }

    fn gain(code: Code) -> f32 {
        match code {
            Code::E4m3 => 256.0,
            Code::I8 | Code::U4 => 1.0 / (1 << 24) as f32,
            Code::E2m1 => 1.0 / (1 << 25) as f32,
            _ => 1.0,
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m256, b: __m256, c: __m256) -> __m256 {
        // SAFETY: the caller vouches for the instruction.
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }
}

#[inline(always)]
fn in_both_halves(bytes: [i8; 16]) -> __m256i {
    cast([bytes; 2])
}

/// The low or the high half of every byte.
#[inline]
#[target_feature(enable = "avx2")]
fn nibbles(words: __m256i, half: usize) -> __m256i {
    let shifted = if half == 0 { words } else { _mm256_srli_epi32::<4>(words) };
    _mm256_and_si256(shifted, _mm256_set1_epi8(0xf))
}

/// One signed byte of each word, times 2²⁴. Moving it to the top of the word takes one instruction,
/// where extending its sign would take two.
#[inline]
#[target_feature(enable = "avx2")]
fn signed_byte(words: __m256i, index: usize) -> __m256 {
    let from = |word: i32| (4 * word + index as i32) << 24 | 0x0080_8080;
    let to_top = _mm256_broadcastsi128_si256(_mm_setr_epi32(from(0), from(1), from(2), from(3)));
    _mm256_cvtepi32_ps(_mm256_shuffle_epi8(words, to_top))
}

/// The first or the last eight `f16` of `halves`.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn half_of(halves: __m256i, index: usize) -> __m256 {
    _mm256_cvtph_ps(match index {
        0 => _mm256_castsi256_si128(halves),
        _ => _mm256_extracti128_si256::<1>(halves),
    })
}

/// One FP8 number of each word, over 256. With one more bit of exponent it is an `f16`, whose
/// conversion takes care of subnormals. That bit is set only to make a NaN.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn e4m3(words: __m256i, index: usize) -> __m256 {
    let by_index = in_both_halves([0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]);
    let sorted = _mm256_shuffle_epi8(words, by_index);
    // The first byte of all eight words, then the second of all, and so on.
    let bytes = _mm256_permutevar8x32_epi32(sorted, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    let signs = _mm256_cmpgt_epi8(_mm256_setzero_si256(), bytes);
    // Adding one leaves the top bit as it was, unless the rest are all ones, as in a NaN.
    let carried = _mm256_add_epi8(bytes, _mm256_set1_epi8(1));
    let magnitudes = _mm256_xor_si256(bytes, _mm256_and_si256(carried, _mm256_set1_epi8(i8::MIN)));
    let halves = match index % 2 {
        0 => _mm256_unpacklo_epi8(magnitudes, signs),
        _ => _mm256_unpackhi_epi8(magnitudes, signs),
    };
    half_of(_mm256_slli_epi16::<7>(halves), index / 2)
}

impl Transpose for Avx2 {
    #[inline(always)]
    unsafe fn transpose(rows: *const u8, stride: usize) -> [__m256; 4] {
        // SAFETY: the caller vouches for the instructions, and for four words of eight rows.
        unsafe {
            // Loading rows in pairs leaves no word to cross between the halves of a register.
            let mut pairs = [_mm256_setzero_ps(); 4];
            for (index, pair) in pairs.iter_mut().enumerate() {
                let low = rows.add(index * stride);
                *pair = _mm256_loadu2_m128(low.add(4 * stride).cast(), low.cast());
            }
            let [a, b, c, d] = pairs;
            let (ab, cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            let (ba, dc) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            [
                _mm256_shuffle_ps::<0x44>(ab, cd),
                _mm256_shuffle_ps::<0xee>(ab, cd),
                _mm256_shuffle_ps::<0x44>(ba, dc),
                _mm256_shuffle_ps::<0xee>(ba, dc),
            ]
        }
    }
}
