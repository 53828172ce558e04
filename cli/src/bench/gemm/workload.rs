//! The operands, and the check of the result.

use anyhow::{Context, Result};
use rayon::prelude::*;
use tenon::gemm::{self, Layout, Weights};
use tenon::{DType, Float};

/// The size of the weights.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) groups: usize,
    pub(super) n: usize,
    pub(super) k: usize,
}

/// Contiguous groups of `m` rows each.
pub(super) struct Workload<T> {
    shape: Shape,
    m: usize,
    pub(super) offsets: Vec<u32>,
    pub(super) x: Vec<T>,
    pub(super) y: Vec<T>,
}

/// How partial sums are cut to `f32`.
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

    /// Checks a diagonal of each group, wrapped round until it has met every row and column.
    pub(super) fn count_wrong(&self, w: &[T], sums: Sums) -> usize {
        let (Shape { groups, n, k }, m) = (self.shape, self.m);
        let wrong_in = |group| {
            let is_wrong = |i: &usize| {
                let (row, column) = (group * m + (i + group) % m, i % n);
                let (x, w) = (&self.x[row * k..][..k], &w[(group * n + column) * k..][..k]);
                !is_product(x, w, self.y[row * n + column], sums)
            };
            (0..m.max(n)).filter(is_wrong).count()
        };
        (0..groups).into_par_iter().map(wrong_in).sum()
    }
}

/// Whether `y` is `x · w`, as nearly as a sum in `f32` and one rounding to `T` allow.
fn is_product<T: Float>(x: &[T], w: &[T], y: T, sums: Sums) -> bool {
    let terms = x.iter().zip(w).map(|(x, w)| f64::from(x.to_f32()) * f64::from(w.to_f32()));
    let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
    let (rounding, least) = match T::DTYPE {
        DType::Bf16 => (2f64.powi(-8), 0.0),
        DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
        _ => (0.0, 0.0),
    };
    let drift = match sums {
        Sums::Rounded => 1e-6,
        Sums::Truncated => 1e-5,
    };
    (f64::from(y.to_f32()) - sum).abs() <= f64::abs(sum) * rounding + size * drift + least
}

/// Numbers between -1 and 1, the same in every run and different for every name.
pub(super) fn random<T: Float>(name: &str, shape: [usize; 3]) -> Result<Vec<T>> {
    let mut values = filled(name, shape, T::from_f32(0.0))?;
    let seed: u64 = name.bytes().map(u64::from).sum();
    values.par_chunks_mut(1 << 20).enumerate().for_each(|(index, chunk)| {
        let mut rng = fastrand::Rng::with_seed(seed << 32 | index as u64);
        chunk.fill_with(|| T::from_f32(rng.f32() * 2.0 - 1.0));
    });
    Ok(values)
}

fn filled<T: Float>(name: &str, [a, b, c]: [usize; 3], value: T) -> Result<Vec<T>> {
    let length = a.saturating_mul(b).saturating_mul(c);
    let mut values = Vec::new();
    values.try_reserve_exact(length).ok().with_context(|| {
        format!("no memory for {name}, {a} × {b} × {c} of {}; choose a smaller shape", T::DTYPE)
    })?;
    values.resize(length, value);
    Ok(values)
}

#[cfg(test)]
mod tests {
    use tenon::bf16;

    use super::*;

    #[test]
    fn the_check_finds_any_wrong_row_or_column() {
        let (m, shape) = (7, Shape { groups: 2, n: 5, k: 40 });
        let w = random::<bf16>("W", [2, 5, 40]).unwrap();
        let mut workload = Workload::new(shape, m).unwrap();
        assert_eq!(workload.count_wrong(&w, Sums::Truncated), 14, "nothing is written yet");
        for line in 0..7usize {
            for is_spoilt in [|i, row| i / 5 == 7 + row, |i, column| i % 5 == column % 5] {
                workload.multiply(Weights::new(&w, 2, 5, 40).unwrap()).unwrap();
                assert_eq!(workload.count_wrong(&w, Sums::Truncated), 0);
                let spoilt = workload.y.iter_mut().enumerate().filter(|&(i, _)| is_spoilt(i, line));
                spoilt.for_each(|(_, y)| *y *= bf16::from_f32(1.03));
                assert!(workload.count_wrong(&w, Sums::Truncated) > 0);
            }
        }
    }
}
