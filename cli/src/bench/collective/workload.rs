//! The calls that can be timed: their buffers, and what they must leave in them.
//!
//! Sizes and bus bandwidths are counted as nccl-tests counts them. Roots are rank 0.

use std::fmt;

use anyhow::Context;
use clap::ValueEnum;
use tenon::gpu::Stream;
use tenon::{Group, Op};

use super::data::{self, Number};
use super::resident::Resident;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Benchmark {
    AllReduce,
    Reduce,
    Broadcast,
    Barrier,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
    /// Half of a round trip between the first rank and the last
    Latency,
    /// A stream of messages from the first rank to the last
    Bandwidth,
}

use Benchmark::*;

impl Benchmark {
    pub(super) fn is_point_to_point(self) -> bool {
        matches!(self, Latency | Bandwidth)
    }

    pub(super) fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter)
    }

    /// The bytes that cross a rank's link for each byte of the size, with the best algorithm.
    pub(super) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            AllGather | ReduceScatter | Gather | Scatter | AllToAll => others,
            Reduce | Broadcast | Barrier | Latency | Bandwidth => 1.0,
        }
    }
}

impl fmt::Display for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// One benchmark at one size, on one rank.
pub(super) struct Workload<T> {
    pub(super) benchmark: Benchmark,
    op: Op,
    rank: usize,
    ranks: usize,
    /// The elements in one block.
    count: usize,
    /// Empty for the calls that work in place.
    input: Vec<T>,
    output: Vec<T>,
    /// Their copies on a GPU, if the calls are to use those.
    resident: Option<Resident<T>>,
}

impl<T: Number> Workload<T> {
    /// Rounds `bytes` down to whole elements in each block, but to none only from zero.
    pub(super) fn new(
        benchmark: Benchmark,
        op: Op,
        bytes: usize,
        world: &Group,
        stream: Option<&Stream>,
    ) -> anyhow::Result<Self> {
        let (rank, ranks) = (world.rank(), world.size());
        let (inputs, outputs) = match benchmark {
            AllGather | Gather => (1, ranks),
            ReduceScatter | Scatter => (ranks, 1),
            AllToAll => (ranks, ranks),
            _ => (0, 1),
        };
        let count = (bytes / size_of::<T>() / inputs.max(outputs)).max(bytes.min(1));
        let buffer = |blocks: usize| {
            let mut buffer = Vec::new();
            let reserved = buffer.try_reserve_exact(blocks * count);
            reserved
                .with_context(|| format!("no memory for {bytes} bytes; pass smaller --sizes"))?;
            buffer.resize(blocks * count, T::zeroed());
            anyhow::Ok(buffer)
        };
        Ok(Self {
            benchmark,
            op,
            rank,
            ranks,
            count,
            resident: stream
                .map(|stream| Resident::new(stream, inputs * count, outputs * count))
                .transpose()?,
            input: buffer(inputs)?,
            output: buffer(outputs)?,
        })
    }

    /// The size of the largest buffer.
    pub(super) fn bytes(&self) -> usize {
        self.input.len().max(self.output.len()) * size_of::<T>()
    }

    fn source(&mut self) -> &mut [T] {
        if self.input.is_empty() { &mut self.output } else { &mut self.input }
    }

    /// Fills in data that repeated sums do not blow up, the same as the peers' drivers use.
    pub(super) fn fill_for_timing(&mut self) -> tenon::Result<()> {
        let sign = if self.rank % 2 == 1 { -1.0 } else { 1.0 };
        for (index, element) in self.source().iter_mut().enumerate() {
            *element = T::from_f64(sign * (index % 97 + 1) as f64);
        }
        self.upload()
    }

    fn upload(&mut self) -> tenon::Result<()> {
        self.resident.as_mut().map_or(Ok(()), |resident| resident.write(&self.input, &self.output))
    }

    #[inline]
    pub(super) fn call(&mut self, world: &mut Group) -> tenon::Result<()> {
        if let Some(resident) = &mut self.resident {
            return resident.call(world, self.benchmark, self.op);
        }
        let (input, output, op, last) =
            (&self.input[..], &mut self.output[..], self.op, self.ranks - 1);
        match self.benchmark {
            AllReduce => world.all_reduce(output, op),
            Reduce => world.reduce(output, op, 0),
            Broadcast => world.broadcast(output, 0),
            Barrier => world.barrier(),
            AllGather => world.all_gather(input, output),
            ReduceScatter => world.reduce_scatter(input, output, op),
            Gather => world.gather(input, output, 0),
            Scatter => world.scatter(input, output, 0),
            AllToAll => world.all_to_all(input, output),
            Latency if self.rank == 0 => {
                world.send(output, last, 0).and_then(|()| world.recv(output, last, 0).map(drop))
            }
            Latency if self.rank == last => {
                world.recv(output, 0, 0).and_then(|_| world.send(output, 0, 0))
            }
            Bandwidth if self.rank == 0 => world.send(output, last, 0),
            Bandwidth if self.rank == last => world.recv(output, 0, 0).map(drop),
            Latency | Bandwidth => Ok(()),
        }
    }

    /// Makes one call on fresh data, and counts the wrong elements on this rank.
    pub(super) fn check(&mut self, world: &mut Group) -> tenon::Result<u64> {
        let Self { benchmark, op, rank, ranks, .. } = *self;
        self.output.fill(T::zeroed());
        for (index, element) in self.source().iter_mut().enumerate() {
            let value = if benchmark.reduces() {
                data::operand(op, ranks, rank, index)
            } else {
                data::noise(rank, index)
            };
            *element = T::from_f64(value.into());
        }
        self.upload()?;
        self.call(world)?;
        if let Some(resident) = &self.resident {
            self.output = resident.read()?;
        }
        let wrong = |(index, &element): (usize, &T)| {
            self.expected(index).is_some_and(|due| element != T::from_f64(due))
        };
        Ok(self.output.iter().enumerate().filter(|&pair| wrong(pair)).count() as u64)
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
