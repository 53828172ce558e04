//! The loops, compiled once for each instruction set.
//!
//! A [`Table`] leaves this module only after the processor has been seen to support the
//! instruction set it was compiled for. That is what makes it sound to call any kernel in one.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use super::arithmetic::{Number, Operation};
use super::loops;
use super::table::Table;
use crate::format::{self, Format};

/// An instruction set. Calling a method is sound on a processor that supports it.
pub(super) trait Isa {
    /// The fastest way to convert `f16` here.
    type F16: Format<Value = f32>;

    unsafe fn accumulate<Out, In, O>(into: &mut [u8], other: &[u8])
    where
        Out: Format,
        In: Format<Value = Out::Value>,
        O: Operation<Out::Value>;

    unsafe fn combine<Out, In, O>(into: &mut [u8], left: &[u8], right: &[u8])
    where
        Out: Format,
        In: Format<Value = Out::Value>,
        O: Operation<Out::Value>;

    unsafe fn divide<F: Format<Value: Number>>(data: &mut [u8], ranks: NonZeroUsize);
}

/// Defines an [`Isa`], and a function that returns its table if this processor can run it.
macro_rules! instruction_set {
    ($name:ident, fn $table:ident, f16: $f16:ty, features: [$($feature:tt),*]) => {
        struct $name;

        impl Isa for $name {
            type F16 = $f16;

            $(#[target_feature(enable = $feature)])*
            unsafe fn accumulate<Out, In, O>(into: &mut [u8], other: &[u8])
            where
                Out: Format,
                In: Format<Value = Out::Value>,
                O: Operation<Out::Value>,
            {
                loops::accumulate::<Out, In, O>(into, other);
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn combine<Out, In, O>(into: &mut [u8], left: &[u8], right: &[u8])
            where
                Out: Format,
                In: Format<Value = Out::Value>,
                O: Operation<Out::Value>,
            {
                loops::combine::<Out, In, O>(into, left, right);
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn divide<F: Format<Value: Number>>(data: &mut [u8], ranks: NonZeroUsize) {
                loops::divide::<F>(data, ranks);
            }
        }

        pub(in crate::reduce) fn $table() -> Option<&'static Table> {
            static TABLE: Table = Table::new::<$name>();
            let detected: &[bool] = &[$(is_x86_feature_detected!($feature)),*];
            (!detected.contains(&false)).then_some(&TABLE)
        }
    };
}

instruction_set!(Portable, fn portable, f16: format::F16, features: []);

/// The kernels of the widest instruction set that this processor has.
#[inline]
pub(super) fn best() -> &'static Table {
    static BEST: LazyLock<&Table> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if let Some(table) = x86::avx512().or_else(x86::avx2) {
            return table;
        }
        portable().expect("the portable kernels need no feature")
    });
    *BEST
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::{__m128i, __m256};
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    use super::*;
    use crate::format::BLOCK;

    instruction_set!(Avx2, fn avx2, f16: F16c, features: ["avx2", "f16c"]);
    instruction_set!(
        Avx512, fn avx512, f16: F16c,
        features: ["avx512f", "avx512bw", "avx512dq", "avx512vl", "f16c"]
    );

    /// `f16`, converted by the F16C instructions. Only instruction sets that have them name it.
    struct F16c;

    impl Format for F16c {
        type Stored = u16;
        type Value = f32;

        const PREFERS_BLOCKS: bool = true;

        #[inline(always)]
        fn load(bits: u16) -> f32 {
            Self::load_block([bits; BLOCK])[0]
        }

        #[inline(always)]
        fn store(value: f32) -> u16 {
            Self::store_block([value; BLOCK])[0]
        }

        #[inline(always)]
        fn load_block(bits: [u16; BLOCK]) -> [f32; BLOCK] {
            let [low, high]: [__m128i; 2] = cast(bits);
            // SAFETY: this type is used only by kernels that require F16C.
            cast(unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] })
        }

        #[inline(always)]
        fn store_block(values: [f32; BLOCK]) -> [u16; BLOCK] {
            const ROUND: i32 = _MM_FROUND_TO_NEAREST_INT;
            let [low, high]: [__m256; 2] = cast(f32::store_block(values));
            // SAFETY: this type is used only by kernels that require F16C.
            cast(unsafe { [_mm256_cvtps_ph::<ROUND>(low), _mm256_cvtps_ph::<ROUND>(high)] })
        }
    }
}
