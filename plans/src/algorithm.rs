//! The algorithms, and the choice among them: a pure function of facts that all ranks share.

use std::fmt;
use std::str::FromStr;

use tenon_transport_core::{Error, ErrorKind};

use super::Collective::{self, *};
use super::{Cluster, Partials};
use crate::SHARED_SLOT_BYTES;

/// The most ranks that a direct algorithm serves. Each rank reads every other rank's slot in shared
/// scratch, so the total cost grows as the square of their number.
const MAX_SHARED_RANKS: usize = 32;
/// Below this many bytes, the number of hops matters more than the bytes on each.
const SMALL: usize = 64 << 10;
/// The most bytes that a GPU reduces in one shot: the message's size times the number of ranks. It
/// is where vLLM changes to two shots on 4 and on 8 GPUs.
const ONE_SHOT: usize = 2 << 20;

/// An algorithm for collectives. Each implements only some of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Algorithm {
    /// Each rank writes to shared memory once, and reads the others'.
    Direct,
    /// A direct reduce-scatter, then a direct all-gather.
    DirectSplit,
    /// Ranks swap everything with partners at doubling distances.
    RecursiveDoubling,
    /// A reduce-scatter by halving, then an all-gather by doubling.
    HalvingDoubling,
    /// Data passes from each rank to the next, in a pipeline.
    Ring,
    /// Data flows up or down a tree.
    Tree,
    /// Each block goes straight to the rank that needs it. Reductions follow the order of the ranks.
    Pairwise,
    /// Within nodes, then between them, where each byte crosses as seldom as it can.
    Hierarchical,
    /// Within nodes, then in few hops between one rank of each.
    HierarchicalTree,
}

use Algorithm::*;

/// The properties of a call that decide which algorithms can run it, and which is best.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    /// The collective.
    pub collective: Collective,
    /// The size of all its blocks together.
    pub bytes: usize,
    /// The size of one element.
    pub element_size: usize,
    /// Whether the blocks differ in size.
    pub uneven: bool,
    /// Whether the reduction must see all operands at once, in the order of the ranks.
    pub ordered: bool,
    /// How the reduction keeps its partial results.
    pub partials: Partials,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Self] = &[
        Direct,
        DirectSplit,
        RecursiveDoubling,
        HalvingDoubling,
        Ring,
        Tree,
        Pairwise,
        Hierarchical,
        HierarchicalTree,
    ];

    /// Its name in the `algorithm` setting, such as `recursive-doubling`.
    pub fn name(self) -> &'static str {
        match self {
            Direct => "direct",
            DirectSplit => "direct-split",
            RecursiveDoubling => "recursive-doubling",
            HalvingDoubling => "halving-doubling",
            Ring => "ring",
            Tree => "tree",
            Pairwise => "pairwise",
            Hierarchical => "hierarchical",
            HierarchicalTree => "hierarchical-tree",
        }
    }

    /// Chooses the algorithm for a reduction of 16-bit floats in `f32`. Forwarding a partial result
    /// then takes twice the bytes, so algorithms that send only inputs win at smaller sizes.
    fn choose_widened(workload: &Workload, cluster: &Cluster) -> (Self, &'static str) {
        let fits = |algorithm: Self| algorithm.fits(workload, cluster);
        let (bytes, size) = (workload.bytes, cluster.size());
        if bytes <= SMALL && fits(HierarchicalTree) {
            return (HierarchicalTree, "the message is small, and few hops should cross nodes");
        }
        if fits(Hierarchical) && (cluster.is_layered() || bytes / size >= SMALL / 4) {
            return (Hierarchical, "each byte should cross between nodes as seldom as it can");
        }
        match workload.collective {
            AllReduce if cluster.is_crowded() && bytes <= 2 * SMALL => {
                (Tree, "ranks outnumber CPUs, so the fewest messages win")
            }
            AllReduce if bytes <= SMALL / 2 => {
                (RecursiveDoubling, "the message is small, so the fewest hops win")
            }
            AllReduce if size > 4 && bytes / size < SMALL / 4 => {
                (HalvingDoubling, "a message to each rank would be too small to pay")
            }
            Reduce if cluster.is_crowded() || size == 3 || bytes / size < SMALL / 4 => {
                (Tree, "it sends the fewest messages, and few of them as f32")
            }
            _ => (Pairwise, "no partial result travels, so none is rounded or sent as f32"),
        }
    }
}

/// The choice among algorithms. These are not inherent methods because users see [`Algorithm`], and
/// a group makes the choice for them.
pub trait AlgorithmExt: Sized {
    /// Whether this algorithm can carry out the call on `cluster`.
    fn fits(self, workload: &Workload, cluster: &Cluster) -> bool;

