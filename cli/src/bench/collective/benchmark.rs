//! The calls that can be timed. Bus bandwidths are counted as nccl-tests counts them.

use std::fmt;

use clap::ValueEnum;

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
