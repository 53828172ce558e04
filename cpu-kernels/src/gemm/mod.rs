//! Grouped matrix multiplication: `Y_g = X_g · W_gᵀ` for every group `g`, summed in `f32`.
//!
//! Programs use it as `tenon::gemm`, whose documentation gives the conventions and an example. That
//! re-exports all of this module but [`ext`].

mod block;
pub(crate) mod code;
pub(crate) mod convert;
pub(crate) mod error;
pub mod ext;
mod kernel;
mod layout;
mod panel;
mod prefetch;
mod product;
mod schedule;
mod scratch;
mod strips;
#[cfg(test)]
pub(crate) mod tests;
mod weights;

use std::fmt;

pub use self::error::Error;
use self::error::check_length;
pub use self::layout::Layout;
use self::layout::LayoutExt;
use self::product::Product;
pub(crate) use self::product::{Input, Output};
use self::schedule::Products;
pub(crate) use self::weights::Matrices;
pub use self::weights::{Format, Int4Layout, PackedWeights, QuantisedWeights, Weights};
use crate::rows::SCALE_BLOCK;
use crate::{Float, Fp8};

/// Multiplies each group of rows of `x` by the transpose of that group's weights.
///
/// `x` holds the layout's rows of `k` elements, and `y` as many of `n`. Rows that belong to no
/// group are neither read nor written. Each sum is rounded to `Y` once.
///
/// # Errors
///
/// If the layout contradicts itself or the weights, a slice has the wrong length, or there is no
/// memory to work in. Then `y` is unchanged.
pub fn grouped<T: Float, Y: Float>(
    x: &[T],
    weights: Weights<'_, T>,
    layout: Layout<'_>,
    y: &mut [Y],
) -> Result<(), Error> {
    check_rows(x.len(), &weights.matrices, layout, y.len())?;
    multiply(Input::new(x), &weights.matrices, None, layout, Output::new(y))
}

/// Like [`grouped`], for rows in either variant of FP8, as dispatch gives them: each 128 values of
/// a row, or fewer at its end, have one of `scales`. The rows are not rounded to `T`, which only
/// chooses the kernel.
///
/// ```
/// use tenon::gemm::{self, Layout, Weights};
/// use tenon::{E4m3, bf16};
///
/// let (x, w) = ([1.0, 2.0].map(E4m3::from_f32), [3.0, 4.0].map(E4m3::from_f32));
/// let weights = Weights::<bf16>::fp8(&w, &[0.5f32], 1, 1, 2)?;
/// let mut y = [0.0f32];
/// gemm::grouped_fp8(&x, &[10.0], weights, Layout::contiguous(&[0, 1]), &mut y)?;
/// assert_eq!(y, [55.0]);
/// # Ok::<(), tenon::Error>(())
/// ```
///
/// # Errors
///
/// As for [`grouped`].
pub fn grouped_fp8<T: Float, Y: Float>(
    x: &[impl Fp8],
    scales: &[f32],
    weights: Weights<'_, T>,
    layout: Layout<'_>,
    y: &mut [Y],
) -> Result<(), Error> {
    let rows = check_rows(x.len(), &weights.matrices, layout, y.len())?;
    let blocks = ("⌈k / 128⌉", weights.k().div_ceil(SCALE_BLOCK));
    check_length("scales", scales.len(), &[("rows", rows), blocks])?;
    multiply(fp8_rows(x, scales), &weights.matrices, None, layout, Output::new(y))
}

fn fp8_rows<'a, X: Fp8>(x: &'a [X], scales: &'a [f32]) -> Input<'a> {
    Input::fp8(X::FORMAT, bytemuck::cast_slice(x), scales)
}

/// Checks a layout and the lengths of `x` and `y`, and returns the number of rows.
fn check_rows(x: usize, w: &Matrices<'_>, layout: Layout<'_>, y: usize) -> Result<usize, Error> {
    let rows = layout.check(w.groups)?;
    check_length("x", x, &[("rows", rows), ("k", w.k())])?;
    check_length("y", y, &[("rows", rows), ("n", w.n())])?;
    Ok(rows)
}

/// A grouped GEMM that adds a row of `biases` for each group. The layout has passed its check.
pub(crate) fn multiply(
    x: Input<'_>,
    weights: &Matrices<'_>,
    biases: Option<Input<'_>>,
    layout: Layout<'_>,
    y: Output<'_>,
) -> Result<(), Error> {
    let (n, k) = (weights.n(), weights.k());
    let product = |group| {
        let rows = layout.rows(group);
        (!rows.is_empty()).then(|| Product {
            m: rows.len(),
            w: weights.group(group),
            bias: biases.map(|biases| biases.rows(group..group + 1, n)),
            y: y.part(rows.start * n..rows.end * n),
            x: x.rows(rows, k),
        })
    };
    schedule::run(Products { count: weights.groups, get: &product })
}

/// One multiplication `Y = X · Wᵀ` in a [`batch`].
pub struct Problem<'a>(Product<'a>);

impl fmt::Debug for Problem<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Problem").field("m", &self.0.m).field("weights", &self.0.w).finish()
    }
}

impl<'a> Problem<'a> {
    /// Describes the product of `m` rows and one matrix of weights.
    ///
    /// # Errors
    ///
    /// If `weights` is not exactly one group (see [`Weights::group`]), `x` is not `m × k`, `y` is
    /// not `m × n`, or there is no memory to compute it in.
    pub fn new<T: Float, Y: Float>(
        m: usize,
        x: &'a [T],
        weights: Weights<'a, T>,
        y: &'a mut [Y],
    ) -> Result<Self, Error> {
        if weights.groups() != 1 {
            return Err(Error::new(format!(
                "`weights` has {} groups, but a problem takes 1: choose it with `Weights::group`",
                weights.groups()
            )));
        }
        check_length("x", x.len(), &[("m", m), ("k", weights.k())])?;
        check_length("y", y.len(), &[("m", m), ("n", weights.n())])?;
        let (x, w, y) = (Input::new(x), weights.matrices, Output::new(y));
        let product = Product { m, x, w, bias: None, y };
        scratch::reserve_fallback(schedule::scratch_length(&product))?;
        Ok(Self(product))
    }
}

/// Computes problems of any shapes together, as the adapters of LoRA need.
///
/// ```
/// use tenon::gemm::{self, Problem, Weights};
///
/// let wide = Weights::new(&[1.0f32, 2.0, 3.0], 1, 1, 3)?;
/// let tall = Weights::new(&[4.0f32, 5.0], 1, 2, 1)?;
/// let (mut first, mut second) = ([0.0f32; 1], [0.0f32; 4]);
/// gemm::batch([
///     Problem::new(1, &[1.0, 1.0, 1.0], wide, &mut first)?,
///     Problem::new(2, &[1.0, 10.0], tall, &mut second)?,
/// ]);
/// assert_eq!((first, second), ([6.0], [4.0, 5.0, 40.0, 50.0]));
/// # Ok::<(), tenon::Error>(())
/// ```
pub fn batch<'a>(problems: impl IntoIterator<Item = Problem<'a>>) {
    let compute = |list: &[Product<'_>]| {
        let products = Products { count: list.len(), get: &|index| Some(list[index]) };
        if schedule::run(products).is_err() {
            scratch::with_fallback(|fallback| schedule::run_in(products, fallback));
        }
    };
    let mut products = Vec::new();
    for Problem(product) in problems {
        match products.try_reserve(1) {
            Ok(()) => products.push(product),
            // With no memory for a longer list, the problem is computed by itself.
            Err(_) => compute(&[product]),
        }
    }
    compute(&products);
}
