//! Runs a tensor-parallel MLP of candle tensors, and checks it against the same layer in one process.
//!
//!     (cd examples/candle && cargo build)
//!     tenon run -n 3 -- target/candle/debug/tenon-candle-example
//!
//! The layer is `silu(x · up) · down`. Each rank holds some columns of `up` and the same rows of
//! `down`, so the only communication is the sum at the end.

mod all_reduce;

use std::sync::Arc;

use anyhow::ensure;
use candle_core::{DType, Device, Module, Result, Tensor};
use tenon::Config;

use crate::all_reduce::AllReduce;

const WIDTH: usize = 32;
/// The hidden units, which need not divide evenly among the ranks.
const UNITS: usize = 130;
const TOKENS: usize = 7;

/// The layer, or a shard of it.
struct Mlp {
    up: Tensor,
    down: Tensor,
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        multiply(&multiply(x, &self.up)?.silu()?, &self.down)
    }
}

/// One rank's shard of the layer. All the layers of a model can share one [`AllReduce`].
struct ParallelMlp {
    shard: Mlp,
    all_reduce: Arc<AllReduce>,
}

impl ParallelMlp {
    fn new(whole: &Mlp, rank: usize, ranks: usize, all_reduce: Arc<AllReduce>) -> Result<Self> {
        let start = UNITS * rank / ranks;
        let len = UNITS * (rank + 1) / ranks - start;
        let (up, down) = (whole.up.narrow(1, start, len)?, whole.down.narrow(0, start, len)?);
        Ok(Self { shard: Mlp { up: up.contiguous()?, down }, all_reduce })
    }
}

impl Module for ParallelMlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.shard.forward(x)?.apply_op1_no_bwd(&*self.all_reduce)
    }
}

fn main() -> anyhow::Result<()> {
    let world = tenon::connect(Config::new())?;
    let (rank, ranks) = (world.rank(), world.size());
    let all_reduce = Arc::new(AllReduce::new(world));

    // Each rank rounds its part of the sum, so the layers agree only to the precision of the type.
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 4e-3), (DType::BF16, 3e-2)] {
        let whole =
            Mlp { up: matrix(1, WIDTH, UNITS, dtype)?, down: matrix(2, UNITS, WIDTH, dtype)? };
        let layer = ParallelMlp::new(&whole, rank, ranks, all_reduce.clone())?;
        let x = matrix(3, TOKENS, WIDTH, dtype)?;
        let (output, expected) = (layer.forward(&x)?, whole.forward(&x)?);
        let error = relative_error(&output, &expected)?;
        ensure!(error < tolerance, "in {dtype:?}, rank {rank} differs from one process by {error}");

        // The operation also takes a view that is not contiguous.
        let view = |tensor: &Tensor| tensor.t()?.narrow(0, 3, 20);
        let sum = view(&layer.shard.forward(&x)?)?.apply_op1_no_bwd(&*all_reduce)?;
        let of_view = relative_error(&sum, &view(&expected)?)?;
        ensure!(of_view < tolerance, "in {dtype:?}, rank {rank} sums a view wrongly by {of_view}");

        if rank == 0 {
            println!("{dtype:?}: the layer on {ranks} rank(s) matches one process to {error:.1e}");
        }
    }
    Ok(())
}

/// A matrix product that is computed in `f32`, since candle has none for `bf16` on the CPU.
fn multiply(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    left.to_dtype(DType::F32)?.matmul(&right.to_dtype(DType::F32)?)?.to_dtype(left.dtype())
}

/// Stands for loading a matrix from a checkpoint. It is the same on every rank.
fn matrix(seed: usize, rows: usize, columns: usize, dtype: DType) -> Result<Tensor> {
    let entry = |at: usize| ((seed + (at / columns + 3) * (at % columns + 7)) as f32).sin() / 4.0;
    let values = (0..rows * columns).map(entry).collect();
    Tensor::from_vec(values, (rows, columns), &Device::Cpu)?.to_dtype(dtype)
}

/// The norm of the difference, as a fraction of the norm of `expected`.
fn relative_error(actual: &Tensor, expected: &Tensor) -> Result<f32> {
    let (actual, expected) = (actual.to_dtype(DType::F32)?, expected.to_dtype(DType::F32)?);
    let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    Ok(norm(&(actual - &expected)?)? / norm(&expected)?)
}
