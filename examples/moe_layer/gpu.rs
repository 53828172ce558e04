//! The same block on a GPU. From dispatch to combine the host only queues work.

use anyhow::Result;
use tenon::bf16;
use tenon::ep::Exchange;
use tenon::gpu::Stream;
use tenon::gpu::gemm::Weights;
use tenon::gpu::moe::{Experts, Layer};
use tenon::moe::{Activation, Gate};

use crate::layer::{Block, Shape};

/// Like [`Block::forward`], with the experts on the GPU of `stream`.
pub(crate) fn forward(
    block: &Block,
    exchange: &mut Exchange<bf16, Stream>,
    stream: &Stream,
    states: &[f32],
) -> Result<Vec<f32>> {
    let (Shape { hidden, inner, .. }, local) = (block.shape, exchange.local_experts().len());
    let (up, down) = (stream.upload(&block.up)?, stream.upload(&block.down)?);
    let up = Weights::new(&up, local, 2 * inner, hidden)?;
    let down = Weights::new(&down, local, hidden, inner)?;
    let experts = Experts::new(up, down, Gate::Halves, Activation::Silu)?;

    let (ids, weights) = block.route(states)?;
    let (ids, weights) = (stream.upload(&ids)?, stream.upload(&weights)?);
    let tokens = stream.upload(&Vec::from_iter(states.iter().copied().map(bf16::from_f32)))?;
    let mut output = stream.zeros(tokens.len())?;
    // A model keeps one `Layer` for all its blocks. In low-latency mode, its later calls can be
    // captured in a graph.
    let mut layer = Layer::new(stream)?;
    layer.forward_over(exchange, &experts, &tokens, &ids, &weights, &mut output)?;
    exchange.synchronize()?;
    Ok(stream.download(&output)?.into_iter().map(bf16::to_f32).collect())
}
