//! The tokens of a job, their routing, and what the experts answer.
//!
//! All of it is seeded, so any rank can tell what any other sent. Each token and each answer is a
//! window onto one run of noise, which makes checking a row as cheap as reading it.

use std::iter;

use anyhow::{Context, Result};
use fastrand::Rng;
use tenon::Float;

use super::Shape;

/// One token's choice of one expert.
#[derive(Clone, Copy)]
pub(super) struct Pick {
    /// Counted over all ranks, in their order.
    pub(super) token: usize,
    pub(super) expert: usize,
    pub(super) weight: f32,
}

pub(super) struct Batch<T> {
    pub(super) shape: Shape,
    noise: Vec<T>,
}

impl<T: Float> Batch<T> {
    pub(super) fn new(shape: Shape, ranks: usize) -> Result<Self> {
        let mut noise = zeros(ranks * shape.tokens + shape.experts + shape.hidden)?;
        let mut random = Rng::with_seed(u64::MAX);
        // Magnitudes vary along a token, so that FP8's scales cannot stand in for one another.
        for run in noise.chunks_mut(200) {
            let magnitude = 2f32.powi(random.i32(-3..=3));
            run.fill_with(|| T::from_f32((random.f32() - 0.5) * magnitude));
        }
        Ok(Self { shape, noise })
    }

    pub(super) fn token(&self, token: usize) -> &[T] {
        &self.noise[token..][..self.shape.hidden]
    }

    pub(super) fn answer(&self, pick: Pick) -> &[T] {
        self.token(pick.token + pick.expert + 1)
    }

    /// The `top_k` picks of each of a rank's tokens in turn.
    pub(super) fn picks(&self, rank: usize) -> impl Iterator<Item = Pick> + use<T> {
        let Shape { tokens, experts, top_k, .. } = self.shape;
        let mut random = Rng::with_seed(rank as u64);
        let mut deck: Vec<_> = (0..experts).collect();
        let places = (rank * tokens..(rank + 1) * tokens)
            .flat_map(move |token| iter::repeat(token).zip(0..top_k));
        places.map(move |(token, place)| {
            deck.swap(place, random.usize(place..experts));
            Pick { token, expert: deck[place], weight: random.f32() }
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_picks_distinct_experts_and_every_expert_about_as_often() {
        let shape = Shape { tokens: 4000, hidden: 1, experts: 8, top_k: 3 };
        let picks: Vec<_> = Batch::<f32>::new(shape, 2).unwrap().picks(1).collect();
        for (index, of_token) in picks.chunks(3).enumerate() {
            let [a, b, c] = [0, 1, 2].map(|place| of_token[place].expert);
            assert!(a != b && b != c && a != c);
            assert!(of_token.iter().all(|pick| pick.token == 4000 + index));
        }
        for expert in 0..8 {
            let count = picks.iter().filter(|pick| pick.expert == expert).count();
            assert!(count.abs_diff(1500) < 150, "{count}");
        }
    }
}
