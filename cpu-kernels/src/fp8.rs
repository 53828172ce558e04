//! Floats of eight bits. Conversions are free of branches, so that loops over them vectorise.
//!
//! The same byte is a different number in each variant, so each variant is a type of its own.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::format::round_off;

/// A variant of FP8. Both have 4 bits of exponent and 3 of mantissa, and no infinities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8Format {
    /// That of [`E4m3`]. It displays as `e4m3fn`.
    E4m3,
    /// That of [`E4m3Fnuz`]. It displays as `e4m3fnuz`.
    E4m3Fnuz,
}

const SIGN: u32 = 0x80;
const LEAST_NORMAL: u32 = 0x08;
/// How many more mantissa bits an `f32` has.
const SHIFT: u32 = 20;

impl Fp8Format {
    /// The largest number: 448 or 240.
    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.decode(self.largest_bits())
    }

    #[inline(always)]
    const fn largest_bits(self) -> u8 {
        match self {
            Self::E4m3 => E4m3::MAX.0,
            Self::E4m3Fnuz => E4m3Fnuz::MAX.0,
        }
    }

    /// The difference of the exponent biases, in the place of an `f32`'s exponent.
    #[inline(always)]
    const fn rebias(self) -> u32 {
        match self {
            Self::E4m3 => (127 - 7) << 23,
            Self::E4m3Fnuz => (127 - 8) << 23,
        }
    }

    /// An `f32` whose last bit is worth as much as a subnormal's is here. Added to a small number,
    /// it leaves that number's bits, correctly rounded, in the mantissa.
    #[inline(always)]
    const fn subnormal_anchor(self) -> f32 {
        f32::from_bits(self.rebias() + ((SHIFT + 1) << 23))
    }

    /// The bits of the nearest number, with ties to even. Large numbers saturate.
    #[inline(always)]
    pub(crate) fn encode(self, value: f32) -> u8 {
        let (sign, magnitude) = (value.to_bits() >> 24 & SIGN, value.abs().to_bits());
        let anchor = self.subnormal_anchor();
        let subnormal = (value.abs() + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let normal = round_off(magnitude.wrapping_sub(self.rebias()), SHIFT);
        let is_subnormal = magnitude < (LEAST_NORMAL << SHIFT) + self.rebias();
        let unsigned =
            if is_subnormal { subnormal } else { normal.min(self.largest_bits().into()) };
        let (number, nan) = match self {
            Self::E4m3 => (sign | unsigned, 0x7f),
            Self::E4m3Fnuz => (if unsigned == 0 { 0 } else { sign | unsigned }, SIGN),
        };
        (if value.is_nan() { nan } else { number }) as u8
    }

    /// The number that has these `bits`.
    #[inline(always)]
    pub(crate) fn decode(self, bits: u8) -> f32 {
        let (sign, magnitude) = (u32::from(bits) & SIGN, u32::from(bits) & !SIGN);
        let anchor = self.subnormal_anchor();
        let subnormal = (f32::from_bits(anchor.to_bits() | magnitude) - anchor).to_bits();
        let normal = (magnitude << SHIFT).wrapping_add(self.rebias());
        let number = sign << 24 | if magnitude < LEAST_NORMAL { subnormal } else { normal };
        let is_nan = match self {
            Self::E4m3 => magnitude == 0x7f,
            Self::E4m3Fnuz => u32::from(bits) == SIGN,
        };
        if is_nan { f32::NAN } else { f32::from_bits(number) }
    }
}

impl fmt::Display for Fp8Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::E4m3 => "e4m3fn",
            Self::E4m3Fnuz => "e4m3fnuz",
        })
    }
}

/// An FP8 number of either variant: [`E4m3`] or [`E4m3Fnuz`]. Only Tenon implements it.
pub trait Fp8: Pod + Send + Sync + sealed::Sealed {
    /// Its variant.
    const FORMAT: Fp8Format;

    /// The nearest number, with ties to even. Large numbers saturate, and NaN stays NaN.
    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        bytemuck::cast(Self::FORMAT.encode(value))
    }

    /// The same number.
    #[inline(always)]
    fn to_f32(self) -> f32 {
        Self::FORMAT.decode(bytemuck::cast(self))
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::E4m3 {}
    impl Sealed for super::E4m3Fnuz {}
}

/// An FP8 number with 4 bits of exponent and 3 of mantissa: PyTorch's `float8_e4m3fn`.
///
/// It has no infinities, and its largest magnitude is 448. `==` compares bits.
///
/// ```
/// use tenon::E4m3;
///
/// assert_eq!(E4m3::from_f32(3.1).to_f32(), 3.0);
/// assert_eq!(E4m3::from_f32(1000.0), E4m3::MAX);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct E4m3(pub u8);

impl E4m3 {
    /// 448.
    pub const MAX: Self = Self(0x7e);

