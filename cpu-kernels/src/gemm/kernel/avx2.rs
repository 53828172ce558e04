//! [`Simd`] for AVX2, with FMA and F16C.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::simd::{HIGH_HALF, Simd, Transpose, table};
use crate::gemm::code::Code;

pub(super) struct Avx2;

/// Twice each value of [`Code::E2m1`], which is an integer.
const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// An order of the bytes of four words.
const FIRST_HALVES_THEN_SECOND: [i8; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];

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
                Code::Bf16 => bf16(bits, index),
                Code::F16 => f16(bits, index),
                Code::E4m3 => bf16(e4m3(bits, index / 2), index % 2),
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

    #[inline(always)]
    unsafe fn settle(sums: __m256) -> __m256 {
        // SAFETY: the caller vouches for the registers.
        unsafe { settle(sums) }
    }
}

/// See [`Simd::settle`].
#[inline]
#[target_feature(enable = "avx")]
fn settle(mut sums: __m256) -> __m256 {
    // SAFETY: it is only a comment.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nostack, preserves_flags)) };
    sums
}

/// Hides a constant from the compiler, which would make it anew in every turn of a loop.
#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut constant: __m256i) -> __m256i {
    // SAFETY: it is only a comment.
    unsafe {
        asm!("/* {} */", inout(ymm_reg) constant, options(pure, nomem, nostack, preserves_flags))
    };
    constant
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
    _mm256_and_si256(shifted, opaque(_mm256_set1_epi8(0xf)))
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

#[inline]
#[target_feature(enable = "avx2")]
fn bf16(pairs: __m256i, index: usize) -> __m256 {
    _mm256_castsi256_ps(match index {
        0 => _mm256_slli_epi32::<16>(pairs),
        _ => _mm256_and_si256(pairs, opaque(_mm256_set1_epi32(HIGH_HALF))),
    })
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn f16(pairs: __m256i, index: usize) -> __m256 {
    let sorted = _mm256_shuffle_epi8(pairs, in_both_halves(FIRST_HALVES_THEN_SECOND));
    let (low, high) = (_mm256_castsi256_si128(sorted), _mm256_extracti128_si256::<1>(sorted));
    _mm256_cvtph_ps(if index == 0 {
        _mm_unpacklo_epi64(low, high)
    } else {
        _mm_unpackhi_epi64(low, high)
    })
}

/// Two FP8 numbers of each word as a pair of `bf16`: the first two, or the last two.
///
/// The high and the low bytes of all 32 are made apart, as if they were normal numbers. Tables then
/// correct the nine magnitudes that are not: NaN, zero and the subnormals.
#[inline]
#[target_feature(enable = "avx2")]
fn e4m3(words: __m256i, pair: usize) -> __m256i {
    /// The high bytes of normal numbers, by their sign and the top of their exponent.
    const HIGH: [i8; 16] = table!(16, nibble => (as_normal((nibble as u8) << 4) >> 8) as i8);
    const CORRECTIONS: [[i8; 16]; 2] = [
        table!(16, place => correction(place) as i8),
        table!(16, place => (correction(place) >> 8) as i8),
    ];

    const fn as_normal(byte: u8) -> u16 {
        (byte as u16 & 0x80) << 8 | (((byte as u16 & 0x7f) << 4) + ((127 - 7) << 7))
    }

    /// The bits to flip in NaN, whose place is 7, and in the magnitudes from 0 to 7, which follow it.
    const fn correction(place: usize) -> u16 {
        let magnitude = (place as u8).wrapping_sub(8) & 0x7f;
        let value = if place < 8 { f32::NAN } else { magnitude as f32 / 512.0 };
        as_normal(magnitude) ^ (value.to_bits() >> 16) as u16
    }

    let splat = |byte: u8| opaque(_mm256_set1_epi8(byte as i8));
    let look_up = |table, places| _mm256_shuffle_epi8(in_both_halves(table), places);
    // Interleaving the high and the low bytes will bring each pair back to its word.
    let bytes = _mm256_shuffle_epi8(words, in_both_halves(FIRST_HALVES_THEN_SECOND));
    let successors = _mm256_and_si256(_mm256_add_epi8(bytes, splat(1)), splat(0x7f));
    // A normal number's place gets its top bit set, for which a table gives zero.
    let places = _mm256_add_epi8(successors, splat(0x77));
    let low = _mm256_and_si256(_mm256_slli_epi32::<4>(bytes), splat(0xf0));
    let low = _mm256_xor_si256(low, look_up(CORRECTIONS[0], places));
    let high = _mm256_xor_si256(look_up(HIGH, nibbles(bytes, 1)), look_up(CORRECTIONS[1], places));
    if pair == 0 { _mm256_unpacklo_epi8(low, high) } else { _mm256_unpackhi_epi8(low, high) }
}

impl Transpose for Avx2 {
    type Tile = [__m256; 4];

    const ROWS: usize = 8;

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
