//! One benchmark at one size: how large its buffers are, what goes into them, and what must come
//! out. Nothing here depends on the element type, which [`Buffers`] hides.
//!
//! Sizes are counted as nccl-tests counts them, and the root is always rank 0.

use std::time::Instant;

use anyhow::Result;
use tenon::gpu::Stream;
use tenon::{DType, Group, Op};

use super::benchmark::Benchmark::{self, *};
use super::buffers::{self, Buffers};
use super::data;

/// One rank's part of a benchmark at one size.
pub(super) struct Workload {
    pub(super) benchmark: Benchmark,
    /// The size of the largest buffer.
    pub(super) bytes: usize,
    op: Op,
    rank: usize,
    ranks: usize,
    /// The elements in one block, which is what one rank contributes or receives.
    count: usize,
    buffers: Box<dyn Buffers>,
}

impl Workload {
    /// Rounds `bytes` down to a whole number of elements in each block, which is at least one
    /// unless `bytes` is zero. With a `stream`, the calls use the memory of its GPU.
    pub(super) fn new(
        benchmark: Benchmark,
        dtype: DType,
        op: Op,
        bytes: usize,
        world: &Group,
        stream: Option<&Stream>,
    ) -> Result<Self> {
        let (rank, ranks) = (world.rank(), world.size());
        let (input_blocks, output_blocks) = match benchmark {
            AllGather | Gather => (1, ranks),
            ReduceScatter | Scatter => (ranks, 1),
            AllToAll => (ranks, ranks),
            _ => (0, 1),
        };
        let blocks = input_blocks.max(output_blocks);
        let count = (bytes / dtype.size() / blocks).max(bytes.min(1));
        let buffers = buffers::new(dtype, input_blocks * count, output_blocks * count, stream)?;
        let bytes = blocks * count * dtype.size();
        Ok(Self { benchmark, bytes, op, rank, ranks, count, buffers })
    }

    /// Fills in the same data as the benchmark programs of the libraries that Tenon is compared
    /// with. Odd and even ranks have opposite signs, so that repeated sums do not overflow.
    pub(super) fn fill_for_timing(&mut self) -> tenon::Result<()> {
        let sign = if self.rank % 2 == 1 { -1.0 } else { 1.0 };
        self.buffers.fill(&|index| sign * (index % 97 + 1) as f64)
    }

    /// Makes the call `times` times, and waits for the GPU if there is one. Returns when the last
    /// call had returned.
    pub(super) fn call(&mut self, world: &mut Group, times: u32) -> tenon::Result<Instant> {
        self.buffers.call(world, self.benchmark, self.op, times)?;
        let returned = Instant::now();
        self.buffers.finish(world).map(|()| returned)
    }

    /// Makes one call on fresh data, and counts the wrong elements on this rank.
    pub(super) fn check(&mut self, world: &mut Group) -> tenon::Result<u64> {
        let Self { benchmark, op, rank, ranks, .. } = *self;
        self.buffers.clear_output();
        self.buffers.fill(&|index| match benchmark.reduces() {
            true => data::operand(op, ranks, rank, index).into(),
            false => data::noise(rank, index).into(),
        })?;
        self.call(world, 1)?;
        self.buffers.download()?;
        Ok(self.buffers.count_wrong(&|index| self.expected(index)))
    }

    /// What the output must hold at `index`, if this rank gets a result.
    fn expected(&self, index: usize) -> Option<f64> {
        let Self { op, rank, ranks, count, .. } = *self;
        let from = |rank, index| f64::from(data::noise(rank, index));
        Some(match self.benchmark {
            Reduce | Gather if rank > 0 => return None,
            Latency | Bandwidth if rank > 0 && rank < ranks - 1 => return None,
            AllReduce | Reduce => data::reduction(op, ranks, index),
            ReduceScatter => data::reduction(op, ranks, rank * count + index),
            Broadcast | Barrier | Latency | Bandwidth => from(0, index),
            AllGather | Gather => from(index / count, index % count),
            Scatter => from(0, rank * count + index),
            AllToAll => from(index / count, rank * count + index % count),
        })
    }
}
