//! The rules that a step keeps or breaks by itself. After this pass, every index is in bounds.

use super::{Breach, Call, Flaw, require};
use crate::segments::is_never_cut;
use crate::{
    Area, Collective, Form, MAX_MERGE_OPERANDS, PHASES, Partials, Range, SEGMENT_SHIFT, Step,
};

pub(super) fn check(call: &Call<'_>) -> Result<(), Flaw> {
    for rank in 0..call.ranks() {
        let seat = Seat { call, rank };
        for (index, step) in call.plan(rank).steps.iter().enumerate() {
            seat.step(step).map_err(|breach| call.flaw(breach, rank, index))?;
        }
    }
    Ok(())
}

struct Seat<'a> {
    call: &'a Call<'a>,
    rank: usize,
}

impl Seat<'_> {
    fn step(&self, step: &Step) -> Result<(), Breach> {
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

    fn peer(&self, peer: usize) -> Result<(), Breach> {
        require!(peer < self.call.ranks() && peer != self.rank, Bounds, "{peer} is not a peer");
        Ok(())
    }

    fn message(&self, peer: usize, nth: usize) -> Result<(), Breach> {
        require!(nth >> SEGMENT_SHIFT == 0, Bounds, "message number {nth} does not fit a tag");
        self.peer(peer)
    }

    fn phase(&self, phase: u8) -> Result<(), Breach> {
        require!(
            self.call.plan(self.rank).shared_cells > 0,
            Bounds,
            "the plan has no shared scratch"
        );
        require!(u64::from(phase) < PHASES, Bounds, "there are only {PHASES} phases");
        Ok(())
    }

    /// A barrier has no bytes, so it may borrow the plan of an allreduce.
    fn reduces(&self) -> Result<(), Breach> {
        let collective = self.call.collective;
        let reduces = collective.reduces() || collective == Collective::Barrier;
        require!(reduces, Contribution, "{collective} has no reduction");
        Ok(())
    }

    /// Part of a reduction made two operands at a time. It may work in place.
    fn pairwise(&self, with: &Range, into: &Range) -> Result<(), Breach> {
        self.reduces()?;
        require!(!self.call.ordered, Order, "this algorithm may reduce only by folding");
        require!(self.call.partials == Partials::Native, Rounding, "it rounds a partial result");
        self.result(into)?;
        self.private(with)?;
        if with == into { Ok(()) } else { self.operand(with, into) }
    }

    fn merge(&self, operands: &[Range], into: &Range) -> Result<(), Breach> {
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

    fn apart(&self, from: &Range, into: &Range) -> Result<(), Breach> {
        let apart = from.area != into.area
            || from.cell + from.cells() <= into.cell
            || into.cell + into.cells() <= from.cell;
        require!(apart, Conflict, "{from} overlaps {into}");
        Ok(())
    }

    /// A range that is read while `into`, which exists, is written.
    fn operand(&self, from: &Range, into: &Range) -> Result<(), Breach> {
        self.exists(from)?;
        self.apart(from, into)?;
        let size = |range| self.call.size(self.rank, range);
        require!(size(from) == size(into), Size, "{from} and {into} hold different blocks");
        Ok(())
    }

    fn result(&self, into: &Range) -> Result<(), Breach> {
        self.private(into).and_then(|()| self.writable(into))
    }

    fn private(&self, range: &Range) -> Result<(), Breach> {
        let shared = matches!(range.area, Area::Shared(_));
        require!(!shared, Bounds, "only a copy, or an operand of a fold, can reach {range}");
        self.exists(range)
    }

    fn writable(&self, range: &Range) -> Result<(), Breach> {
        let writable = match range.area {
            Area::Input => false,
            Area::Output => range.blocks().all(|block| self.call.is_due(self.rank, block)),
            Area::Scratch => true,
            Area::Shared(owner) => owner == self.rank,
        };
        require!(writable, ReadOnly, "{range} is not this rank's to write");
        Ok(())
    }

    fn exists(&self, range: &Range) -> Result<(), Breach> {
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
            call.is_supplied(rank, area, block) || area == Area::Output && call.is_due(rank, block)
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
