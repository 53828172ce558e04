//! The operands of a grouped GEMM, and the check of its result against sums in `f64`.

use anyhow::{Context, Result};
use fastrand::Rng;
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
    pub(super) fn count_wrong(&self, w: &[T], sums: Sums) -> usize {
        let (Shape { groups, n, k }, m) = (self.shape, self.m);
        sum_in_parallel(groups, &|group| {
            let is_wrong = |i: &usize| {
                let (row, column) = (group * m + (i + group) % m, i % n);
                let (x, w) = (&self.x[row * k..][..k], &w[(group * n + column) * k..][..k]);
                !is_product(x, w, self.y[row * n + column], sums)
            };
            (0..m.max(n)).filter(is_wrong).count()
        })
    }
}

/// Takes a `dyn` function so that rayon's code is compiled once, and not for each element type.
fn sum_in_parallel(terms: usize, term: &(dyn Fn(usize) -> usize + Sync)) -> usize {
    (0..terms).into_par_iter().map(term).sum()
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
    let seed = name.bytes().map(u64::from).sum();
    fill_in_parallel(bytemuck::cast_slice_mut(&mut values), size_of::<T>(), seed, |chunk, rng| {
        bytemuck::cast_slice_mut(chunk).fill_with(|| T::from_f32(rng.f32() * 2.0 - 1.0));
    });
    Ok(values)
}

/// Calls `fill` on each chunk of 2²⁰ elements, with a generator seeded for that chunk. It takes
/// bytes so that rayon's code is compiled once.
fn fill_in_parallel(
    bytes: &mut [u8],
    element_size: usize,
    seed: u64,
    fill: fn(&mut [u8], &mut Rng),
) {
    bytes.par_chunks_mut(element_size << 20).enumerate().for_each(|(index, chunk)| {
        fill(chunk, &mut Rng::with_seed(seed << 32 | index as u64));
    });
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
