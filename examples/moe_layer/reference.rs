//! What the example checks itself with when it has no model: seeded weights, and the block by plain
//! loops in f32 that use neither Tenon's router nor its kernels.

use tenon::{Float, bf16};

use crate::layer::{Block, Shape};

pub(crate) const SHAPE: Shape = Shape { hidden: 200, inner: 72, experts: 14, top_k: 4 };

/// A block with these `experts`. An expert's weights are the same whichever rank holds it.
pub(crate) fn block(experts: &[u32]) -> Block {
    let matrices = |seed: u64, len| {
        let values = experts.iter().flat_map(|&id| random(seed << 32 | u64::from(id), len));
        values.map(bf16::from_f32).collect()
    };
    let len = SHAPE.inner * SHAPE.hidden;
    let router = random(1, SHAPE.experts * SHAPE.hidden);
    Block { shape: SHAPE, router, up: matrices(2, 2 * len), down: matrices(3, len) }
}

/// The output of the [`block`] that holds every expert.
pub(crate) fn forward(states: &[f32]) -> Vec<f32> {
    let Shape { hidden, inner, experts, .. } = SHAPE;
    let Block { router, up, down, .. } = block(&Vec::from_iter(0..experts as u32));
    let mut output = vec![0.0; states.len()];
    for (token, output) in states.chunks(hidden).zip(output.chunks_mut(hidden)) {
        for (id, weight) in choose(&multiply(&router, token)) {
            let up = &up[id * 2 * inner * hidden..][..2 * inner * hidden];
            let down = &down[id * hidden * inner..][..hidden * inner];
            let result = multiply(down, &gate(&multiply(up, token)));
            output.iter_mut().zip(result).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    output
}

/// The experts with the largest logits, and the softmax of those.
fn choose(logits: &[f32]) -> Vec<(usize, f32)> {
    let mut best: Vec<_> = logits.iter().copied().enumerate().collect();
    best.sort_by(|a, b| b.1.total_cmp(&a.1));
    best.truncate(SHAPE.top_k);
    let total: f32 = best.iter().map(|(_, logit)| (logit - best[0].1).exp()).sum();
    best.iter().map(|&(id, logit)| (id, (logit - best[0].1).exp() / total)).collect()
}

/// `silu(a) * b`, for the halves `a` and `b` of a row.
fn gate(row: &[f32]) -> Vec<f32> {
    let (a, b) = row.split_at(row.len() / 2);
    a.iter().zip(b).map(|(a, b)| a / (1.0 + (-a).exp()) * b).collect()
}

fn multiply<T: Float>(matrix: &[T], vector: &[f32]) -> Vec<f32> {
    let dot = |row: &[T]| row.iter().zip(vector).map(|(a, b)| a.to_f32() * b).sum();
    matrix.chunks(vector.len()).map(dot).collect()
}

pub(crate) fn random(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}