    /// The algorithm for a call, and the reason for it. A `preferred` one is taken where it fits.
    fn choose(
        workload: &Workload,
        cluster: &Cluster,
        preferred: Option<Self>,
    ) -> (Self, &'static str);

    /// Like [`choose`](Self::choose), for a call on GPUs, whose `cluster` must not share memory.
    /// There the direct algorithms need only one node, and are for collectives in which all ranks send even blocks.
    fn choose_on_gpu(
        workload: &Workload,
        cluster: &Cluster,
        preferred: Option<Self>,
    ) -> (Self, &'static str);
}

impl AlgorithmExt for Algorithm {
    fn choose_on_gpu(
        workload: &Workload,
        cluster: &Cluster,
        preferred: Option<Self>,
    ) -> (Self, &'static str) {
        let Workload { collective, bytes, uneven, .. } = *workload;
        let is_direct = cluster.nodes().len() == 1
            && (2..=MAX_SHARED_RANKS).contains(&cluster.size())
            && matches!(collective, AllReduce | AllGather | ReduceScatter | AllToAll)
            && !uneven;
        let preferred = preferred.filter(|&algorithm| match algorithm {
            Direct => is_direct,
            DirectSplit => is_direct && collective == AllReduce,
            other => other.fits(workload, cluster),
        });
        match preferred {
            Some(preferred) => (preferred, "the `algorithm` setting asks for it"),
            None if !is_direct => Self::choose(workload, cluster, None),
            None if collective == AllReduce
                && cluster.size() > 2
                && bytes > ONE_SHOT / cluster.size() =>
            {
                (DirectSplit, "the GPUs are on one node, and each should reduce only its part")
            }
            None => (Direct, "the GPUs are on one node"),
        }
    }

    fn fits(self, workload: &Workload, cluster: &Cluster) -> bool {
        let &Workload { collective, element_size, uneven, ordered, partials, .. } = workload;
        let size = cluster.size();
        // In an uneven all-to-all no rank knows how many rounds the others need.
        let shared = cluster.shares_memory()
            && (2..=MAX_SHARED_RANKS).contains(&size)
            && element_size <= SHARED_SLOT_BYTES / MAX_SHARED_RANKS
            && !(uneven && collective == AllToAll);
        match (self, collective) {
            (Direct, _) | (DirectSplit, AllReduce) => shared,
            (Pairwise, _) => collective != Broadcast,
            _ if ordered => false,
            (RecursiveDoubling | Tree, AllReduce | Barrier) | (HalvingDoubling, AllReduce) => true,
            (RecursiveDoubling, AllGather) => size.is_power_of_two() && !uneven,
            (Tree, Reduce | Broadcast) => true,
            (Ring, AllReduce | Reduce | Broadcast | AllGather | ReduceScatter) => true,
            (Hierarchical, Reduce) if partials != Partials::Native => cluster.nodes().len() > 1,
            (Hierarchical, AllReduce | Reduce | Broadcast | AllGather | ReduceScatter)
            | (HierarchicalTree, AllReduce | Reduce | Broadcast | Barrier) => cluster.is_layered(),
            _ => false,
        }
    }

    fn choose(
        workload: &Workload,
        cluster: &Cluster,
        preferred: Option<Self>,
    ) -> (Self, &'static str) {
        let fits = |algorithm: Self| algorithm.fits(workload, cluster);
        let (bytes, size) = (workload.bytes, cluster.size());
        let small = bytes <= SMALL;
        if let Some(preferred) = preferred.filter(|&preferred| fits(preferred)) {
            return (preferred, "the `algorithm` setting asks for it");
        }
        if fits(Direct) {
            return if size > 2 && bytes > (32 << 10) / size && fits(DirectSplit) {
                (DirectSplit, "the ranks share memory, and each should reduce only its part")
            } else {
                (Direct, "the ranks share memory")
            };
        }
        if workload.ordered {
            return (Pairwise, "the reduction must see all operands in the order of the ranks");
        }
        // Two ranks exchange no partial results, so widening does not affect their choice.
        if workload.partials != Partials::Native && size > 2 {
            return Self::choose_widened(workload, cluster);
        }
        if small && fits(HierarchicalTree) {
            return (HierarchicalTree, "the message is small, and few hops should cross nodes");
        }
        if fits(Hierarchical) {
            return (Hierarchical, "each byte should cross between nodes as seldom as it can");
        }
        // These algorithms save hops by sending more messages, which pays only on very few ranks.
        let few_and_crowded = cluster.is_crowded() && (3..=4).contains(&size);
        match workload.collective {
            AllReduce if few_and_crowded && (SMALL / 4..=SMALL).contains(&bytes) => {
                (RecursiveDoubling, "ranks outnumber CPUs, and a tree would leave some idle")
            }
            AllReduce if few_and_crowded && (SMALL..=16 * SMALL).contains(&bytes) => {
                (Pairwise, "ranks outnumber CPUs, so each hop waits for one, and this has two")
            }
            AllReduce | Barrier if cluster.is_crowded() && size > 2 && bytes <= 2 * SMALL => {
                (Tree, "ranks outnumber CPUs, so the fewest messages win")
            }
            AllReduce | Barrier if small || (size == 2 && bytes <= 2 * SMALL) => {
                (RecursiveDoubling, "the message is small, so the fewest hops win")
            }
            AllReduce
                if size > 3
                    && bytes / size <= if size.is_power_of_two() { 8 * SMALL } else { SMALL } =>
            {
                (HalvingDoubling, "the pieces of a ring would be too small to fill it")
            }
            Reduce | Broadcast if bytes / size < SMALL => {
                (Tree, "the message is too small to fill a pipeline")
            }
            AllGather if small && fits(RecursiveDoubling) => {
                (RecursiveDoubling, "the message is small, so the fewest hops win")
            }
            AllGather | ReduceScatter if small && size <= 8 => {
                (Pairwise, "with few ranks, one hop wins")
            }
            Gather | Scatter | AllToAll => {
                (Pairwise, "each block has one source and one destination")
            }
            _ => (Ring, "a pipeline keeps every link busy with the fewest bytes"),
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let spelling = name.replace('_', "-");
        let named = |algorithm: &Self| algorithm.name().eq_ignore_ascii_case(&spelling);
        Self::ALL.iter().copied().find(named).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|algorithm| algorithm.name()).collect();
            let message =
                format!("there is no algorithm {name:?}; choose from auto, {}", names.join(", "));
            Error::new(ErrorKind::Config, message)
        })
    }
}
