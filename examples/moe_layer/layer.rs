//! The block itself: route, dispatch, two grouped GEMMs, combine.

use anyhow::Result;
use tenon::ep::{Exchange, Rows};
use tenon::gemm::{self, Layout, Weights};
use tenon::{Float, bf16};

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) hidden: usize,
    /// The width inside an expert.
    pub(crate) inner: usize,
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
}

impl Shape {
    pub(crate) const SMALL: Self = Self { hidden: 200, inner: 72, experts: 14, top_k: 4 };
}

/// The router, and the weights of this rank's experts.
pub(crate) struct Layer {
    pub(crate) shape: Shape,
    /// `experts × hidden`. It runs in f32, since a rounded logit can pick another expert.
    pub(crate) router: Vec<f32>,
    /// `2 inner × hidden` for each local expert.
    pub(crate) up: Vec<bf16>,
    /// `hidden × inner` for each local expert.
    pub(crate) down: Vec<bf16>,
}

impl Layer {
    /// The block's output for this rank's tokens. All ranks call it together.
    pub(crate) fn forward(
        &self,
        exchange: &mut Exchange<bf16>,
        states: &[f32],
    ) -> Result<Vec<f32>> {
        let (Shape { hidden, inner, .. }, local) = (self.shape, exchange.local_experts().len());
        let (ids, weights) = self.route(states)?;

        // A model would keep these buffers from one call to the next.
        let mut tokens: Vec<_> = states.iter().copied().map(bf16::from_f32).collect();
        let mut rows = Rows::<bf16>::new();
        let handle = exchange.dispatch(&tokens, &ids, &weights, &mut rows)?;

        let layout = Layout::contiguous(rows.offsets());
        let mut wide = vec![0.0; rows.len() * 2 * inner];
        let up = Weights::new(&self.up, local, 2 * inner, hidden)?;
        gemm::grouped(rows.values(), up, layout, &mut wide)?;
        let gated: Vec<_> = wide.chunks(2 * inner).flat_map(gate).map(bf16::from_f32).collect();
        let mut results = vec![bf16::ZERO; rows.len() * hidden];
        gemm::grouped(
            &gated,
            Weights::new(&self.down, local, hidden, inner)?,
            layout,
            &mut results,
        )?;

        exchange.combine(&handle, &results, &mut tokens)?;
        Ok(tokens.into_iter().map(bf16::to_f32).collect())
    }

    /// Each token's experts, and their weights.
    pub(crate) fn route(&self, states: &[f32]) -> Result<(Vec<i32>, Vec<f32>)> {
        let Shape { hidden, experts, .. } = self.shape;
        let count = states.len() / hidden;
        let mut logits = vec![0.0; count * experts];
        let router = Weights::new(&self.router, 1, experts, hidden)?;
        gemm::batch([gemm::Problem::new(count, states, router, &mut logits)?]);
        Ok(logits.chunks(experts).flat_map(|logits| self.choose(logits)).unzip())
    }

    /// The experts with the largest logits, and the softmax of those.
    fn choose(&self, logits: &[f32]) -> Vec<(i32, f32)> {
        let mut best: Vec<_> = (0..).zip(logits.iter().copied()).collect();
        best.sort_by(|a, b| b.1.total_cmp(&a.1));
        best.truncate(self.shape.top_k);
        let total: f32 = best.iter().map(|(_, logit)| (logit - best[0].1).exp()).sum();
        best.iter().map(|&(id, logit)| (id, (logit - best[0].1).exp() / total)).collect()
    }

    /// The same block by plain loops in f32, for a layer that holds every expert.
    pub(crate) fn reference(&self, states: &[f32]) -> Vec<f32> {
        let Shape { hidden, inner, .. } = self.shape;
        let mut output = vec![0.0; states.len()];
        for (token, output) in states.chunks(hidden).zip(output.chunks_mut(hidden)) {
            for (id, weight) in self.choose(&multiply(&self.router, token)) {
                let up = &self.up[id as usize * 2 * inner * hidden..][..2 * inner * hidden];
                let down = &self.down[id as usize * hidden * inner..][..hidden * inner];
                let result = multiply(down, &Vec::from_iter(gate(&multiply(up, token))));
                output.iter_mut().zip(result).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        output
    }

    /// Seeded weights. An expert's are the same whichever rank holds it.
    pub(crate) fn random(shape: Shape, experts: &[u32]) -> Self {
        let matrices = |seed: u64, len| {
            let values = experts.iter().flat_map(|&id| random(seed << 32 | u64::from(id), len));
            values.map(bf16::from_f32).collect()
        };
        let len = shape.inner * shape.hidden;
        let router = random(1, shape.experts * shape.hidden);
        Self { shape, router, up: matrices(2, 2 * len), down: matrices(3, len) }
    }
}

/// `silu(a) * b`, for the halves `a` and `b` of a row.
fn gate(row: &[f32]) -> impl Iterator<Item = f32> {
    let (a, b) = row.split_at(row.len() / 2);
    a.iter().zip(b).map(|(a, b)| a / (1.0 + (-a).exp()) * b)
}

fn multiply<T: Float>(matrix: &[T], vector: &[f32]) -> Vec<f32> {
    let dot = |row: &[T]| row.iter().zip(vector).map(|(a, b)| a.to_f32() * b).sum();
    matrix.chunks(vector.len()).map(dot).collect()
}

pub(crate) fn random(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}
