//! The instruction sets that loops are compiled for, and the choice among them.
//!
//! A table of kernels is handed out only after the processor has been seen to support the
//! instruction set it was compiled for. That is what makes it sound to call any kernel in one.

/// Compiles a module's loops for each instruction set.
///
/// `$compile!(f16: Format, features: [..])` is the `$table` of one of them. This defines
/// `portable`, `avx2` and `avx512`, which return theirs if this processor can run it, and `best`.
macro_rules! instruction_sets {
    ($compile:ident -> $table:ty) => {
        $crate::isa::instruction_sets!(
            @one $compile, $table, fn portable, $crate::format::F16, []
        );
        #[cfg(target_arch = "x86_64")]
        $crate::isa::instruction_sets!(
            @one $compile, $table, fn avx2, $crate::isa::x86::F16c, ["avx2", "f16c"]
        );
        #[cfg(target_arch = "x86_64")]
        $crate::isa::instruction_sets!(
            @one $compile, $table, fn avx512, $crate::isa::x86::F16c,
            ["avx512f", "avx512bw", "avx512dq", "avx512vl", "f16c"]
        );

        /// The kernels of the widest instruction set that this processor has.
        #[inline]
        pub(super) fn best() -> &'static $table {
            static BEST: std::sync::LazyLock<&$table> = std::sync::LazyLock::new(|| {
                #[cfg(target_arch = "x86_64")]
                if let Some(table) = avx512().or_else(avx2) {
                    return table;
                }
                portable().expect("the portable kernels need no feature")
            });
            *BEST
        }
    };
    (@one $compile:ident, $table:ty, fn $name:ident, $f16:ty, [$($feature:tt),*]) => {
        pub(super) fn $name() -> Option<&'static $table> {
            static TABLE: $table = $compile!(f16: $f16, features: [$($feature),*]);
            let detected: &[bool] = &[$(is_x86_feature_detected!($feature)),*];
            (!detected.contains(&false)).then_some(&TABLE)
        }
    };
}

pub(crate) use instruction_sets;

/// Defines a test for each instruction set, which passes `$check` its table from the module `isa`.
#[cfg(test)]
macro_rules! test_each_set {
    ($check:ident) => {
        #[test]
        fn portable_kernels_match_the_reference() {
            $check(isa::portable().unwrap());
        }

        #[test]
        #[cfg(target_arch = "x86_64")]
        fn avx2_kernels_match_the_reference() {
            $check(isa::avx2().expect("this processor lacks AVX2"));
        }

        #[test]
        #[cfg(target_arch = "x86_64")]
        #[ignore = "needs AVX-512"]
        fn avx512_kernels_match_the_reference() {
            $check(isa::avx512().expect("this processor lacks AVX-512"));
        }
    };
}

#[cfg(test)]
pub(crate) use test_each_set;

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86 {
    use std::arch::x86_64::{
        __m128i, __m256, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph,
    };

    use bytemuck::cast;

    use crate::format::{BLOCK, Format};

    /// `f16`, converted by the F16C instructions. Only instruction sets that have them name it.
    pub(crate) struct F16c;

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
