//! The operands of a grouped GEMM, and the check of its result against sums in `f64`.

use anyhow::{Context, Result};
use tenon::gemm::{self, Layout, Weights};
use tenon::{E4m3, Float};
use tenon_cpu_kernels::rows::{SCALE_BLOCK, quantise};

use crate::bench::experts::{Matrices, Shape, filled, random, rounding, sum_in_parallel};

/// Contiguous groups of `m` rows each.
pub(super) struct Workload<T> {
    shape: Shape,
    m: usize,
    pub(super) offsets: Vec<u32>,
    pub(super) x: Rows<T>,
    pub(super) y: Vec<T>,
}

pub(super) enum Rows<T> {
    Plain(Vec<T>),
    Fp8 { values: Vec<E4m3>, scales: Vec<f32> },
}

impl<T: Float> Rows<T> {
    fn random(shape @ [groups, m, k]: [usize; 3], in_fp8: bool) -> Result<Self> {
        let x = random("X", shape)?;
        if !in_fp8 {
            return Ok(Self::Plain(x));
        }
        let blocks = k.div_ceil(SCALE_BLOCK);
        let mut values = filled("X", shape, E4m3::default())?;
        let mut scales = filled("the scales of X", [groups, m, blocks], 0.0)?;
        let rows = x.chunks(k).zip(values.chunks_mut(k)).zip(scales.chunks_mut(blocks));
        rows.for_each(|((row, values), scales)| quantise(row, values, scales, false));
        Ok(Self::Fp8 { values, scales })
    }

    /// One row of `k` values, dequantised.
    fn row(&self, row: usize, k: usize) -> Vec<f64> {
        match self {
            Self::Plain(x) => x[row * k..][..k].iter().map(|x| x.to_f32().into()).collect(),
            Self::Fp8 { values, scales } => {
                let scale = |i| f64::from(scales[row * k.div_ceil(SCALE_BLOCK) + i / SCALE_BLOCK]);
                (0..k).map(|i| f64::from(values[row * k + i].to_f32()) * scale(i)).collect()
            }
        }
    }
}

/// How the kernel rounds partial sums to `f32`, which decides how much error the check allows.
#[derive(Clone, Copy)]
pub(super) enum Sums {
    Rounded,
    /// Towards zero, as tensor cores do, so that errors add up rather than cancel.
    Truncated,
    /// The same, and to fewer bits, as tensor cores may when they multiply in FP8.
    Narrow,
}

impl<T: Float> Workload<T> {
    pub(super) fn new(shape: Shape, m: u32, fp8_rows: bool) -> Result<Self> {
        let Shape { groups, n, k } = shape;
        let rows = u32::try_from(groups).ok().and_then(|groups| groups.checked_mul(m));
        let rows = rows.context("offsets count fewer than 2³² rows; lower --m or --groups")?;
        let m = m as usize;
        let x = Rows::random([groups, m, k], fp8_rows)?;
        let y = filled("Y", [groups, m, n], T::from_f32(f32::NAN))?;
        Ok(Self { shape, m, offsets: (0..=rows).step_by(m).collect(), x, y })
    }

    pub(super) fn multiply(&mut self, weights: Weights<'_, T>) -> Result<()> {
        let (layout, y) = (Layout::contiguous(&self.offsets), &mut self.y);
        Ok(match &self.x {
            Rows::Plain(x) => gemm::grouped(x, weights, layout, y),
            Rows::Fp8 { values, scales } => gemm::grouped_fp8(values, scales, weights, layout, y),
        }?)
    }

    /// Counts the wrong elements in a sample of `y`. The sample is a diagonal of each group's result,
    /// which wraps round until it has crossed every row and every column.
    pub(super) fn count_wrong(&self, w: &Matrices<T>, sums: Sums) -> usize {
        let (Shape { groups, n, k }, m) = (self.shape, self.m);
        sum_in_parallel(groups, &|group| {
            let is_wrong = |i: &usize| {
                let (row, column) = (group * m + (i + group) % m, i % n);
                let (x, w) = (self.x.row(row, k), w.row(group, column));
                !is_product(&x, &w, self.y[row * n + column], sums)
            };
            (0..m.max(n)).filter(is_wrong).count()
        })
    }
}

/// Whether `y` is `x · w`, as nearly as a sum in `f32` and one rounding to `T` allow.
fn is_product<T: Float>(x: &[f64], w: &[f64], y: T, sums: Sums) -> bool {
    let terms = x.iter().zip(w).map(|(x, w)| x * w);
    let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
    let (rounding, least) = rounding::<T>();
    let drift = match sums {
        Sums::Rounded => 1e-6,
        Sums::Truncated => 1e-5,
        Sums::Narrow => 1e-4,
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
        let mut workload = Workload::new(shape, m, false).unwrap();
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
