//! The inner loops, compiled for each instruction set and each code of weights.
//!
//! A [`Kernel`] leaves this module only after the processor has been seen to support the
//! instruction set it was compiled for.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod microkernel;
mod portable;
mod simd;

use std::fmt;
use std::sync::LazyLock;

use self::microkernel::{Stored, WIDTH};
pub(super) use self::microkernel::{Strip, TURN};
use self::portable::Portable;
use self::simd::{Simd, Transpose};
use super::code::Code;
use super::panel::{PANEL, Words};
use super::prefetch::Prefetch;
use crate::Float;

/// Adds a strip's products to its sums. The strip's pointers must be valid for its sizes.
pub(super) type Multiply = unsafe fn(&Strip, &mut Prefetch);

/// The loops of an instruction set that this processor has.
pub struct Kernel {
    name: &'static str,
    /// What the lanes of its operands hold.
    pub(super) operand: Code,
    /// The columns in a tile of `widened`.
    pub(super) columns: usize,
    /// Multiply widened weights, by strips of 1, 2, ... rows.
    pub(super) widened: &'static [Multiply],
    /// How often such a strip ticks the cursor in a [`TURN`].
    pub(super) ticks: usize,
    /// For each of [`Code::OF_WEIGHTS`], unless it cannot be widened to `operand`.
    decoders: [Option<Decoder>; 7],
    pub(super) gain: fn(Code) -> f32,
    /// Fills a panel from rows at a stride. All that it reads must be valid.
    pub(super) transpose: unsafe fn(*const u8, usize, &mut [Words], &mut Prefetch),
    /// The length of that panel must be a multiple of this.
    pub(super) transposed_words: usize,
    spin: unsafe fn(u32) -> u64,
}

/// The loops that read weights of one code.
#[derive(Clone, Copy)]
pub(super) struct Decoder {
    /// Widen as they multiply, by strips of 1, 2, 3 and 4 rows. Each has the columns in its tile.
    pub(super) direct: [(Multiply, usize); 4],
    /// Multiplies [`FIRST_STRIP`] rows in the same way, and keeps the widened weights.
    pub(super) keeping: Multiply,
}

/// The rows of the strip that widens weights for the others. Four leave enough registers for that.
pub(super) const FIRST_STRIP: usize = 4;

