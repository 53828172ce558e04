//! Verifies that the plans of all ranks, taken together, carry out their collective.
//!
//! There are three passes, and each relies on those before it: [`steps`] looks at each step alone,
//! [`messages`] pairs sends with receives, and [`execute`] runs the plans on symbolic values.
//!
//! One execution stands for every timing. A message has only one possible match, and two steps that
//! could race are reported whichever comes first, so all timings compute the same values. Starting
//! a step never disables another, so if one timing finishes, all do.

mod execute;
mod memory;
mod messages;
mod steps;
#[cfg(test)]
mod tests;
mod value;
mod violation;

use self::violation::{BrokenRule, require};
pub use self::violation::{Rule, Violation};
use super::{Area, Cluster, Collective, Form, Partials, Plan, PlanSpec, Range, Workload};
use crate::{AlgorithmExt, MAX_PIPELINE_DEPTH};

/// Checks a collective, given each rank's plan spec and plan in the order of the ranks.
///
/// Plans count in blocks, so the verdict holds for every size and element type.
///
/// # Errors
/// The first violation of a [`Rule`] that is found.
pub fn check(cluster: &Cluster, parts: &[(PlanSpec, Plan)]) -> Result<(), Violation> {
    let call = Call::new(cluster, parts)?;
    steps::check(&call)?;
    execute::check(&call, &messages::pair(&call)?)
}

/// All ranks' plans, and what they agree on.
struct Call<'a> {
    parts: &'a [(PlanSpec, Plan)],
    collective: Collective,
    root: usize,
    blocks: usize,
    /// Whether the algorithm is offered for reductions that must follow the order of the ranks.
    ordered: bool,
    /// Whether it may be run on blocks of different sizes.
    uneven: bool,
    partials: Partials,
    /// How many times a contribution may be packed on its way to the result.
    packings: u8,
}

/// A symbolic size. Two ranges have the same number of bytes for every count only if theirs are
/// equal.
#[derive(Clone, Copy, Default, PartialEq)]
struct Size {
    block: usize,
    /// In an all-to-all a block's size also depends on the rank that supplies it.
    supplier: usize,
    len: usize,
    form: Form,
}

impl<'a> Call<'a> {
    fn new(cluster: &Cluster, parts: &'a [(PlanSpec, Plan)]) -> Result<Self, Violation> {
        for rank in 0..cluster.size().max(1) {
            agrees(cluster, parts, rank).map_err(|broken| broken.on_rank(rank))?;
        }
        let (PlanSpec { collective, algorithm, root, partials, .. }, Plan { blocks, .. }) =
            parts[0];
        let (uneven, ordered) = (false, false);
        let plain = Workload { collective, bytes: 0, element_size: 1, uneven, ordered, partials };
        let ordered = algorithm.fits(&Workload { ordered: true, ..plain }, cluster);
        // An all-to-all in place has even blocks.
        let uneven = algorithm.fits(&Workload { uneven: true, ..plain }, cluster)
            && !(collective == Collective::AllToAll && parts.iter().any(|part| part.0.in_place));
        let packings = match (partials, cluster.nodes().len()) {
            (Partials::Packed, 3..) if collective == Collective::Reduce => 2,
            (Partials::Packed, 2..) => 1,
            _ => 0,
        };
        Ok(Self { parts, collective, root, blocks, ordered, uneven, partials, packings })
    }

    #[inline]
    fn ranks(&self) -> usize {
        self.parts.len()
    }

    #[inline]
    fn plan(&self, rank: usize) -> &'a Plan {
        &self.parts[rank].1
    }

    /// The buffer in which `rank` finds the blocks that it supplies.
    #[inline]
    fn source(&self, rank: usize) -> Area {
        if self.parts[rank].0.in_place { Area::Output } else { Area::Input }
    }

    /// Whether a cell holds some of the caller's data before the first step.
    #[inline]
    fn is_supplied(&self, rank: usize, area: Area, block: usize) -> bool {
        area == self.source(rank) && self.collective.supplies(rank, self.root, block)
    }

    /// Whether `block` is part of the result on `rank`.
    #[inline]
    fn is_in_result(&self, rank: usize, block: usize) -> bool {
        self.collective.is_in_result(rank, self.root, block)
    }

    /// The size of `range` in a step of `rank`.
    #[inline]
    fn size(&self, rank: usize, range: &Range) -> Size {
        let &Range { area, block, len, form, .. } = range;
        match self.collective {
            Collective::AllToAll if !self.uneven => Size { len, form, ..Size::default() },
            Collective::AllToAll if area == Area::Input => {
                Size { block, supplier: rank, len, form }
            }
            Collective::AllToAll => Size { block: rank, supplier: block, len, form },
            _ => Size { block, supplier: 0, len, form },
        }
    }

    fn violation(&self, broken: BrokenRule, rank: usize, step: usize) -> Violation {
        broken.on_rank(rank).at(step, &self.plan(rank).steps[step])
    }
}

/// Checks the plan of `rank` against [`Rule::Agreement`].
fn agrees(cluster: &Cluster, parts: &[(PlanSpec, Plan)], rank: usize) -> Result<(), BrokenRule> {
    let (plans, ranks) = (parts.len(), cluster.size());
    require!(plans == ranks && ranks > 0, Agreement, "there are {plans} plans for {ranks} ranks");
    let shared = |(plan_spec, plan): &(PlanSpec, Plan)| {
        (
            PlanSpec { in_place: false, ..*plan_spec },
            plan.blocks,
            plan.shared_cells,
            plan.pipeline_depth,
        )
    };
    require!(
        shared(&parts[rank]) == shared(&parts[0]),
        Agreement,
        "its spec, blocks, pipeline depth or shared scratch differs from rank 0's"
    );
    let (PlanSpec { collective, root, .. }, Plan { blocks, shared_cells: cells, .. }) = parts[rank];
    let fewest = if collective.has_block_per_rank() { ranks } else { 1 };
    require!(root < ranks, Agreement, "its root is {root}, of {ranks} ranks");
    require!((fewest..=ranks).contains(&blocks), Agreement, "{blocks} blocks for {ranks} ranks");
    let depth = parts[rank].1.pipeline_depth;
    require!(
        depth.is_power_of_two() && depth <= MAX_PIPELINE_DEPTH,
        Agreement,
        "its pipeline depth is {depth}"
    );
    require!(cells <= ranks, Agreement, "a slot has room for {ranks} cells, not {cells}");
    require!(
        cells == 0 || cluster.shares_memory(),
        Agreement,
        "shared scratch needs shared memory"
    );
    Ok(())
}
