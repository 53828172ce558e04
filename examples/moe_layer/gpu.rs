//! The same block on a GPU. From dispatch to combine the host only queues work.

use anyhow::Result;
use tenon::bf16;
use tenon::ep::{Exchange, Rows};
use tenon::gpu::gemm::{Gemm, Layout, Weights};
use tenon::gpu::{KernelSource, Launch, Stream};

use crate::layer::{Block, Shape};

const GATE: KernelSource = KernelSource::new("gate.cu", include_str!("gate.cu"));

/// Like [`Block::forward`], with the experts on the GPU of `stream`.
pub(crate) fn forward(
    block: &Block,
    exchange: &mut Exchange<bf16, Stream>,
    stream: &Stream,
    states: &[f32],
) -> Result<Vec<f32>> {
    let (Shape { hidden, inner, .. }, local) = (block.shape, exchange.local_experts().len());
    let (mut gemm, gate) = (Gemm::new(stream)?, stream.gpu().kernel(&GATE, "gate")?);
    let (up, down) = (stream.upload(&block.up)?, stream.upload(&block.down)?);
    let (ids, weights) = block.route(states)?;
    let (ids, weights) = (stream.upload(&ids)?, stream.upload(&weights)?);
    let mut tokens = stream.upload(&Vec::from_iter(states.iter().copied().map(bf16::from_f32)))?;

    let mut rows = Rows::<bf16, Stream>::new();
    let handle = exchange.dispatch(&tokens, &ids, &weights, &mut rows)?;

    // A model would keep these buffers from one call to the next.
    let mut wide = stream.zeros(rows.len() * 2 * inner)?;
    let gated = stream.zeros(rows.len() * inner)?;
    let mut results = stream.zeros(rows.len() * hidden)?;
    let layout = Layout::contiguous(rows.offsets());
    gemm.grouped(rows.values(), Weights::new(&up, local, 2 * inner, hidden)?, layout, &mut wide)?;
    let launch = Launch::new(4 * stream.gpu().multiprocessors(), 256);
    let parameters = [wide.address(), gated.address(), rows.len() as u64, inner as u64];
    // SAFETY: these four words are a `Gate`, and the buffers have that many rows.
    unsafe { gate.launch(stream, launch, &parameters) }?;
    gemm.grouped(&gated, Weights::new(&down, local, hidden, inner)?, layout, &mut results)?;

    exchange.combine(&handle, &results, &mut tokens)?;
    exchange.synchronize()?;
    Ok(stream.download(&tokens)?.into_iter().map(bf16::to_f32).collect())
}