/// The kernel of a [`Simd`], if this processor can run it.
macro_rules! kernel {
    (
        $name:literal, $simd:ty, heights: [$($height:literal),*], codes: [$($code:ident),*],
        transpose: $transpose:ty, features: [$($feature:tt),*]
    ) => {{
        /// The parts of a tile of one or two rows. Each vector of sums is a chain of dependent
        /// additions, and more chains hide more of their latency.
        const PARTS: usize = if PANEL > WIDTH * <$simd>::LANES { 2 } else { 1 };

        $(#[target_feature(enable = $feature)])*
        unsafe fn direct<const CODE: usize, const HEIGHT: usize, const PARTS: usize>(
            strip: &Strip,
            prefetch: &mut Prefetch,
        ) {
            // SAFETY: the caller vouches for the features and the strip.
            unsafe { microkernel::multiply::<$simd, Stored<CODE, false>, HEIGHT, PARTS>(strip, prefetch) }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn keeping<const CODE: usize>(strip: &Strip, prefetch: &mut Prefetch) {
            // SAFETY: the caller vouches for the features and the strip.
            unsafe { microkernel::multiply::<$simd, Stored<CODE, true>, FIRST_STRIP, 1>(strip, prefetch) }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn widened<const HEIGHT: usize>(strip: &Strip, prefetch: &mut Prefetch) {
            // SAFETY: the caller vouches for the features and the strip.
            unsafe { microkernel::repeat::<$simd, HEIGHT>(strip, prefetch) }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn transpose(rows: *const u8, stride: usize, to: &mut [Words], prefetch: &mut Prefetch) {
            // SAFETY: the caller vouches for the features and the rows.
            unsafe { microkernel::transpose::<$transpose>(rows, stride, to, prefetch) }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn spin(rounds: u32) -> u64 {
            // SAFETY: the caller vouches for the features.
            unsafe { microkernel::spin::<$simd, { [$($height),*].len() * WIDTH }>(rounds) }
        }

        const fn decoder<const CODE: usize>() -> Decoder {
            let columns = WIDTH * <$simd>::LANES;
            let direct: [(Multiply, usize); 4] = [
                (direct::<CODE, 1, PARTS>, PARTS * columns),
                (direct::<CODE, 2, PARTS>, PARTS * columns),
                (direct::<CODE, 3, 1>, columns),
                (direct::<CODE, 4, 1>, columns),
            ];
            Decoder { direct, keeping: keeping::<CODE> }
        }

        static KERNEL: Kernel = Kernel {
            name: $name,
            operand: <$simd>::OPERAND,
            columns: WIDTH * <$simd>::LANES,
            widened: &[$(widened::<$height>),*],
            ticks: if microkernel::ticks_each_word::<$simd>() { TURN } else { 1 },
            decoders: {
                let mut all = [None; Code::OF_WEIGHTS.len()];
                $(all[Code::$code as usize] = Some(decoder::<{ Code::$code as usize }>());)*
                all
            },
            gain: <$simd>::gain,
            transpose,
            transposed_words: <$transpose>::WORDS,
            spin,
        };
        let detected: &[bool] = &[$(is_x86_feature_detected!($feature)),*];
        (!detected.contains(&false)).then_some(&KERNEL)
    }};
}

/// What this processor can run, fastest first. The tallest tile, its two vectors of `W` and one of
/// `X` must fit in the registers.
static KERNELS: LazyLock<Vec<&Kernel>> = LazyLock::new(|| {
    let mut all = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        use self::avx2::Avx2;
        use self::avx512::{Avx512, Avx512Bf16};
        all.push(kernel!(
            "avx512-bf16", Avx512Bf16, heights: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12],
            codes: [Bf16, E4m3, I8, U4, E2m1],
            transpose: Avx512, features: ["avx512f", "avx512bw", "avx512bf16"]
        ));
        all.push(kernel!(
            "avx512", Avx512, heights: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12],
            codes: [F32, F16, Bf16, E4m3, I8, U4, E2m1],
            transpose: Avx512, features: ["avx512f", "avx512bw"]
        ));
        all.push(kernel!(
            "avx2", Avx2, heights: [1, 2, 3, 4, 5, 6], codes: [F32, F16, Bf16, E4m3, I8, U4, E2m1],
            transpose: Avx2, features: ["avx2", "fma", "f16c"]
        ));
    }
    all.push(kernel!(
        "portable", Portable, heights: [1, 2, 3, 4, 5, 6],
        codes: [F32, F16, Bf16, E4m3, I8, U4, E2m1], transpose: Portable, features: []
    ));
    all.into_iter().flatten().collect()
});

impl Kernel {
    /// The kernels for rows of `T` that this processor can run, fastest first.
    pub fn available<T: Float>() -> impl Iterator<Item = &'static Self> {
        KERNELS.iter().copied().filter(|kernel| kernel.takes(Code::of::<T>()))
    }

    /// The kernel that is used for rows of `T`.
    pub fn best<T: Float>() -> &'static Self {
        Self::available::<T>().next().expect("the portable kernel needs no feature")
    }

    /// The name of the instruction set.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Runs this kernel's multiply-add instruction in a bare loop, to find the processor's
    /// ceiling. Returns the floating-point operations done.
    pub fn spin(&self, rounds: u32) -> u64 {
        // SAFETY: the processor has this kernel's instructions.
        unsafe { (self.spin)(rounds) }
    }

    /// Whether numbers of `code`, one of [`Code::OF_WEIGHTS`], widen exactly to its operands.
    pub(super) fn takes(&self, code: Code) -> bool {
        self.decoders[code as usize].is_some()
    }

    pub(super) fn decoder(&self, code: Code) -> &Decoder {
        self.decoders[code as usize].as_ref().expect("the kernel was chosen for these weights")
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
