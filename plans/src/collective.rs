//! The collectives, and the shape of their buffers.

use std::fmt;

/// A call that every rank of a group makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// Every rank gets the root's buffer.
    Broadcast,
    /// No rank returns until all have called.
    Barrier,
    /// Every rank gets all ranks' blocks.
    AllGather,
    /// Each rank gets the reduction of its own block of all inputs.
    ReduceScatter,
    /// The root gets all ranks' blocks.
    Gather,
    /// Each rank gets its own block of the root's input.
    Scatter,
    /// Each rank gets its own block of every rank's input.
    AllToAll,
}

use Collective::*;

impl Collective {
    /// Every collective.
    pub const ALL: &[Self] = &[
        AllReduce,
        Reduce,
        Broadcast,
        Barrier,
        AllGather,
        ReduceScatter,
        Gather,
        Scatter,
        AllToAll,
    ];

    /// The name of its method, such as `all_reduce`.
    #[inline]
    pub fn name(self) -> &'static str {
        match self {
            AllReduce => "all_reduce",
            Reduce => "reduce",
            Broadcast => "broadcast",
            Barrier => "barrier",
            AllGather => "all_gather",
            ReduceScatter => "reduce_scatter",
            Gather => "gather",
            Scatter => "scatter",
            AllToAll => "all_to_all",
        }
    }

    /// Whether it combines elements, rather than only moving them.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter)
    }

    /// Whether it takes a root rank.
    #[inline]
    pub fn has_root(self) -> bool {
        matches!(self, Reduce | Broadcast | Gather | Scatter)
    }

    /// Whether its buffers hold one block for each rank. In the others, all elements are treated
    /// alike, and a plan may cut them into blocks as it pleases.
    #[inline]
    pub fn has_block_per_rank(self) -> bool {
        matches!(self, AllGather | ReduceScatter | Gather | Scatter | AllToAll)
    }

    /// Whether `block` is part of the input of `rank`.
    #[inline]
    pub(crate) fn supplies(self, rank: usize, root: usize, block: usize) -> bool {
        match self {
            AllGather | Gather => block == rank,
            Broadcast | Scatter => rank == root,
            AllReduce | Reduce | Barrier | ReduceScatter | AllToAll => true,
        }
    }

    /// Whether `block` is part of the result on `rank`.
    #[inline]
    pub(crate) fn is_in_result(self, rank: usize, root: usize, block: usize) -> bool {
        match self {
            ReduceScatter | Scatter => block == rank,
            Reduce | Gather => rank == root,
            AllReduce | Broadcast | Barrier | AllGather | AllToAll => true,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
