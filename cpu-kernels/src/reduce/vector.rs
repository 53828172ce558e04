//! A block of `f32` in registers. The compiler does not vectorise a loop that keeps partial results
//! across branches, as a merge does, so each instruction set spells its operations out.

use bytemuck::Pod;

use crate::format::{BLOCK, Bf16, F16, Format, each};

/// The bits of a block of 16-bit floats.
pub(super) type Halves = [u16; BLOCK];

/// [`BLOCK`] values, laid out as an array of `f32`. Conversions give the bits that [`Format`] does.
pub(super) trait Vector: Pod {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, other: Self) -> Self;
    /// Turns every NaN into the positive quiet one.
    fn canonical(self) -> Self;
    /// Whether any value is a NaN, or has a magnitude of `limit` or more.
    fn reaches(self, limit: f32) -> bool;
    fn from_f16(bits: Halves) -> Self;
    fn from_bf16(bits: Halves) -> Self;
    fn to_f16(self) -> Halves;
    fn to_bf16(self) -> Halves;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        bytemuck::cast([value; BLOCK])
    }
}

/// For any processor. Its conversions vectorise only as functions of their own.
impl Vector for [f32; BLOCK] {
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        each(|i| self[i] + other[i])
    }

    #[inline(always)]
    fn times(self, other: Self) -> Self {
        each(|i| self[i] * other[i])
    }

    #[inline(always)]
    fn over(self, other: Self) -> Self {
        each(|i| self[i] / other[i])
    }

    #[inline(never)]
    fn canonical(self) -> Self {
        f32::load_block(f32::store_block(self))
    }

    #[inline(never)]
    fn reaches(self, limit: f32) -> bool {
        !self.iter().fold(true, |below, value| below & (value.abs() < limit))
    }

    #[inline(never)]
    fn from_f16(bits: Halves) -> Self {
        F16::load_block(bits)
    }

    #[inline(never)]
    fn from_bf16(bits: Halves) -> Self {
        Bf16::load_block(bits)
    }

    #[inline(never)]
    fn to_f16(self) -> Halves {
        F16::store_block(self)
    }

    #[inline(never)]
    fn to_bf16(self) -> Halves {
        Bf16::store_block(self)
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::{Pod, Zeroable, cast};

    use super::{Halves, Vector};

    const NAN: f32 = f32::from_bits(0x7fc0_0000);
    const ROUND: i32 = _MM_FROUND_TO_NEAREST_INT;

    /// Implements the methods of [`Vector`] by intrinsics.
    macro_rules! intrinsics {
        ($type:ty: $(fn $name:ident($($argument:tt)*) -> $result:ty $body:block)*) => {
            impl Vector for $type {$(
                #[inline(always)]
                fn $name($($argument)*) -> $result {
                    // SAFETY: only the kernels of the instruction set that has them name the type,
                    // and these intrinsics touch no memory.
                    unsafe { $body }
                }
            )*}
        };
    }

    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub(in crate::reduce) struct Avx512(__m512);

    // SAFETY: it is 16 `f32`, with no padding, and any bits are valid.
    unsafe impl Zeroable for Avx512 {}
    // SAFETY: likewise.
    unsafe impl Pod for Avx512 {}

    intrinsics! {
        Avx512:
        fn plus(self, other: Self) -> Self { Self(_mm512_add_ps(self.0, other.0)) }
        fn times(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) }
        fn over(self, other: Self) -> Self { Self(_mm512_div_ps(self.0, other.0)) }
        fn canonical(self) -> Self {
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0);
            Self(_mm512_mask_mov_ps(self.0, is_nan, _mm512_set1_ps(NAN)))
        }
        fn reaches(self, limit: f32) -> bool {
            _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(_mm512_abs_ps(self.0), _mm512_set1_ps(limit)) != 0
        }
        fn from_f16(bits: Halves) -> Self { Self(_mm512_cvtph_ps(cast(bits))) }
        fn from_bf16(bits: Halves) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(bits)))))
        }
        fn to_f16(self) -> Halves { cast(_mm512_cvtps_ph::<ROUND>(self.canonical().0)) }
        fn to_bf16(self) -> Halves {
            let bits = _mm512_castps_si512(self.canonical().0);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let nudged = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
            cast(_mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(nudged)))
        }
    }

    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C)]
    pub(in crate::reduce) struct Avx2(__m256, __m256);

    /// Evaluates an expression on both halves. A closure would not take on the instruction set.
    macro_rules! both {
        ($($name:ident in $pair:expr),* => $result:expr) => {
            [{ $(let $name = $pair[0];)* $result }, { $(let $name = $pair[1];)* $result }]
        };
    }

    impl Avx2 {
        #[inline(always)]
        fn halves(self) -> [__m256; 2] {
            [self.0, self.1]
        }
    }

    intrinsics! {
        Avx2:
        fn plus(self, other: Self) -> Self {
            cast(both!(a in self.halves(), b in other.halves() => _mm256_add_ps(a, b)))
        }
        fn times(self, other: Self) -> Self {
            cast(both!(a in self.halves(), b in other.halves() => _mm256_mul_ps(a, b)))
        }
        fn over(self, other: Self) -> Self {
            cast(both!(a in self.halves(), b in other.halves() => _mm256_div_ps(a, b)))
        }
        fn canonical(self) -> Self {
            cast(both!(a in self.halves() => {
                _mm256_blendv_ps(a, _mm256_set1_ps(NAN), _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a))
            }))
        }
        fn reaches(self, limit: f32) -> bool {
            let [low, high] = both!(a in self.halves() => {
                let magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.0), a);
                _mm256_cmp_ps::<_CMP_NLT_UQ>(magnitude, _mm256_set1_ps(limit))
            });
            _mm256_movemask_ps(_mm256_or_ps(low, high)) != 0
        }
        fn from_f16(bits: Halves) -> Self {
            cast(both!(a in cast::<_, [__m128i; 2]>(bits) => _mm256_cvtph_ps(a)))
        }
        fn from_bf16(bits: Halves) -> Self {
            cast(both!(a in cast::<_, [__m128i; 2]>(bits) => {
                _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(a))
            }))
        }
        fn to_f16(self) -> Halves {
            cast(both!(a in self.canonical().halves() => _mm256_cvtps_ph::<ROUND>(a)))
        }
        fn to_bf16(self) -> Halves {
            let [low, high] = both!(bits in cast::<_, [__m256i; 2]>(self.canonical()) => {
                let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                let nudge = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
                _mm256_srli_epi32::<16>(_mm256_add_epi32(bits, nudge))
            });
            // Packing interleaves the halves by 64 bits, which the permutation undoes.
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high)))
        }
    }
}
