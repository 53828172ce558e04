//! Builds a plan. An algorithm names blocks, and the builder tracks where each one is stored.
//!
//! A block is read from the caller's input until something is first written to it. From then on it
//! is at its *destination*: the output if it is part of this rank's result, and scratch if not. So
//! one algorithm serves calls in place and out of place, with no needless copy.
//!
//! One algorithm also serves every kind of [`Partials`]. A plan that widens does not reduce an
//! operand as it arrives, but leaves it in scratch. All the unmerged operands of a block are merged
//! in one pass, when the block is next sent or finished. The algorithm must have joined by then.

use crate::plan::Blocks;
use crate::{
    Area, Form, MAX_MERGE_OPERANDS, MAX_PIPELINE_DEPTH, Partials, Plan, PlanSpec, Range, Step,
};

pub(crate) struct Builder {
    pub(crate) plan_spec: PlanSpec,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    plan: Plan,
    /// Where each block's latest value is.
    locations: Vec<Range>,
    /// The operands that each block has yet to be merged with.
    unmerged: Vec<Vec<Range>>,
    /// Scratch that can be used again, one block to an entry.
    free: Vec<Range>,
    /// Scratch that is being sent, and can be used again after the next join.
    free_after_join: Vec<Range>,
    /// How many messages have gone to each peer, and come from it.
    messages: Vec<[usize; 2]>,
    /// Whether a send or receive has started since the last join.
    in_flight: bool,
}

/// A block in one of the caller's buffers.
fn user_block(area: Area, block: usize) -> Range {
    Range { area, cell: block, block, len: 1, form: Form::Element }
}

impl Builder {
    pub(crate) fn new(plan_spec: PlanSpec, rank: usize, size: usize, blocks: usize) -> Self {
        let source = if plan_spec.in_place { Area::Output } else { Area::Input };
        Self {
            plan_spec,
            rank,
            size,
            plan: Plan {
                steps: Vec::new(),
                blocks,
                scratch: 0,
                shared_cells: 0,
                pipeline_depth: MAX_PIPELINE_DEPTH,
            },
            locations: (0..blocks).map(|block| user_block(source, block)).collect(),
            unmerged: vec![Vec::new(); blocks],
            free: Vec::new(),
            free_after_join: Vec::new(),
            messages: vec![[0; 2]; size],
            in_flight: false,
        }
    }

    /// Whether `block` is part of this rank's result.
    pub(crate) fn is_in_result(&self, block: usize) -> bool {
        self.plan_spec.collective.is_in_result(self.rank, self.plan_spec.root, block)
    }

    /// Whether partial results are kept in `f32`.
    pub(crate) fn widens(&self) -> bool {
        self.plan_spec.partials != Partials::Native
    }

    /// The form in which a peer sends a block, given whether it has reduced anything into it.
    pub(crate) fn form(&self, is_partial: bool) -> Form {
        if is_partial && self.widens() { Form::Wide } else { Form::Element }
    }

    /// The smallest form for a partial result that combines the inputs of `ranks` ranks.
    pub(crate) fn packed(&self, ranks: usize) -> Form {
        match self.plan_spec.partials {
            Partials::Packed if ranks > 1 => Form::Packed(ranks as u32),
            _ => self.form(ranks > 1),
        }
    }

    /// Where `blocks` are now.
    pub(crate) fn location(&self, blocks: Blocks) -> Range {
        self.locations[blocks.start].part(blocks)
    }

    /// Where the next value of `blocks` must be written. Later steps read them from there.
    pub(crate) fn destination(&mut self, blocks: Blocks) -> Range {
        for block in blocks.clone() {
            if self.is_in_result(block) {
                self.locations[block] = user_block(Area::Output, block);
            } else if self.locations[block].area != Area::Scratch {
                self.locations[block] = self.alloc_cell(block);
            }
        }
        self.location(blocks)
    }

    /// Allocates a scratch cell the size of `block`.
    pub(crate) fn alloc_cell(&mut self, block: usize) -> Range {
        self.alloc_cells(block..block + 1, Form::Element)
    }

    fn alloc_cells(&mut self, blocks: Blocks, form: Form) -> Range {
        let fits = |free: &Range| blocks.len() == 1 && free.form.width() == form.width();
        let cell = match self.free.iter().rposition(fits) {
            Some(index) => self.free.remove(index).cell,
            // An even cell is aligned for `f32`.
            None => self.plan.scratch.next_multiple_of(form.width()),
        };
        let range =
            Range { area: Area::Scratch, cell, block: blocks.start, len: blocks.len(), form };
        self.plan.scratch = self.plan.scratch.max(cell + range.cells());
        range
    }

    /// Gives every rank's slot in shared scratch this many cells.
    pub(crate) fn use_shared_scratch(&mut self, cells: usize) {
        self.plan.shared_cells = cells;
    }

    pub(crate) fn push(&mut self, step: Step) {
        self.plan.steps.push(step);
    }

    /// Numbers the next message to `peer` (direction 0) or from it (direction 1).
    fn number_message(&mut self, peer: usize, direction: usize) -> usize {
        self.in_flight = true;
        let count = &mut self.messages[peer][direction];
        std::mem::replace(count, *count + 1)
    }

    pub(crate) fn send(&mut self, peer: usize, blocks: Blocks) {
        if !self.unmerged[blocks.start].is_empty() {
            self.convert(blocks.clone(), Form::Wide);
        }
        let (nth, from) = (self.number_message(peer, 0), self.location(blocks));
        self.push(Step::Send { peer, nth, from });
    }

