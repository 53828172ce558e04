//! Verifies that the plans of all ranks, taken together, carry out their collective.
//!
//! There are three passes, and each relies on those before it: [`form`] looks at each step alone,
//! [`messages`] pairs sends with receives, and [`walk`] runs the plans on symbols.
//!
//! One run stands for every timing. A message has one possible match, and a step that could race
//! with another is a flaw whichever comes first, so all timings compute the same values. Starting a
//! step never disables another, so if one timing finishes, all do.

mod flaw;
mod form;
mod memory;
mod messages;
#[cfg(test)]
mod tests;
mod value;
mod walk;

use self::flaw::{Breach, require};
pub use self::flaw::{Flaw, Rule};
use super::{Area, Cluster, Collective, Form, Partials, Plan, PlanSpec, Range, Workload};
use crate::{AlgorithmExt, MAX_PIPELINE_DEPTH};

/// Checks a collective, given each rank's plan spec and plan in the order of the ranks.
///
/// Plans count in blocks, so the verdict holds for every size and element type.
///
/// # Errors
/// The first flaw found.
pub fn check(cluster: &Cluster, parts: &[(PlanSpec, Plan)]) -> Result<(), Flaw> {
    let call = Call::new(cluster, parts)?;
    form::check(&call)?;
    walk::check(&call, &messages::pair(&call)?)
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

/// Ranges have the same number of bytes, whatever the counts, only if these are equal.
#[derive(Clone, Copy, Default, PartialEq)]
struct Size {
    block: usize,
    /// In an all-to-all a block's size also depends on the rank that supplies it.
    supplier: usize,
    len: usize,
    form: Form,
}

impl<'a> Call<'a> {
    fn new(cluster: &Cluster, parts: &'a [(PlanSpec, Plan)]) -> Result<Self, Flaw> {
        for rank in 0..cluster.size().max(1) {
            agrees(cluster, parts, rank).map_err(|breach| breach.by(rank))?;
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

    fn ranks(&self) -> usize {
        self.parts.len()
    }

    fn plan(&self, rank: usize) -> &'a Plan {
        &self.parts[rank].1
    }

    /// The buffer in which `rank` finds the blocks that it supplies.
    fn source(&self, rank: usize) -> Area {
        if self.parts[rank].0.in_place { Area::Output } else { Area::Input }
    }

    /// Whether a cell holds some of the caller's data before the first step.
    fn is_supplied(&self, rank: usize, area: Area, block: usize) -> bool {
        area == self.source(rank) && self.collective.supplies(rank, self.root, block)
    }

    fn is_due(&self, rank: usize, block: usize) -> bool {
        self.collective.yields(rank, self.root, block)
    }

    /// The size of `range` in a step of `rank`.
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

    fn flaw(&self, breach: Breach, rank: usize, step: usize) -> Flaw {
        breach.by(rank).at(step, &self.plan(rank).steps[step])
    }
}

fn agrees(cluster: &Cluster, parts: &[(PlanSpec, Plan)], rank: usize) -> Result<(), Breach> {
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
