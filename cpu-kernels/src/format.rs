//! Converts elements between the type that they are stored as and the type that kernels compute in.
//! For example, a `bf16` is stored as 16 bits, *loaded* as an `f32`, and rounded when *stored*.
//!
//! Every conversion here can compile without branches (an `if` only selects between two values), so
//! that a loop over it vectorises. Storing a float rounds to nearest, ties to even.
//!
//! Storing also turns every NaN into the format's one positive quiet NaN, so that all ranks get the
//! same bits. Processors differ in which NaN's payload an operation keeps, and even on one
//! processor `a + b` and `b + a` may differ in that.

use std::marker::PhantomData;

use bytemuck::Pod;

/// The number of elements in a *block*: an array that a kernel converts and computes with at once.
/// It has nothing to do with the blocks of a collective's plan.
pub(crate) const BLOCK: usize = 16;

/// How an element type is stored, and its conversions to and from the type that it is computed in.
pub(crate) trait Format {
    /// An element in memory.
    type Stored: Pod;
    /// An element in a register.
    type Value: Copy;

    /// Whether kernels should call `load_block` and `store_block`, and not loop over elements. A
    /// format sets it if it overrides them with instructions that the compiler would not choose by
    /// itself, as the one that converts `f16` with F16C does.
    const PREFERS_BLOCKS: bool = false;

    fn load(stored: Self::Stored) -> Self::Value;

    fn store(value: Self::Value) -> Self::Stored;

    #[inline(always)]
    fn load_block(stored: [Self::Stored; BLOCK]) -> [Self::Value; BLOCK] {
        each(|i| Self::load(stored[i]))
    }

    #[inline(always)]
    fn store_block(values: [Self::Value; BLOCK]) -> [Self::Stored; BLOCK] {
        each(|i| Self::store(values[i]))
    }
}

/// [`std::array::from_fn`] for a block, but certain to be inlined, and so compiled for the caller's
/// instruction set.
#[inline(always)]
pub(crate) fn each<T: Copy>(element: impl Fn(usize) -> T) -> [T; BLOCK] {
    let mut block = [element(0); BLOCK];
    for (i, slot) in block.iter_mut().enumerate() {
        *slot = element(i);
    }
    block
}

/// Formats for floats that the processor computes in directly. Storing only replaces NaNs.
macro_rules! native_floats {
    ($($type:ty: $bits:ty, NaN = $nan:literal;)*) => {$(
        impl Format for $type {
            type Stored = $bits;
            type Value = Self;

            #[inline(always)]
            fn load(bits: $bits) -> Self {
                Self::from_bits(bits)
            }

            #[inline(always)]
            fn store(value: Self) -> $bits {
                if value.is_nan() { $nan } else { value.to_bits() }
            }
        }
    )*};
}

native_floats! {
    f32: u32, NaN = 0x7fc0_0000;
    f64: u64, NaN = 0x7ff8_0000_0000_0000;
}

macro_rules! native_integers {
    ($($type:ty),*) => {$(
        impl Format for $type {
            type Stored = Self;
            type Value = Self;

            #[inline(always)]
            fn load(stored: Self) -> Self {
                stored
            }

            #[inline(always)]
            fn store(value: Self) -> Self {
                value
            }
        }
    )*};
}

native_integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);

/// An integer that is computed in a wider type, which can hold the sum of 2³² of them. Averages use
/// it, so that the sum does not overflow before it is divided. Storing keeps the low bits.
pub(crate) struct WideInteger<T>(PhantomData<T>);

macro_rules! wide_integers {
    ($($type:ty => $wide:ty),*) => {$(
        impl Format for WideInteger<$type> {
            type Stored = $type;
            type Value = $wide;

            #[inline(always)]
            fn load(stored: $type) -> $wide {
                stored.into()
            }

            #[inline(always)]
            fn store(value: $wide) -> $type {
                value as $type
            }
        }
    )*};
}

wide_integers!(i8 => i64, i16 => i64, i32 => i64, i64 => i128);
wide_integers!(u8 => u64, u16 => u64, u32 => u64, u64 => u128);

