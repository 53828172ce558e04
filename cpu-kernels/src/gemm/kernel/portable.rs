//! [`Simd`] in the vectors that every processor of the target has: SSE2, NEON, or none.

use bytemuck::cast;
use wide::{f32x4, i32x4};

use super::simd::{HIGH_HALF, Simd, Transpose};
use crate::gemm::code::Code;

pub(super) struct Portable;

impl Simd for Portable {
    type Vector = f32x4;

    #[inline(always)]
    unsafe fn splat(word: u32) -> f32x4 {
        f32x4::splat(f32::from_bits(word))
    }

    #[inline(always)]
    unsafe fn widen(code: Code, words: f32x4, index: usize, zero_points: f32x4) -> f32x4 {
        let (words, bits): (i32x4, _) = (cast(words), code.bits() as i32);
        // The number at the top of its lane, above whatever preceded it.
        let top = words << (32 - bits * (index as i32 + 1));
        let nibble = i32x4::splat(0xf);
        match code {
            Code::Bf16 if index == 0 => cast(top),
            Code::Bf16 => cast(top & i32x4::splat(HIGH_HALF)),
            Code::F16 => small_float(top, 5, 10, 0x7c00),
            Code::E4m3 => small_float(top, 4, 3, 0x7f),
            Code::E2m1 => small_float(top, 2, 1, i32::MAX),
            Code::I8 => (top >> 24i32).round_float(),
            Code::U4 => {
                let zero_points = cast::<_, i32x4>(zero_points) & i32x4::splat(0xff);
                ((words >> (4 * index as i32) & nibble) - zero_points).round_float()
            }
            _ => cast(words),
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(a: f32x4, b: f32x4, c: f32x4) -> f32x4 {
        a.mul_add(b, c)
    }
}

/// Widens the floats at the top of the lanes, which have a sign and these many bits of exponent and
/// of mantissa. Magnitudes from `special` up are infinities or NaNs.
#[inline(always)]
fn small_float(top: i32x4, exponent: i32, mantissa: i32, special: i32) -> f32x4 {
    let bias = (1 << (exponent - 1)) - 1;
    let sign = top & i32x4::splat(i32::MIN);
    let magnitude = (top ^ sign) >> (31 - exponent - mantissa);
    let normal = (magnitude << (23 - mantissa)) + i32x4::splat((127 - bias) << 23);
    let least = f32::from_bits(((128 - bias - mantissa) << 23) as u32);
    let subnormal: i32x4 = cast(magnitude.round_float() * f32x4::splat(least));
    // Shifting a difference spreads its sign, which says which of the two was less.
    let below = |limit: i32| (magnitude - i32x4::splat(limit)) >> 31i32;
    let number = normal ^ (normal ^ subnormal) & below(1 << mantissa);
    let infinity = if special == i32::MAX { 0 } else { 0xff << 23 };
    cast(sign | number | !below(special) & i32x4::splat(infinity))
}

impl Transpose for Portable {
    type Tile = [f32x4; 4];

    const ROWS: usize = 4;

    #[inline(always)]
    unsafe fn transpose(rows: *const u8, stride: usize) -> [f32x4; 4] {
        // SAFETY: the caller vouches for four words of four rows.
        let row =
            |index: usize| unsafe { rows.add(index * stride).cast::<f32x4>().read_unaligned() };
        f32x4::transpose([row(0), row(1), row(2), row(3)])
    }
}
