//! The block itself: a router, and a fused expert layer over an exchange.

use anyhow::Result;
use tenon::bf16;
use tenon::ep::Exchange;
use tenon::gemm::{self, Weights};
use tenon::moe::{Activation, Experts, Gate, Layer, Router};

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) hidden: usize,
    /// The width inside an expert.
    pub(crate) inner: usize,
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
}

/// The router, and the weights of this rank's experts.
pub(crate) struct Block {
    pub(crate) shape: Shape,
    /// `experts × hidden`. It runs in f32, since a rounded logit can pick another expert.
    pub(crate) router: Vec<f32>,
    /// `2 inner × hidden` for each local expert: the gate, and then up.
    pub(crate) up: Vec<bf16>,
    /// `hidden × inner` for each local expert.
    pub(crate) down: Vec<bf16>,
}

impl Block {
    /// The block's output for this rank's tokens. All ranks call it together.
    pub(crate) fn forward(
        &self,
        exchange: &mut Exchange<bf16>,
        states: &[f32],
    ) -> Result<Vec<f32>> {
        let (Shape { hidden, inner, .. }, local) = (self.shape, exchange.local_experts().len());
        let up = Weights::new(&self.up, local, 2 * inner, hidden)?;
        let down = Weights::new(&self.down, local, hidden, inner)?;
        let experts = Experts::new(up, down, Gate::Halves, Activation::Silu)?;

        let (ids, weights) = self.route(states)?;
        let tokens: Vec<_> = states.iter().copied().map(bf16::from_f32).collect();
        let mut output = vec![bf16::ZERO; tokens.len()];
        // A `Layer` owns the working memory, so a model keeps one for all its blocks and calls.
        Layer::new().forward_over(exchange, &experts, &tokens, &ids, &weights, &mut output)?;
        Ok(output.into_iter().map(bf16::to_f32).collect())
    }

    /// Each token's experts, and their weights.
    pub(crate) fn route(&self, states: &[f32]) -> Result<(Vec<i32>, Vec<f32>)> {
        let Shape { hidden, experts, top_k, .. } = self.shape;
        let count = states.len() / hidden;
        let mut logits = vec![0.0f32; count * experts];
        let router = Weights::new(&self.router, 1, experts, hidden)?;
        gemm::batch([gemm::Problem::new(count, states, router, &mut logits)?]);

        let (mut ids, mut weights) = (vec![0; count * top_k], vec![0.0; count * top_k]);
        Router::softmax(experts, top_k).route(&logits, &mut ids, &mut weights)?;
        Ok((ids, weights))
    }
}
