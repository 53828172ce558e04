//! The functions that make plans, one family of algorithms to a file. They do no I/O and know no
//! sizes.
//!
//! Each family offers its phases, such as a reduce-scatter, over any [`Team`] of ranks. A
//! hierarchical algorithm composes those phases over the teams within and between nodes.

mod builder;
mod direct;
mod doubling;
mod hierarchical;
mod pairwise;
mod ring;
mod tree;

use self::builder::Builder;
use crate::plan::Blocks;
use crate::{Algorithm, Cluster, Collective, Form, Partials, Plan, PlanSpec};

/// An ordered subset of the group's ranks that includes this rank, like a team in UCC or OpenSHMEM.
struct Team {
    ranks: Vec<usize>,
    /// This rank's index in `ranks`.
    me: usize,
    /// How many ranks' inputs each member has reduced in earlier phases. Empty if only its own.
    weights: Vec<usize>,
}

impl Team {
    /// The team of `ranks`, if this rank is one of them.
    fn of(ranks: impl IntoIterator<Item = usize>, plan: &Builder) -> Option<Self> {
        let ranks: Vec<_> = ranks.into_iter().collect();
        let me = ranks.iter().position(|&rank| rank == plan.rank)?;
        Some(Self { ranks, me, weights: Vec::new() })
    }

    fn everyone(plan: &Builder) -> Self {
        Self { ranks: (0..plan.size).collect(), me: plan.rank, weights: Vec::new() }
    }

    /// Rotates the team so that the rank `first` has index 0. Does nothing if it is not a member.
    fn rooted_at(mut self, first: usize) -> Self {
        let turn = self.ranks.iter().position(|&rank| rank == first).unwrap_or(0);
        self.ranks.rotate_left(turn);
        if !self.weights.is_empty() {
            self.weights.rotate_left(turn);
        }
        self.me = (self.me + self.len() - turn) % self.len();
        self
    }

    /// Records that each member has already reduced the inputs of the corresponding one of `nodes`.
    fn representing<'a>(self, nodes: impl IntoIterator<Item = &'a Vec<usize>>) -> Self {
        Self { weights: nodes.into_iter().map(Vec::len).collect(), ..self }
    }

    /// The form in which the member at `index` sends the value that it had when this phase began.
    fn first_form(&self, plan: &Builder, index: usize) -> Form {
        plan.packed(self.weights.get(index).copied().unwrap_or(1))
    }

    fn len(&self) -> usize {
        self.ranks.len()
    }

    /// The index `distance` places after this rank's, around the team.
    fn after(&self, distance: usize) -> usize {
        (self.me + distance) % self.len()
    }

    /// The index `distance` places before this rank's, around the team.
    fn before(&self, distance: usize) -> usize {
        self.after(self.len() - distance % self.len())
    }
}

/// Maps a member's index in a team to the blocks that it owns in a reduce-scatter or all-gather.
type BlocksOf<'a> = &'a dyn Fn(usize) -> Vec<usize>;

/// The usual [`BlocksOf`], in which member `i` owns block `i`.
fn own_block(index: usize) -> Vec<usize> {
    vec![index]
}

fn one(block: usize) -> Blocks {
    block..block + 1
}

impl Plan {
    /// The plan of `rank`. The plan spec's algorithm must [fit](crate::AlgorithmExt::fits).
    pub fn new(plan_spec: PlanSpec, cluster: &Cluster, rank: usize) -> Self {
        plan(plan_spec, cluster, rank)
    }
}

fn plan(plan_spec: PlanSpec, cluster: &Cluster, rank: usize) -> Plan {
    let size = cluster.size();
    let start = |blocks| {
        let blocks = if plan_spec.collective.has_block_per_rank() { size } else { blocks };
        Builder::new(plan_spec, rank, size, blocks)
    };
    let mut plan = match plan_spec.algorithm {
        Algorithm::Direct => direct::plan(start(1)),
        Algorithm::DirectSplit => direct::split(start(size)),
        Algorithm::RecursiveDoubling => doubling::plan(start(1)),
        Algorithm::HalvingDoubling => doubling::halving(start(doubling::core(size))),
        Algorithm::Ring => {
            ring::plan(start(if plan_spec.collective.has_root() { 1 } else { size }))
        }
        Algorithm::Tree => tree::plan(start(1)),
        Algorithm::Pairwise => pairwise::plan(start(size)),
        Algorithm::Hierarchical if !plan_spec.collective.has_root() => {
            hierarchical::rails(start(hierarchical::blocks(cluster)), cluster)
        }
        Algorithm::Hierarchical if plan_spec.partials != Partials::Native => {
            hierarchical::widened_reduce(start(cluster.nodes().len() - 1), cluster)
        }
        Algorithm::Hierarchical | Algorithm::HierarchicalTree => {
            hierarchical::leaders(start(1), cluster)
        }
    };
    if plan_spec.collective == Collective::Broadcast {
        plan.copy_to_destination(0..1);
    }
    // Ranks that share CPUs gain nothing from a deep pipeline, and the operands that wait in its
    // scratch memory would push each other out of the caches.
    let is_shallow = plan.widens() && cluster.is_crowded();
    let plan = plan.build();
    if is_shallow && plan.scratch > 0 { Plan { pipeline_depth: 2, ..plan } } else { plan }
}
