//! The values of all ranks' tokens, and of the experts' outputs.
//!
//! Everything is seeded, so any rank can compute what any other sent. Each token and each expert's
//! output is a slice of one array of random values, so checking a row is as cheap as reading it.

use std::iter;

use anyhow::{Context, Result};
use fastrand::Rng;
use tenon::Float;

use super::Shape;
use super::routing::Pick;

pub(super) struct Batch<T> {
    pub(super) shape: Shape,
    noise: Vec<T>,
}

impl<T: Float> Batch<T> {
    pub(super) fn new(shape: Shape, ranks: usize) -> Result<Self> {
        let mut noise = zeros(ranks * shape.tokens + shape.experts + shape.hidden)?;
        let mut random = Rng::with_seed(u64::MAX);
        // Magnitudes vary along a token, so that the check notices an FP8 scale that is applied to
        // the wrong block.
        for run in noise.chunks_mut(200) {
            let magnitude = 2f32.powi(random.i32(-3..=3));
            run.fill_with(|| T::from_f32((random.f32() - 0.5) * magnitude));
        }
        Ok(Self { shape, noise })
    }

    pub(super) fn token(&self, token: usize) -> &[T] {
        &self.noise[token..][..self.shape.hidden]
    }

    /// What the expert of `pick` is taken to compute for its token.
    pub(super) fn expert_output(&self, pick: Pick) -> &[T] {
        self.token(pick.token + pick.expert + 1)
    }
}

/// Collects `len` items, unless there is no memory for them.
pub(super) fn collect<T>(len: usize, items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    let reserved = all.try_reserve_exact(len);
    reserved.with_context(|| format!("no memory for {len} values; lower --tokens or --hidden"))?;
    all.extend(items.take(len));
    Ok(all)
}

pub(super) fn zeros<T: Float>(len: usize) -> Result<Vec<T>> {
    collect(len, iter::repeat(T::zeroed()))
}
