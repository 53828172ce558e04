//! Grouped matrix multiplication: `Y_g = X_g · W_gᵀ` for every group `g`, summed in `f32`.
//!
//! Programs use it as `tenon::gemm`, whose documentation gives the conventions and an example. That
//! re-exports all of this module but [`ext`].

mod block;
mod error;
pub mod ext;
mod kernel;
mod layout;
mod microkernel;
mod schedule;
mod scratch;
mod simd;
#[cfg(test)]
mod tests;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;

use block::Product;
pub use error::Error;
use error::check_length;
use kernel::Kernel;
pub use layout::Layout;
use layout::LayoutExt;
pub use weights::{PackedWeights, Weights};

use crate::Float;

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
    let (n, k) = (weights.n(), weights.k());
    let rows = layout.check(weights.groups())?;
    check_length("x", x.len(), &[("rows", rows), ("k", k)])?;
    check_length("y", y.len(), &[("rows", rows), ("n", n)])?;

    let (mut products, groups) = (Vec::new(), weights.groups());
    products.try_reserve_exact(groups).map_err(|_| {
        Error::new(format!("no memory for a list of {groups} groups: split the call"))
    })?;
    let (mut rest, mut rest_start) = (y, 0);
    for group in 0..groups {
        let rows = layout.rows(group);
        let y;
        (y, rest) = rest[(rows.start - rest_start) * n..].split_at_mut(rows.len() * n);
        rest_start = rows.end;
        let x = &x[rows.start * k..rows.end * k];
        products.push(Product::new(rows.len(), x, weights.matrix(group), y));
    }
    schedule::run(&products)
}

/// One multiplication `Y = X · Wᵀ` in a [`batch`].
#[derive(Debug)]
pub struct Problem<'a>(Product<'a>);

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
        let product = Product::new(m, x, weights.matrix(0), y);
        scratch::reserve_fallback(schedule::scratch_lines(&product))?;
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
    let compute = |products: &[Product<'_>]| {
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
