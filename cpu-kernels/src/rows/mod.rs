//! What dispatch and combine do to a token's row: FP8 scaling, weighted sums and copies.
//!
//! SIMD is chosen at run time, and results do not depend on the choice: no multiplication is fused
//! with an addition, and every NaN comes out as the positive quiet one. If the lengths of slices
//! differ, a call works on the values that all of them have, and leaves the rest alone.

mod isa;
mod loops;
#[cfg(test)]
mod tests;

pub use crate::copy::copy_past_cache;
use crate::{E4m3, E4m3Fnuz, Float, Fp8, Fp8Format};

/// How many FP8 values share a scale.
pub const SCALE_BLOCK: usize = 128;

/// A form in which rows of `T` can travel: as `T` itself, or as [`E4m3`] or [`E4m3Fnuz`] with
/// scales.
pub trait Encoding<T>: bytemuck::Pod + Send + Sync + EncodingKind {}

impl<T: Float> Encoding<T> for T {}
impl<T: Float> Encoding<T> for E4m3 {}
impl<T: Float> Encoding<T> for E4m3Fnuz {}

/// Tells the [`Encoding`]s apart. Since the `tenon` crate does not re-export this trait, it also
/// seals `Encoding`.
pub trait EncodingKind {
    /// The variant of FP8, if rows travel in that.
    const FORMAT: Option<Fp8Format>;
    /// Whether rows travel as FP8 with scales.
    const FP8: bool = Self::FORMAT.is_some();
}

impl<T: Float> EncodingKind for T {
    const FORMAT: Option<Fp8Format> = None;
}

impl EncodingKind for E4m3 {
    const FORMAT: Option<Fp8Format> = Some(Fp8Format::E4m3);
}

impl EncodingKind for E4m3Fnuz {
    const FORMAT: Option<Fp8Format> = Some(Fp8Format::E4m3Fnuz);
}

/// Turns `row` into FP8 `values`, with one of `scales` for each [`SCALE_BLOCK`] values and one for
/// the rest, so that a number is about its value times its scale.
///
/// A scale is its block's largest magnitude (at least 10⁻⁴) over the variant's
/// [largest number](Fp8Format::largest), rounded up to a power of two if `power_of_two` is set. A
/// block that holds a NaN or an infinity gets such a scale, and so comes back as NaNs.
pub fn quantise<T: Float>(
    row: &[T],
    values: &mut [impl Fp8],
    scales: &mut [f32],
    power_of_two: bool,
) {
    isa::best().quantise(row, values, scales, power_of_two);
}

/// Undoes [`quantise`]: each number of `row` is a value times its block's scale.
pub fn dequantise<T: Float>(values: &[impl Fp8], scales: &[f32], row: &mut [T]) {
    isa::best().dequantise(values, scales, row);
}

/// A row of a [`weighted_sum`].
#[derive(Clone, Copy, Debug)]
pub enum Term<'a, T> {
    /// A row, and what to multiply it by.
    Weighted(&'a [T], f32),
    /// A sum of other rows, not yet rounded.
    Partial(&'a [f32]),
}

impl<T> Term<'_, T> {
    fn len(&self) -> usize {
        match self {
            Self::Weighted(row, _) => row.len(),
            Self::Partial(row) => row.len(),
        }
    }
}

/// Adds `terms` in order, in `f32`, and rounds the sum once into `out`. No terms give zeros.
pub fn weighted_sum<T: Float>(terms: &[Term<'_, T>], out: &mut [T]) {
    isa::best().weighted_sum(terms, out);
}

/// Like [`weighted_sum`], but leaves the sum in `f32`, to be a [`Term::Partial`] of a later sum.
pub fn partial_sum<T: Float>(terms: &[Term<'_, T>], out: &mut [f32]) {
    isa::best().partial_sum(terms, out);
}
