//! Partial results in 16 bits, for links on which `f32` would cost too many bytes.
//!
//! Packing rounds once, and overflows only where `f32` does. `reduce.cu` has the same codes.

use std::marker::PhantomData;

use bytemuck::cast;

use super::vector::{Halves, Vector};
use crate::format::{BLOCK, Bf16, F16, each, round_off};

/// How one operation on one 16-bit type stores its results. By default a packed partial result is
/// an element like any other, which suits `bf16`, since that has the range of `f32`.
pub(super) trait Packing {
    fn widen<V: Vector>(bits: Halves) -> V;

    fn narrow<V: Vector>(values: V) -> Halves;

    /// The finished result of all `ranks`.
    #[inline(always)]
    fn finish<V: Vector>(total: V, _ranks: u32) -> Halves {
        Self::narrow(total)
    }

    #[inline(always)]
    fn pack<V: Vector>(partial: V, ranks: u32) -> Halves {
        Self::finish(partial, ranks)
    }

    #[inline(always)]
    fn unpack<V: Vector>(codes: Halves, _ranks: u32) -> V {
        Self::widen(codes)
    }
}

impl Packing for Bf16 {
    #[inline(always)]
    fn widen<V: Vector>(bits: Halves) -> V {
        V::from_bf16(bits)
    }

    #[inline(always)]
    fn narrow<V: Vector>(values: V) -> Halves {
        values.to_bf16()
    }
}

/// Part of a sum of `f16` may be beyond that type's range although the total is not. Scaling it
/// down would lose the smallest values instead. So one that fits is an ordinary `f16`, and larger
/// ones take the [`Extended`] codes.
impl Packing for F16 {
    #[inline(always)]
    fn widen<V: Vector>(bits: Halves) -> V {
        V::from_f16(bits)
    }

    #[inline(always)]
    fn narrow<V: Vector>(values: V) -> Halves {
        values.to_f16()
    }

    #[inline(always)]
    fn pack<V: Vector>(partial: V, ranks: u32) -> Halves {
        if partial.reaches(Extended::OVERFLOW) {
            return Extended::of(ranks).pack(cast(partial), partial.to_f16());
        }
        partial.to_f16()
    }

    #[inline(always)]
    fn unpack<V: Vector>(bits: Halves, ranks: u32) -> V {
        let values = V::from_f16(bits);
        if values.reaches(Extended::OVERFLOW) {
            return cast(Extended::of(ranks).unpack(bits, cast(values)));
        }
        values
    }
}

/// Packs part of an average as the mean of its own ranks. That lies between their least and
/// greatest values, so it cannot overflow, and it is exact if they are equal.
pub(super) struct Mean<P>(PhantomData<P>);

impl<P: Packing> Packing for Mean<P> {
    #[inline(always)]
    fn widen<V: Vector>(bits: Halves) -> V {
        P::widen(bits)
    }

    #[inline(always)]
    fn narrow<V: Vector>(values: V) -> Halves {
        P::narrow(values)
    }

    #[inline(always)]
    fn finish<V: Vector>(total: V, ranks: u32) -> Halves {
        // The reciprocal of a power of two is exact, and multiplying is much quicker.
        P::narrow(match ranks.is_power_of_two() {
            true => total.times(V::splat(1.0 / ranks as f32)),
            false => total.over(V::splat(ranks as f32)),
        })
    }

    #[inline(always)]
    fn unpack<V: Vector>(codes: Halves, ranks: u32) -> V {
        P::widen::<V>(codes).times(V::splat(ranks as f32))
    }
}

/// Codes for numbers beyond the range of `f16`, in place of the payloads of its NaNs. They are
/// spread over as many powers of two as a sum of the ranks can reach. That leaves 10 significant
/// bits for up to 3 ranks, 9 for up to 15, 8 for up to 250, and 7 beyond.
#[derive(Clone, Copy)]
struct Extended {
    /// How many low bits of an `f32` a code lacks.
    dropped: u32,
}

impl Extended {
    const SIGN: u32 = 0x8000;
    /// The code of `START`, which follows that of infinity.
    const FIRST: u32 = 0x7c01;
    /// The one code that is left for NaN.
    const NAN: u32 = 0x7fff;
    const START: u32 = 65_536f32.to_bits();
    /// The least magnitude that rounds to infinity as an `f16`.
    const OVERFLOW: f32 = 65_520.0;

    #[inline(always)]
    fn of(ranks: u32) -> Self {
        let dropped = match ranks {
            ..=3 => 14,
            4..=15 => 15,
            16..=250 => 16,
            _ => 17,
        };
        Self { dropped }
    }

    #[cold]
    #[inline(never)]
    fn pack(self, partials: [f32; BLOCK], rounded: Halves) -> Halves {
        each(|i| self.encode(partials[i], rounded[i]))
    }

    #[cold]
    #[inline(never)]
    fn unpack(self, codes: Halves, elements: [f32; BLOCK]) -> [f32; BLOCK] {
        each(|i| self.decode(codes[i], elements[i]))
    }

    /// The code of `partial`, given the `f16` that it was `rounded` to.
    #[inline(always)]
    fn encode(self, partial: f32, rounded: u16) -> u16 {
        let (magnitude, rounded) = (partial.abs(), u32::from(rounded));
        let steps =
            round_off(magnitude.to_bits(), self.dropped).wrapping_sub(Self::START >> self.dropped);
        let is_extended = (magnitude >= Self::OVERFLOW) & (steps < Self::NAN - Self::FIRST);
        let extended = rounded & Self::SIGN | Self::FIRST.wrapping_add(steps);
        let number = if is_extended { extended } else { rounded };
        (if partial.is_nan() { Self::NAN } else { number }) as u16
    }

    /// The number that `code` stands for, given its value as an `f16` `element`.
    #[inline(always)]
    fn decode(self, code: u16, element: f32) -> f32 {
        let sign = u32::from(code) & Self::SIGN;
        let steps = (u32::from(code) & !Self::SIGN).wrapping_sub(Self::FIRST);
        let extended = f32::from_bits(sign << 16 | Self::START.wrapping_add(steps << self.dropped));
        if steps < Self::NAN - Self::FIRST { extended } else { element }
    }
}
