//! The inner loops, compiled for each instruction set and element type.
//!
//! A [`Kernel`] leaves this module only after the processor has been seen to support the
//! instruction set it was compiled for.

use std::fmt;
use std::sync::LazyLock;

use super::microkernel::{self, Strip};
use super::simd::{LINE, Line, Portable, Simd};
use crate::{DType, Element, Float, bf16, f16};

/// The loops for one element type, in an instruction set that this processor has.
pub struct Kernel {
    name: &'static str,
    pub(super) dtype: DType,
    /// The size of the largest tile, in elements of `Y`.
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// The rows that share a vector.
    pub(super) vector_rows: usize,
    /// The lines that one line of `X` becomes when it is packed.
    pub(super) growth: usize,
    /// The most packed lines of a row that are summed before a tile's lanes are added up.
    pub(super) stretch: usize,
    pack_rows: unsafe fn(&[u8], usize, &mut [Line]),
    /// For strips of 1, 2, ... vectors.
    multiply: &'static [unsafe fn(&Strip)],
    spin: unsafe fn(u32) -> u64,
}

/// The kernel of a [`Simd`], if this processor can run it.
macro_rules! kernel {
    (
        $name:literal, $simd:ty, tile: [$($height:literal),*] x $columns:literal,
        stretch: $stretch:literal, features: [$($feature:tt),*]
    ) => {{
        $(#[target_feature(enable = $feature)])*
        unsafe fn pack_rows(x: &[u8], rows: usize, packed: &mut [Line]) {
            // SAFETY: the caller vouches for the features.
            unsafe { microkernel::pack_rows::<$simd>(x, rows, packed) }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn multiply<const HEIGHT: usize>(strip: &Strip) {
            // SAFETY: the caller vouches for the features and the strip.
            unsafe { microkernel::multiply::<$simd, HEIGHT, $columns>(strip) }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn spin(rounds: u32) -> u64 {
            // SAFETY: the caller vouches for the features.
            unsafe { microkernel::spin::<$simd, CHAINS>(rounds) }
        }

        const HEIGHT: usize = [$($height),*].len();
        /// Enough to hide the latency of a product and a sum that are not fused.
        const CHAINS: usize = if HEIGHT * $columns < 12 { 12 } else { HEIGHT * $columns };
        static KERNEL: Kernel = Kernel {
            name: $name,
            dtype: <$simd as Simd>::Element::DTYPE,
            rows: HEIGHT * <$simd>::ROWS,
            columns: $columns,
            vector_rows: <$simd>::ROWS,
            growth: <$simd>::PARTS * size_of::<<$simd as Simd>::Vector>() / <$simd>::ROWS / LINE,
            stretch: $stretch,
            pack_rows,
            multiply: &[$(multiply::<$height>),*],
            spin,
        };
        let detected: &[bool] = &[$(is_x86_feature_detected!($feature)),*];
        (!detected.contains(&false)).then_some(&KERNEL)
    }};
}

/// The kernels of a generic [`Simd`], for every element type.
macro_rules! kernels {
    ($name:literal, $simd:ident, $($rest:tt)*) => {[
        kernel!($name, $simd<f32>, $($rest)*),
        kernel!($name, $simd<f16>, $($rest)*),
        kernel!($name, $simd<bf16>, $($rest)*),
    ]};
}

/// What this processor can run, fastest first. A tile, a vector of each of its rows of `W` and one
/// vector of `X` must fit in the registers. Where a vector holds one row, a stretch keeps a strip
/// to 18 KiB, which leaves room for `W` to pass through a first-level cache of 32 KiB.
static KERNELS: LazyLock<Vec<&Kernel>> = LazyLock::new(|| {
    let mut all = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        use super::x86::{Avx2, Avx512, Avx512Bf16};
        all.push(kernel!(
            "avx512-bf16", Avx512Bf16, tile: [1, 2, 3, 4] x 6, stretch: 48,
            features: ["avx512f", "avx512bf16"]
        ));
        all.extend(kernels!(
            "avx512", Avx512, tile: [1, 2, 3, 4, 5, 6] x 4, stretch: 48, features: ["avx512f"]
        ));
        all.extend(kernels!(
            "avx2", Avx2, tile: [1, 2, 3, 4] x 3, stretch: 72, features: ["avx2", "fma", "f16c"]
        ));
    }
    all.extend(kernels!("portable", Portable, tile: [1, 2, 3, 4] x 2, stretch: 72, features: []));
    all.into_iter().flatten().collect()
});

impl Kernel {
    /// The kernels for `T` that this processor can run, fastest first.
    pub fn available<T: Float>() -> impl Iterator<Item = &'static Self> {
        KERNELS.iter().copied().filter(|kernel| kernel.dtype == T::DTYPE)
    }

    /// The kernel that is used for `T`.
    pub fn best<T: Float>() -> &'static Self {
        Self::available::<T>().next().expect("the portable kernels need no feature")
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

    /// Packs `x`, which is `rows` rows, for one strip.
    pub(super) fn pack_rows(&self, x: &[u8], rows: usize, packed: &mut [Line]) {
        // SAFETY: the processor has this kernel's instructions.
        unsafe { (self.pack_rows)(x, rows, packed) }
    }

    /// Adds a strip's products to its sums.
    ///
    /// # Safety
    ///
    /// The strip's pointers are valid for its sizes, and its columns fit in its sums.
    pub(super) unsafe fn multiply(&self, strip: &Strip) {
        // SAFETY: the processor has this kernel's instructions, and the caller vouches for the
        // rest.
        unsafe { self.multiply[strip.rows / self.vector_rows - 1](strip) }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {}", self.name, self.dtype)
    }
}
