//! Which experts each token picks, and so which tokens reach each rank and node.
//!
//! The picks are seeded by rank, so any rank can compute any other's.

use std::collections::HashSet;

use fastrand::Rng;
use tenon::Group;
use tenon::ep::Placement;

use super::Shape;

/// One token's choice of one expert.
#[derive(Clone, Copy)]
pub(super) struct Pick {
    /// The token's number among those of all ranks, with rank 0's first.
    pub(super) token: usize,
    pub(super) expert: usize,
    pub(super) weight: f32,
}

/// The `top_k` picks of each of a rank's tokens in turn.
pub(super) fn picks(shape: Shape, rank: usize) -> impl Iterator<Item = Pick> {
    let Shape { tokens, experts, top_k, .. } = shape;
    let mut random = Rng::with_seed(rank as u64);
    let mut shuffled: Vec<_> = (0..experts).collect();
    (0..tokens * top_k).map(move |index| {
        // Each token runs the first `top_k` steps of a Fisher-Yates shuffle, so its picks differ.
        let (token, k) = (rank * tokens + index / top_k, index % top_k);
        shuffled.swap(k, random.usize(k..experts));
        Pick { token, expert: shuffled[k], weight: random.f32() }
    })
}

/// The pick behind each row that dispatch gives to the rank that has `local_experts`, in order.
pub(super) fn expected_rows(shape: Shape, ranks: usize, local_experts: &[u32]) -> Vec<Pick> {
    let mut local_index = vec![None; shape.experts];
    for (index, &expert) in local_experts.iter().enumerate() {
        local_index[expert as usize] = Some(index);
    }
    let all = (0..ranks).flat_map(|rank| picks(shape, rank));
    let mut rows: Vec<_> = all.filter(|pick| local_index[pick.expert].is_some()).collect();
    rows.sort_by_key(|pick| local_index[pick.expert]);
    rows
}

/// How many different tokens `picks` are of.
pub(super) fn distinct_tokens(picks: &[Pick]) -> usize {
    HashSet::<usize>::from_iter(picks.iter().map(|pick| pick.token)).len()
}

/// The number of nodes that a token goes to, summed over this rank's tokens.
pub(super) fn node_visits(shape: Shape, world: &Group) -> usize {
    let placement = Placement::even(shape.experts, world.size());
    let mut node_of_expert = vec![None; shape.experts];
    for rank in 0..world.size() {
        for &expert in placement.experts_of(rank) {
            node_of_expert[expert as usize] = world.node(rank);
        }
    }
    let visits = |picks: &[Pick]| {
        let mut nodes: Vec<_> = picks.iter().map(|pick| node_of_expert[pick.expert]).collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes.len()
    };
    Vec::from_iter(picks(shape, world.rank())).chunks(shape.top_k).map(visits).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_picks_distinct_experts_and_every_expert_about_as_often() {
        let shape = Shape { tokens: 4000, hidden: 1, experts: 8, top_k: 3 };
        let picks: Vec<_> = picks(shape, 1).collect();
        for (index, of_token) in picks.chunks(3).enumerate() {
            let [a, b, c] = [0, 1, 2].map(|k| of_token[k].expert);
            assert!(a != b && b != c && a != c);
            assert!(of_token.iter().all(|pick| pick.token == 4000 + index));
        }
        for expert in 0..8 {
            let count = picks.iter().filter(|pick| pick.expert == expert).count();
            assert!(count.abs_diff(1500) < 150, "{count}");
        }
    }
}
