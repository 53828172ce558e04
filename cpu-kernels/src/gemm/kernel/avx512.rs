//! [`Simd`] for AVX-512, with and without its instruction for `bf16`.
//!
//! Every quantised value is exact in `bf16`. So both widen weights to pairs of `bf16`, with tables
//! where they can, and the one that multiplies `f32` then splits the pairs.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

use super::simd::{HIGH_HALF, Simd, table};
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
                Code::E4m3 => e4m3(bytes(bits, 2 * index, 2 * index + 1)),
                Code::I8 => {
                    let first = _mm512_srli_epi32::<16>(signed_byte(bits, 2 * index));
                    _mm512_or_si512(first, signed_byte(bits, 2 * index + 1))
                }
                Code::U4 => {
                    let values = _mm512_and_si512(nibbles(bits, index), _mm512_set1_epi16(0xf));
                    let differences = _mm512_sub_epi16(values, _mm512_castps_si512(zero_points));
                    _mm512_permutexvar_epi16(differences, cast(FIVE_BIT_INTEGERS))
                }
                Code::E2m1 => _mm512_permutexvar_epi16(nibbles(bits, index), cast(E2M1_REPEATED)),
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

/// Two bytes of each word, at the bottom of its two halves.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn bytes(words: __m512i, first: usize, second: usize) -> __m512i {
    let pair = (first | second << 16 | 0x8000_8000) as i32;
    let from = |word: i32| pair + word * 0x0004_0004;
    let order = _mm512_broadcast_i32x4(_mm_setr_epi32(from(0), from(1), from(2), from(3)));
    _mm512_shuffle_epi8(words, order)
}

/// The nibbles of one byte of each word, at the bottom of its two halves. The first keeps the
/// second above it.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn nibbles(words: __m512i, index: usize) -> __m512i {
    _mm512_srlv_epi16(bytes(words, index, index), _mm512_set1_epi32(4 << 16))
}

/// One signed byte of each word as an `f32`, whose low 16 bits are zero.
#[inline]
#[target_feature(enable = "avx512f")]
fn signed_byte(words: __m512i, index: usize) -> __m512i {
    let top = _mm512_sllv_epi32(words, _mm512_set1_epi32(24 - 8 * index as i32));
    _mm512_castps_si512(_mm512_cvtepi32_ps(_mm512_srai_epi32::<24>(top)))
}

/// Widens the FP8 number at the bottom of each 16 bits to `bf16`.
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
    _mm512_or_si512(magnitudes, _mm512_and_si512(_mm512_slli_epi16::<8>(numbers), splat(0x8000)))
}
