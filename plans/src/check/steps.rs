//! The checker's first pass: the rules that can be checked on one step alone. After it, every index
//! in every plan is known to be in bounds.

use super::{BrokenRule, Call, Violation, require};
use crate::segments::is_never_cut;
use crate::{
    Area, Collective, Form, MAX_MERGE_OPERANDS, PHASES, Partials, Range, SEGMENT_SHIFT, Step,
};

pub(super) fn check(call: &Call<'_>) -> Result<(), Violation> {
    for rank in 0..call.ranks() {
        let checker = StepChecker { call, rank };
        for (index, step) in call.plan(rank).steps.iter().enumerate() {
            checker.step(step).map_err(|broken| call.violation(broken, rank, index))?;
        }
    }
    Ok(())
}

/// Checks the steps of one rank.
struct StepChecker<'a> {
    call: &'a Call<'a>,
    rank: usize,
}

impl StepChecker<'_> {
    fn step(&self, step: &Step) -> Result<(), BrokenRule> {
        match step {
            Step::Send { peer, nth, from } => {
                self.message(*peer, *nth)?;
                self.private(from)
            }
            Step::Recv { peer, nth, into } => {
                self.message(*peer, *nth)?;
                self.result(into)
            }
            Step::RecvReduce { peer, nth, with, into } => {
                self.message(*peer, *nth)?;
                self.pairwise(with, into)
            }
            Step::Join => Ok(()),
            Step::Copy { from, into } => {
                self.exists(into)?;
                self.writable(into)?;
                self.operand(from, into)
            }
            Step::Reduce { from, with, into } => {
                self.pairwise(with, into)?;
                self.private(from)?;
                self.operand(from, into)
            }
            Step::Finish(range) => self.pairwise(range, range),
            Step::Fold { operands, into } => {
                let (count, ranks) = (operands.len(), self.call.ranks());
                self.reduces()?;
                self.result(into)?;
                require!(into.form == Form::Element, Size, "a fold cannot make {into}");
                require!(count == ranks, Contribution, "there are {ranks} ranks");
                let mut others = operands.iter().filter(|&operand| operand != into);
                others.try_for_each(|operand| self.operand(operand, into))
            }
            Step::Merge { operands, into } => self.merge(operands, into),
            Step::Signal { phase } => self.phase(*phase),
            Step::Wait { peer, phase } => self.peer(*peer).and(self.phase(*phase)),
        }
    }

    fn peer(&self, peer: usize) -> Result<(), BrokenRule> {
        require!(peer < self.call.ranks() && peer != self.rank, Bounds, "{peer} is not a peer");
        Ok(())
    }

    fn message(&self, peer: usize, nth: usize) -> Result<(), BrokenRule> {
        require!(nth >> SEGMENT_SHIFT == 0, Bounds, "message number {nth} does not fit a tag");
        self.peer(peer)
    }

    fn phase(&self, phase: u8) -> Result<(), BrokenRule> {
        require!(
            self.call.plan(self.rank).shared_cells > 0,
            Bounds,
            "the plan has no shared scratch"
        );
        require!(u64::from(phase) < PHASES, Bounds, "there are only {PHASES} phases");
        Ok(())
    }

    /// Checks that the collective may reduce. A barrier may, since it runs an allreduce of no
    /// bytes.
    fn reduces(&self) -> Result<(), BrokenRule> {
        let collective = self.call.collective;
        let reduces = collective.reduces() || collective == Collective::Barrier;
        require!(reduces, Contribution, "{collective} has no reduction");
        Ok(())
    }

    /// Checks a step that reduces two operands at a time. `with` may be the same range as `into`.
    fn pairwise(&self, with: &Range, into: &Range) -> Result<(), BrokenRule> {
        self.reduces()?;
        require!(!self.call.ordered, Order, "this algorithm may reduce only by folding");
        require!(self.call.partials == Partials::Native, Rounding, "it rounds a partial result");
        self.result(into)?;
        self.private(with)?;
        if with == into { Ok(()) } else { self.operand(with, into) }
    }

    fn merge(&self, operands: &[Range], into: &Range) -> Result<(), BrokenRule> {
        self.reduces()?;
        require!(!self.call.ordered, Order, "this algorithm may reduce only by folding");
        require!(self.call.partials != Partials::Native, Rounding, "its spec does not widen");
        let fits = (1..=MAX_MERGE_OPERANDS).contains(&operands.len());
        require!(fits, Bounds, "a merge takes 1 to {MAX_MERGE_OPERANDS} operands");
        self.result(into)?;
        for operand in operands {
            self.private(operand)?;
            if !operand.coincides(into) {
                self.apart(operand, into)?;
            }
            let same = (operand.block, operand.len) == (into.block, into.len);
            require!(same, Size, "{operand} and {into} hold different blocks");
        }
        Ok(())
    }

    /// Checks that two ranges do not overlap.
    fn apart(&self, from: &Range, into: &Range) -> Result<(), BrokenRule> {
        let apart = from.area != into.area
            || from.cell + from.cells() <= into.cell
            || into.cell + into.cells() <= from.cell;
        require!(apart, Conflict, "{from} overlaps {into}");
        Ok(())
    }

    /// Checks a range that is read while `into` is written. `into` has been checked already.
    fn operand(&self, from: &Range, into: &Range) -> Result<(), BrokenRule> {
        self.exists(from)?;
        self.apart(from, into)?;
        let size = |range| self.call.size(self.rank, range);
        require!(size(from) == size(into), Size, "{from} and {into} hold different blocks");
        Ok(())
    }

    /// Checks a range that a receive or a reduction writes.
    fn result(&self, into: &Range) -> Result<(), BrokenRule> {
        self.private(into).and_then(|()| self.writable(into))
    }

    /// Checks that `range` exists, and is not in shared scratch.
    fn private(&self, range: &Range) -> Result<(), BrokenRule> {
        let shared = matches!(range.area, Area::Shared(_));
        require!(!shared, Bounds, "only a copy, or an operand of a fold, can reach {range}");
        self.exists(range)
    }

    fn writable(&self, range: &Range) -> Result<(), BrokenRule> {
        let writable = match range.area {
            Area::Input => false,
            Area::Output => range.blocks().all(|block| self.call.is_in_result(self.rank, block)),
            Area::Scratch => true,
            Area::Shared(owner) => owner == self.rank,
        };
        require!(writable, ReadOnly, "{range} is not this rank's to write");
        Ok(())
    }

    /// Checks that `range` lies within its area, is contiguous, and has a form that the area can
    /// hold.
    fn exists(&self, range: &Range) -> Result<(), BrokenRule> {
        let (call, rank, &Range { area, cell, block, len, form }) = (self.call, self.rank, range);
        let ((plan_spec, plan), blocks) = (&call.parts[rank], call.blocks);
        let within = block < blocks && (1..=blocks - block).contains(&len);
        require!(within, Bounds, "{range} is {len} blocks from block {block}, of {blocks}");
        let adjacent = match area {
            Area::Shared(_) => false,
            _ if !call.collective.has_block_per_rank() => true,
            _ => area != Area::Scratch && is_never_cut(call.collective, plan_spec.algorithm),
        };
        require!(len == 1 || adjacent, Bounds, "the blocks of {range} need not lie end to end");
        let held = |block| {
            call.is_supplied(rank, area, block)
                || area == Area::Output && call.is_in_result(rank, block)
        };
        let exists = match area {
            Area::Input | Area::Output => cell == block && range.blocks().all(held),
            Area::Scratch => {
                cell.saturating_add(range.cells()) <= plan.scratch
                    && cell.is_multiple_of(form.width())
            }
            Area::Shared(owner) => owner < call.ranks() && cell < plan.shared_cells,
        };
        let exists = exists
            && (form == Form::Element
                || area == Area::Scratch && call.partials != Partials::Native);
        require!(exists, Bounds, "there is no {range} for block {block}");
        Ok(())
    }
}

impl Range {
    fn blocks(&self) -> std::ops::Range<usize> {
        self.block..self.block + self.len
    }
}
