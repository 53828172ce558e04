//! Floats of eight bits. Conversions are free of branches, so that loops over them vectorise.

use bytemuck::{Pod, Zeroable};

use crate::format::round_off;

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

    const SIGN: u32 = 0x80;
    const NAN: u32 = 0x7f;
    const LEAST_NORMAL: u32 = 0x08;
    /// How many more mantissa bits an `f32` has.
    const SHIFT: u32 = 20;
    /// The difference of the exponent biases, in the place of an `f32`'s exponent.
    const REBIAS: u32 = (127 - 7) << 23;
    /// An `f32` whose last bit is worth 2⁻⁹, as a subnormal's is here. Added to a small number, it
    /// leaves that number's bits, correctly rounded, in the mantissa.
    const SUBNORMAL_ANCHOR: f32 = 16384.0;

    /// The nearest number, with ties to even. Anything beyond ±448 saturates, and NaN stays NaN.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        let (sign, magnitude) = (value.to_bits() >> 24 & Self::SIGN, value.abs().to_bits());
        let anchored = value.abs() + Self::SUBNORMAL_ANCHOR;
        let subnormal = anchored.to_bits().wrapping_sub(Self::SUBNORMAL_ANCHOR.to_bits());
        let normal = round_off(magnitude.wrapping_sub(Self::REBIAS), Self::SHIFT);
        let is_subnormal = magnitude < (Self::LEAST_NORMAL << Self::SHIFT) + Self::REBIAS;
        let number = sign | if is_subnormal { subnormal } else { normal.min(Self::MAX.0.into()) };
        Self((if value.is_nan() { Self::NAN } else { number }) as u8)
    }

    /// The same number.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        let (sign, magnitude) = (u32::from(self.0) & Self::SIGN, u32::from(self.0) & !Self::SIGN);
        let anchored = f32::from_bits(Self::SUBNORMAL_ANCHOR.to_bits() | magnitude);
        let subnormal = (anchored - Self::SUBNORMAL_ANCHOR).to_bits();
        let normal = (magnitude << Self::SHIFT).wrapping_add(Self::REBIAS);
        let number = sign << 24 | if magnitude < Self::LEAST_NORMAL { subnormal } else { normal };
        if magnitude == Self::NAN { f32::NAN } else { f32::from_bits(number) }
    }
}

#[cfg(test)]
mod tests {
    use super::E4m3;

    #[test]
    fn every_number_has_the_value_that_its_fields_say() {
        for bits in 0..=E4m3::MAX.0 {
            let (exponent, mantissa) = (i32::from(bits >> 3), f32::from(bits & 7) / 8.0);
            let leading = if exponent == 0 { 0.0 } else { 1.0 };
            let value = (leading + mantissa) * 2f32.powi(exponent.max(1) - 7);
            for (number, value) in [(E4m3(bits), value), (E4m3(bits | 0x80), -value)] {
                assert_eq!(number.to_f32().to_bits(), value.to_bits());
                assert_eq!(E4m3::from_f32(value), number);
            }
        }
    }

    #[test]
    fn rounding_is_to_nearest_even_on_both_sides_of_every_tie() {
        for (low, high) in (0..E4m3::MAX.0).map(|bits| (E4m3(bits), E4m3(bits + 1))) {
            let tie = low.to_f32().midpoint(high.to_f32());
            assert_eq!(E4m3::from_f32(tie.next_down()), low);
            assert_eq!(E4m3::from_f32(tie), if low.0 % 2 == 0 { low } else { high });
            assert_eq!(E4m3::from_f32(tie.next_up()), high);
        }
    }

    #[test]
    fn large_numbers_saturate_and_nan_stays_nan() {
        for large in [449.0, 480.0, f32::MAX, f32::INFINITY] {
            assert_eq!(E4m3::from_f32(large).to_f32(), 448.0);
            assert_eq!(E4m3::from_f32(-large).to_f32(), -448.0);
        }
        assert!(E4m3::from_f32(-f32::NAN).to_f32().is_nan() && E4m3(0xff).to_f32().is_nan());
    }
}