/// Shifts `bits` right by `dropped`, rounding to nearest, ties to even. This also rounds a float's
/// bits correctly: if the mantissa overflows, the carry raises the exponent by one.
#[inline(always)]
pub(crate) fn round_off(bits: u32, dropped: u32) -> u32 {
    let just_under_half = (1 << (dropped - 1)) - 1;
    let odd = (bits >> dropped) & 1;
    bits.wrapping_add(just_under_half + odd) >> dropped
}

/// `bf16`, computed with as `f32`.
pub(crate) struct Bf16;

impl Format for Bf16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn load(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn store(value: f32) -> u16 {
        round_off(f32::store(value), 16) as u16
    }
}

/// `f16`, computed with as `f32` and converted in software.
pub(crate) struct F16;

impl F16 {
    // These four are bit patterns of an `f16`.
    const SIGN: u32 = 0x8000;
    const INFINITY: u32 = 0x7c00;
    const NAN: u32 = 0x7e00;
    const LEAST_NORMAL: u32 = 0x0400;
    /// How many more mantissa bits an `f32` has.
    const SHIFT: u32 = 13;
    /// The difference of the exponent biases, in the place of an `f32`'s exponent.
    const REBIAS: u32 = (127 - 15) << 23;
    /// Lets an `f32` addition do the conversion of subnormals. A subnormal `f16` is its mantissa
    /// times 2⁻²⁴, and the last mantissa bit of 0.5 as an `f32` is also worth 2⁻²⁴. So for a small
    /// enough `x`, the mantissa of `0.5 + x` is the bits of `x` as an `f16`, correctly rounded.
    /// Loading does the reverse: it puts those bits in the mantissa of 0.5, and subtracts 0.5.
    const SUBNORMAL_ANCHOR: f32 = 0.5;
}

impl Format for F16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn load(bits: u16) -> f32 {
        let (sign, magnitude) = (u32::from(bits) & Self::SIGN, u32::from(bits) & !Self::SIGN);
        let anchored = f32::from_bits(Self::SUBNORMAL_ANCHOR.to_bits() | magnitude);
        let subnormal = (anchored - Self::SUBNORMAL_ANCHOR).to_bits();
        // Infinities and NaNs need the largest exponent, 255, which is 31 plus twice 127 - 15.
        let rebias = if magnitude < Self::INFINITY { Self::REBIAS } else { 2 * Self::REBIAS };
        let normal = (magnitude << Self::SHIFT).wrapping_add(rebias);
        f32::from_bits(sign << 16 | if magnitude < Self::LEAST_NORMAL { subnormal } else { normal })
    }

    #[inline(always)]
    fn store(value: f32) -> u16 {
        let (sign, magnitude) = (value.to_bits() >> 16 & Self::SIGN, value.abs().to_bits());
        let anchored = value.abs() + Self::SUBNORMAL_ANCHOR;
        let subnormal = anchored.to_bits().wrapping_sub(Self::SUBNORMAL_ANCHOR.to_bits());
        let normal = round_off(magnitude.wrapping_sub(Self::REBIAS), Self::SHIFT);
        let is_subnormal = magnitude < (Self::LEAST_NORMAL << Self::SHIFT) + Self::REBIAS;
        let number = sign | if is_subnormal { subnormal } else { normal.min(Self::INFINITY) };
        (if value.is_nan() { Self::NAN } else { number }) as u16
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn every_f16_loads_exactly() {
        for bits in 0..=u16::MAX {
            let expected = f16::from_bits(bits).to_f32();
            assert_eq!(f32::store(F16::load(bits)), f32::store(expected), "{bits:#x}");
        }
    }

    #[test]
    fn storing_rounds_to_nearest_even_on_both_sides_of_every_tie() {
        // A tie is an `f32` half way between two 16-bit values. For both formats, subnormals
        // included, its bits are a multiple of 2¹².
        for tie in (0..=u32::MAX).step_by(1 << 12) {
            for bits in [tie.wrapping_sub(1), tie, tie + 1] {
                let value = f32::from_bits(bits);
                let expected = if value.is_nan() { f32::from_bits(0x7fc0_0000) } else { value };
                assert_eq!(F16::store(value), f16::from_f32(expected).to_bits(), "{bits:#x}");
                assert_eq!(Bf16::store(value), bf16::from_f32(expected).to_bits(), "{bits:#x}");
            }
        }
    }
}
