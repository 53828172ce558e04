//! The ways in which the numbers of a matrix are stored.

use crate::{DType, Float, Fp8Format};

/// How one number is stored. Two of four bits share a byte, the first in its low half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    F32,
    F16,
    Bf16,
    /// FP8.
    E4m3,
    I8,
    /// int4, as an unsigned number from which a zero point is subtracted.
    U4,
    /// The values of MXFP4: a sign, and an index into [`E2M1`].
    E2m1,
    /// The scales of MXFP4: 2 to the power of the byte less 127, or NaN for 255.
    E8m0,
    /// The zero points of int4.
    U8,
    /// The other variant of FP8, which only rows can have.
    E4m3Fnuz,
}

/// The magnitudes of [`Code::E2m1`].
pub(super) const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The zero point of int4 weights that have none of their own.
pub(super) const MIDDLE: u8 = 8;

impl Code {
    /// The codes that weights can have, indexed by their discriminants.
    pub(super) const OF_WEIGHTS: [Self; 7] =
        [Self::F32, Self::F16, Self::Bf16, Self::E4m3, Self::I8, Self::U4, Self::E2m1];

    pub(crate) const fn of<T: Float>() -> Self {
        match T::DTYPE {
            DType::F16 => Self::F16,
            DType::Bf16 => Self::Bf16,
            _ => Self::F32,
        }
    }

    pub(super) const fn of_fp8(format: Fp8Format) -> Self {
        match format {
            Fp8Format::E4m3 => Self::E4m3,
            Fp8Format::E4m3Fnuz => Self::E4m3Fnuz,
        }
    }

    pub(super) const fn is_fp8(self) -> bool {
        matches!(self, Self::E4m3 | Self::E4m3Fnuz)
    }

    #[inline(always)]
    pub(super) const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::E4m3 | Self::E4m3Fnuz | Self::I8 | Self::E8m0 | Self::U8 => 8,
            Self::U4 | Self::E2m1 => 4,
        }
    }

    /// The numbers in a word of 32 bits.
    #[inline(always)]
    pub(super) const fn per_word(self) -> usize {
        32 / self.bits()
    }

    /// The bytes that `count` numbers take.
    #[inline(always)]
    pub(crate) const fn bytes(self, count: usize) -> usize {
        match self.bits() {
            4 => count.div_ceil(2),
            bits => count * (bits / 8),
        }
    }
}

/// The value of a [`Code::E8m0`].
#[inline(always)]
pub(super) fn e8m0(byte: u8) -> f32 {
    // An `f32` with this exponent would be zero or infinite. The top bit of its mantissa makes it
    // 2⁻¹²⁷ or NaN instead.
    let mantissa = if byte == 0 || byte == u8::MAX { 1 << 22 } else { 0 };
    f32::from_bits(u32::from(byte) << 23 | mantissa)
}