    /// The nearest number, with ties to even. Anything beyond ±448 saturates, and NaN stays NaN.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        Self(Self::FORMAT.encode(value))
    }

    /// The same number.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        Self::FORMAT.decode(self.0)
    }
}

impl Fp8 for E4m3 {
    const FORMAT: Fp8Format = Fp8Format::E4m3;
}

/// The variant of FP8 that AMD's gfx942 multiplies: PyTorch's `float8_e4m3fnuz`.
///
/// Its exponent's bias is one more than that of [`E4m3`], and its largest magnitude is 240. It has
/// no negative zero: those bits, `0x80`, are its only NaN. `==` compares bits.
///
/// ```
/// use tenon::{E4m3, E4m3Fnuz};
///
/// assert_eq!(E4m3Fnuz::from_f32(1000.0).to_f32(), 240.0);
/// assert_eq!((E4m3Fnuz(0x40).to_f32(), E4m3(0x40).to_f32()), (1.0, 2.0));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct E4m3Fnuz(pub u8);

impl E4m3Fnuz {
    /// 240.
    pub const MAX: Self = Self(0x7f);

    /// The nearest number, with ties to even. Anything beyond ±240 saturates, and NaN stays NaN.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        Self(Self::FORMAT.encode(value))
    }

    /// The same number.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        Self::FORMAT.decode(self.0)
    }
}

impl Fp8 for E4m3Fnuz {
    const FORMAT: Fp8Format = Fp8Format::E4m3Fnuz;
}

#[cfg(test)]
mod tests {
    use super::{E4m3, E4m3Fnuz, Fp8Format};

    const FORMATS: [Fp8Format; 2] = [Fp8Format::E4m3, Fp8Format::E4m3Fnuz];

    /// The value of a sign, 4 bits of exponent and 3 of mantissa.
    fn value_of_fields(bits: u8, bias: i32) -> f32 {
        let (exponent, mantissa) = (i32::from(bits >> 3 & 15), f32::from(bits & 7) / 8.0);
        let leading = if exponent == 0 { 0.0 } else { 1.0 };
        let sign = if bits & 0x80 == 0 { 1.0 } else { -1.0 };
        sign * (leading + mantissa) * 2f32.powi(exponent.max(1) - bias)
    }

    #[test]
    fn every_e4m3_has_the_value_that_its_fields_say() {
        for bits in (0..=u8::MAX).filter(|bits| bits & 0x7f != 0x7f) {
            let value = value_of_fields(bits, 7);
            assert_eq!(E4m3(bits).to_f32().to_bits(), value.to_bits());
            assert_eq!(E4m3::from_f32(value), E4m3(bits));
        }
        assert!(E4m3(0x7f).to_f32().is_nan() && E4m3(0xff).to_f32().is_nan());
    }

    #[test]
    fn every_fnuz_has_the_value_that_its_fields_say() {
        for bits in (0..=u8::MAX).filter(|&bits| bits != 0x80) {
            let value = value_of_fields(bits, 8);
            assert_eq!(E4m3Fnuz(bits).to_f32().to_bits(), value.to_bits());
            assert_eq!(E4m3Fnuz::from_f32(value), E4m3Fnuz(bits));
        }
        assert!(E4m3Fnuz(0x80).to_f32().is_nan());
        assert_eq!(E4m3Fnuz(1).to_f32(), 2f32.powi(-10));
    }

    #[test]
    fn a_negative_number_that_rounds_to_zero_is_no_nan_in_fnuz() {
        for tiny in [-0.0, -f32::from_bits(1), -f32::MIN_POSITIVE, -2f32.powi(-11)] {
            assert_eq!(E4m3Fnuz::from_f32(tiny), E4m3Fnuz(0));
        }
        assert_eq!(E4m3Fnuz::from_f32(-2f32.powi(-11).next_up()), E4m3Fnuz(0x81));
    }

    #[test]
    fn rounding_is_to_nearest_even_on_both_sides_of_every_tie() {
        for format in FORMATS {
            for (low, high) in (0..format.largest_bits()).map(|bits| (bits, bits + 1)) {
                let tie = format.decode(low).midpoint(format.decode(high));
                assert_eq!(format.encode(tie.next_down()), low);
                assert_eq!(format.encode(tie), if low % 2 == 0 { low } else { high });
                assert_eq!(format.encode(tie.next_up()), high);
            }
        }
    }

    #[test]
    fn large_numbers_saturate_and_nan_stays_nan() {
        for (format, largest) in FORMATS.into_iter().zip([448.0, 240.0]) {
            assert_eq!(format.largest(), largest);
            for large in [largest + 1.0, largest + 32.0, f32::MAX, f32::INFINITY] {
                assert_eq!(format.decode(format.encode(large)), largest);
                assert_eq!(format.decode(format.encode(-large)), -largest);
            }
            assert!(format.decode(format.encode(-f32::NAN)).is_nan());
        }
    }
}
