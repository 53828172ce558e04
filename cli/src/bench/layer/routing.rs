//! Which experts each token picks in each call.
//!
//! The time of a few tokens depends on how many different experts they pick. So the generator is one
//! that a peer's driver can repeat in three lines, as `tools/xtask/peers/moe_layer.py` does.

use std::collections::HashSet;

use anyhow::Result;

use crate::bench::experts::{filled, random};

/// The `top_k` picks of each token in turn.
pub(super) struct Routing {
    pub(super) ids: Vec<i32>,
    pub(super) weights: Vec<f32>,
}

impl Routing {
    /// Each token picks distinct experts, uniformly.
    pub(super) fn new(seed: usize, tokens: usize, experts: usize, top_k: usize) -> Result<Self> {
        let mut ids = filled("the ids", [1, tokens, top_k], 0)?;
        let (mut state, mut shuffled) = (seed as u64, Vec::from_iter(0..experts as i32));
        for picks in ids.chunks_mut(top_k) {
            // The first steps of a Fisher-Yates shuffle, on Knuth's linear congruential generator.
            for k in 0..top_k {
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                shuffled.swap(k, k + (state >> 33) as usize % (experts - k));
            }
            picks.copy_from_slice(&shuffled[..top_k]);
        }
        Ok(Self { ids, weights: random("the routing weights", [1, tokens, top_k])? })
    }

    pub(super) fn distinct_experts(&self) -> usize {
        HashSet::<&i32>::from_iter(&self.ids).len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_picks_distinct_experts_and_every_expert_about_as_often() {
        let Routing { ids, .. } = Routing::new(1, 4000, 8, 3).unwrap();
        assert!(ids.chunks(3).all(|picks| HashSet::<&i32>::from_iter(picks).len() == 3));
        for expert in 0..8 {
            let count = ids.iter().filter(|&&id| id == expert).count();
            assert!(count.abs_diff(1500) < 150, "{count}");
        }
    }

    #[test]
    fn the_picks_are_those_of_the_peers_driver() {
        assert_eq!(Routing::new(1, 2, 64, 3).unwrap().ids, [22, 58, 6, 38, 55, 47]);
    }

    #[test]
    fn the_calls_of_one_token_spread_over_the_experts() {
        let ids = (0..6).flat_map(|call| Routing::new(call, 1, 64, 6).unwrap().ids);
        assert!(HashSet::<i32>::from_iter(ids).len() >= 24);
    }
}
