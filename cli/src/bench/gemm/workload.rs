//! The operands of a grouped GEMM, and the check of its result against sums in `f64`.

use anyhow::{Context, Result};
use tenon::Float;
use tenon::gemm::{self, Layout, Weights};

use crate::bench::experts::{Matrices, Shape, filled, random, rounding, sum_in_parallel};

/// Contiguous groups of `m` rows each.
pub(super) struct Workload<T> {
    shape: Shape,
    m: usize,
    pub(super) offsets: Vec<u32>,
    pub(super) x: Vec<T>,
    pub(super) y: Vec<T>,
}

/// How the kernel rounds partial sums to `f32`, which decides how much error the check allows.
#[derive(Clone, Copy)]
pub(super) enum Sums {
    Rounded,
    /// Towards zero, as tensor cores do, so that errors add up rather than cancel.
    Truncated,
}

impl<T: Float> Workload<T> {
    pub(super) fn new(shape: Shape, m: u32) -> Result<Self> {
        let Shape { groups, n, k } = shape;
        let rows = u32::try_from(groups).ok().and_then(|groups| groups.checked_mul(m));
        let rows = rows.context("offsets count fewer than 2³² rows; lower --m or --groups")?;
        let m = m as usize;
        let x = random("X", [groups, m, k])?;
        let y = filled("Y", [groups, m, n], T::from_f32(f32::NAN))?;
        Ok(Self { shape, m, offsets: (0..=rows).step_by(m).collect(), x, y })
    }

    pub(super) fn multiply(&mut self, weights: Weights<'_, T>) -> Result<()> {
        Ok(gemm::grouped(&self.x, weights, Layout::contiguous(&self.offsets), &mut self.y)?)
    }

    /// Counts the wrong elements in a sample of `y`. The sample is a diagonal of each group's result,
    /// which wraps round until it has crossed every row and every column.
    pub(super) fn count_wrong(&self, w: &Matrices<T>, sums: Sums) -> usize {
        let (Shape { groups, n, k }, m) = (self.shape, self.m);
        sum_in_parallel(groups, &|group| {
            let is_wrong = |i: &usize| {
                let (row, column) = (group * m + (i + group) % m, i % n);
                let (x, w) = (&self.x[row * k..][..k], w.row(group, column));
                !is_product(x, &w, self.y[row * n + column], sums)
            };
            (0..m.max(n)).filter(is_wrong).count()
        })
    }
}

/// Whether `y` is `x · w`, as nearly as a sum in `f32` and one rounding to `T` allow.
fn is_product<T: Float>(x: &[T], w: &[f64], y: T, sums: Sums) -> bool {
    let terms = x.iter().zip(w).map(|(x, w)| f64::from(x.to_f32()) * w);
    let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
    let (rounding, least) = rounding::<T>();
    let drift = match sums {
        Sums::Rounded => 1e-6,
        Sums::Truncated => 1e-5,
    };
    (f64::from(y.to_f32()) - sum).abs() <= f64::abs(sum) * rounding + size * drift + least
}

#[cfg(test)]
mod tests {
    use tenon::bf16;

    use super::*;

    #[test]
    fn the_check_finds_any_wrong_row_or_column() {
        let (m, shape) = (7, Shape { groups: 2, n: 5, k: 40 });
        let w = Matrices::<bf16>::random("W", shape, None).unwrap();
        let mut workload = Workload::new(shape, m).unwrap();
        assert_eq!(workload.count_wrong(&w, Sums::Truncated), 14, "nothing is written yet");
        for line in 0..7usize {
            for is_spoilt in [|i, row| i / 5 == 7 + row, |i, column| i % 5 == column % 5] {
                workload.multiply(w.weights().unwrap()).unwrap();
                assert_eq!(workload.count_wrong(&w, Sums::Truncated), 0);
                let spoilt = workload.y.iter_mut().enumerate().filter(|&(i, _)| is_spoilt(i, line));
                spoilt.for_each(|(_, y)| *y *= bf16::from_f32(1.03));
                assert!(workload.count_wrong(&w, Sums::Truncated) > 0);
            }
        }
    }
}
