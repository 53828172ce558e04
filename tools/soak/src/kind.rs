//! The collectives that move data. `tests/common/reference.rs` includes this file too.

use tenon::{Op, Operation, Output};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
}

impl Kind {
    /// Whether its buffers have a block for each rank.
    pub(crate) fn has_blocks(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Reduce | Self::Broadcast)
    }

    /// The call in place, with whichever of `op` and `root` it takes.
    pub(crate) fn on<B: Output<u32>>(self, buffer: B, op: Op, root: usize) -> Operation<u32, B> {
        match self {
            Self::AllReduce => Operation::all_reduce(buffer, op),
            Self::Reduce => Operation::reduce(buffer, op, root),
            Self::Broadcast => Operation::broadcast(buffer, root),
            Self::AllGather => Operation::all_gather(buffer),
            Self::ReduceScatter => Operation::reduce_scatter(buffer, op),
            Self::Gather => Operation::gather(buffer, root),
            Self::Scatter => Operation::scatter(buffer, root),
            Self::AllToAll => Operation::all_to_all(buffer),
        }
    }
}