    /// Sends `blocks`, and frees their scratch at the next join. This rank must not read their
    /// present value again.
    pub(crate) fn send_and_free(&mut self, peer: usize, blocks: Blocks) {
        self.send(peer, blocks.clone());
        for block in blocks {
            if self.locations[block].area == Area::Scratch {
                self.free_after_join.push(self.locations[block]);
                self.locations[block] = user_block(Area::Input, block);
            }
        }
    }

    pub(crate) fn recv(&mut self, peer: usize, blocks: Blocks) {
        let into = self.destination(blocks);
        self.recv_into(peer, into);
    }

    pub(crate) fn recv_into(&mut self, peer: usize, into: Range) {
        let nth = self.number_message(peer, 1);
        self.push(Step::Recv { peer, nth, into });
    }

    /// Receives an operand of `blocks`, which `peer` sends in `form`.
    pub(crate) fn recv_reduce(&mut self, peer: usize, blocks: Blocks, form: Form) {
        if self.widens() {
            let operand = self.alloc_cells(blocks.clone(), form);
            blocks.for_each(|block| self.unmerged[block].push(operand.part(block..block + 1)));
            return self.recv_into(peer, operand);
        }
        let (nth, with, into) =
            (self.number_message(peer, 1), self.location(blocks.clone()), self.destination(blocks));
        self.push(Step::RecvReduce { peer, nth, with, into });
    }

    /// Prepares each of `runs` for another [`recv_reduce`](Self::recv_reduce). Two reductions into
    /// one block must not be in flight together, so this joins. A plan that widens only stores its
    /// operands, so it joins and merges only when a merge could take no more.
    pub(crate) fn prepare_to_reduce(&mut self, runs: impl IntoIterator<Item = Blocks>) {
        if !self.widens() {
            return self.join();
        }
        for blocks in runs {
            if 1 + self.unmerged[blocks.start].len() == MAX_MERGE_OPERANDS {
                self.join();
                self.convert(blocks, Form::Wide);
            }
        }
    }

    /// Brings the partial result of `blocks` into `form`, which a peer expects. A plan that does
    /// not widen, and a block that nothing has been reduced into, are in [`Form::Element`] already.
    pub(crate) fn convert(&mut self, blocks: Blocks, form: Form) {
        if self.locations[blocks.start].form != form || !self.unmerged[blocks.start].is_empty() {
            let into = self.scratch_for_merge(blocks, form);
            self.merge(into);
        }
    }

    /// Where a merge should leave `blocks`: over an operand if it can, since that is in the cache.
    fn scratch_for_merge(&mut self, blocks: Blocks, form: Form) -> Range {
        let fits = |operand: &&Range| operand.form.width() == form.width();
        match self.unmerged[blocks.start].iter().find(fits) {
            Some(operand) => Range { form, ..operand.part(blocks) },
            None => self.alloc_cells(blocks, form),
        }
    }

    /// Merges the blocks of `into` with their unmerged operands, and frees the scratch that those
    /// held.
    fn merge(&mut self, into: Range) {
        let blocks = into.block..into.block + into.len;
        let all = std::iter::once(&self.locations[into.block]).chain(&self.unmerged[into.block]);
        let operands = all.map(|first| first.part(blocks.clone())).collect();
        self.push(Step::Merge { operands, into });
        for block in blocks {
            let new = into.part(block..block + 1);
            let old = std::mem::replace(&mut self.locations[block], new);
            let consumed = self.unmerged[block].drain(..).chain([old]);
            self.free
                .extend(consumed.filter(|old| old.area == Area::Scratch && !old.coincides(&new)));
        }
    }

    /// Waits for the sends and receives in flight, if there are any.
    pub(crate) fn join(&mut self) {
        if std::mem::take(&mut self.in_flight) {
            self.push(Step::Join);
            self.free.append(&mut self.free_after_join);
        }
    }

    pub(crate) fn copy(&mut self, from: Range, into: Range) {
        if from != into {
            self.push(Step::Copy { from, into });
        }
    }

    /// Copies `blocks` to their destination, if they are still in the input.
    pub(crate) fn copy_to_destination(&mut self, blocks: Blocks) {
        let (from, into) = (self.location(blocks.clone()), self.destination(blocks));
        self.copy(from, into);
    }

    /// Completes the reduction of `blocks`, which must hold every rank's contribution.
    pub(crate) fn finish(&mut self, blocks: Blocks) {
        if self.widens() {
            let into = match self.is_in_result(blocks.start) {
                true => user_block(Area::Output, blocks.start).part(blocks),
                false => self.scratch_for_merge(blocks, Form::Element),
            };
            return self.merge(into);
        }
        self.copy_to_destination(blocks.clone());
        if self.plan_spec.collective.reduces() {
            self.push(Step::Finish(self.location(blocks)));
        }
    }

    /// Reduces every rank's value of `block`, given where the other ranks' lie.
    pub(crate) fn fold(&mut self, block: usize, theirs: impl Fn(usize) -> Range) {
        let own = self.location(block..block + 1);
        let operands =
            (0..self.size).map(|rank| if rank == self.rank { own } else { theirs(rank) });
        let (operands, into) = (operands.collect(), self.destination(block..block + 1));
        if self.plan_spec.collective.reduces() {
            self.push(Step::Fold { operands, into });
        }
    }

    pub(crate) fn build(mut self) -> Plan {
        self.join();
        self.plan
    }
}
