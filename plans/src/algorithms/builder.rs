//! Lets an algorithm speak of blocks, and works out where each one lies.
//!
//! A block is read from the caller's input until something is first written to it. From then on it
//! lives at home: in the output if this rank must end with it, and in scratch if not. So one
//! algorithm serves calls in place and out of place, and copies nothing that it need not.
//!
//! One algorithm also serves every kind of [`Partials`]. A plan that widens does not reduce an
//! operand as it arrives, but leaves it in scratch. It merges all that a block has gathered in one
//! pass, when the block is next sent or finished. The algorithm must have joined by then.

use rustc_hash::FxHashMap;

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
    places: Vec<Range>,
    /// The operands that each block has yet to be merged with.
    gathered: Vec<Vec<Range>>,
    /// Scratch that can be used again, and that can after the next join, a block at a time.
    free: Vec<Range>,
    freed: Vec<Range>,
    /// How many messages have gone to each peer, and come from it.
    messages: FxHashMap<usize, [usize; 2]>,
    in_flight: bool,
}

/// A block in one of the caller's buffers.
fn callers(area: Area, block: usize) -> Range {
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
            places: (0..blocks).map(|block| callers(source, block)).collect(),
            gathered: vec![Vec::new(); blocks],
            free: Vec::new(),
            freed: Vec::new(),
            messages: FxHashMap::default(),
            in_flight: false,
        }
    }

    pub(crate) fn yields(&self, block: usize) -> bool {
        self.plan_spec.collective.yields(self.rank, self.plan_spec.root, block)
    }

    /// Whether partial results are kept in `f32`.
    pub(crate) fn widens(&self) -> bool {
        self.plan_spec.partials != Partials::Native
    }

    /// The form in which a peer sends a block, given whether it has reduced anything into it.
    pub(crate) fn form(&self, is_partial: bool) -> Form {
        if is_partial && self.widens() { Form::Wide } else { Form::Element }
    }

    /// The smallest form for the partial result of so many ranks.
    pub(crate) fn packed(&self, ranks: usize) -> Form {
        match self.plan_spec.partials {
            Partials::Packed if ranks > 1 => Form::Packed(ranks as u32),
            _ => self.form(ranks > 1),
        }
    }

    /// Where `blocks` are now.
    pub(crate) fn place(&self, blocks: Blocks) -> Range {
        self.places[blocks.start].part(blocks)
    }

    /// Where `blocks` are to be written, and will be from now on.
    pub(crate) fn home(&mut self, blocks: Blocks) -> Range {
        for block in blocks.clone() {
            if self.yields(block) {
                self.places[block] = callers(Area::Output, block);
            } else if self.places[block].area != Area::Scratch {
                self.places[block] = self.spare(block);
            }
        }
        self.place(blocks)
    }

    /// A scratch cell the size of `block`.
    pub(crate) fn spare(&mut self, block: usize) -> Range {
        self.spares(block..block + 1, Form::Element)
    }

    fn spares(&mut self, blocks: Blocks, form: Form) -> Range {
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

    /// Gives every rank's slot on the board this many cells.
    pub(crate) fn use_board(&mut self, cells: usize) {
        self.plan.shared_cells = cells;
    }

    pub(crate) fn push(&mut self, step: Step) {
        self.plan.steps.push(step);
    }

    fn next(&mut self, peer: usize, direction: usize) -> usize {
        self.in_flight = true;
        let count = &mut self.messages.entry(peer).or_default()[direction];
        std::mem::replace(count, *count + 1)
    }

    pub(crate) fn send(&mut self, peer: usize, blocks: Blocks) {
        if !self.gathered[blocks.start].is_empty() {
            self.convert(blocks.clone(), Form::Wide);
        }
        let (nth, from) = (self.next(peer, 0), self.place(blocks));
        self.push(Step::Send { peer, nth, from });
    }

    /// Sends blocks whose present value this rank will not need again.
    pub(crate) fn give(&mut self, peer: usize, blocks: Blocks) {
        self.send(peer, blocks.clone());
        for block in blocks {
            if self.places[block].area == Area::Scratch {
                self.freed.push(self.places[block]);
                self.places[block] = callers(Area::Input, block);
            }
        }
    }

    pub(crate) fn recv(&mut self, peer: usize, blocks: Blocks) {
        let into = self.home(blocks);
        self.recv_into(peer, into);
    }

    pub(crate) fn recv_into(&mut self, peer: usize, into: Range) {
        let nth = self.next(peer, 1);
        self.push(Step::Recv { peer, nth, into });
    }

    /// Receives an operand of `blocks`, which `peer` sends in `form`.
    pub(crate) fn recv_reduce(&mut self, peer: usize, blocks: Blocks, form: Form) {
        if self.widens() {
            let operand = self.spares(blocks.clone(), form);
            blocks.for_each(|block| self.gathered[block].push(operand.part(block..block + 1)));
            return self.recv_into(peer, operand);
        }
        let (nth, with, into) = (self.next(peer, 1), self.place(blocks.clone()), self.home(blocks));
        self.push(Step::RecvReduce { peer, nth, with, into });
    }

    /// Gets each of `runs` ready for another [`recv_reduce`](Self::recv_reduce). That takes a join,
    /// unless the plan widens and a merge can take more operands than they have gathered.
    pub(crate) fn make_room(&mut self, runs: impl IntoIterator<Item = Blocks>) {
        if !self.widens() {
            return self.join();
        }
        for blocks in runs {
            if 1 + self.gathered[blocks.start].len() == MAX_MERGE_OPERANDS {
                self.join();
                self.convert(blocks, Form::Wide);
            }
        }
    }

    /// Brings the partial result of `blocks` into `form`, which a peer expects. A plan that does
    /// not widen, and a block that nothing has been reduced into, are in [`Form::Element`] already.
    pub(crate) fn convert(&mut self, blocks: Blocks, form: Form) {
        if self.places[blocks.start].form != form || !self.gathered[blocks.start].is_empty() {
            let into = self.scratch_for_merge(blocks, form);
            self.merge(into);
        }
    }

    /// Where a merge should leave `blocks`: over an operand if it can, since that is in the cache.
    fn scratch_for_merge(&mut self, blocks: Blocks, form: Form) -> Range {
        let fits = |operand: &&Range| operand.form.width() == form.width();
        match self.gathered[blocks.start].iter().find(fits) {
            Some(operand) => Range { form, ..operand.part(blocks) },
            None => self.spares(blocks, form),
        }
    }

    /// Merges some blocks with what they have gathered. From now on they are at `into`.
    fn merge(&mut self, into: Range) {
        let blocks = into.block..into.block + into.len;
        let all = std::iter::once(&self.places[into.block]).chain(&self.gathered[into.block]);
        let operands = all.map(|first| first.part(blocks.clone())).collect();
        self.push(Step::Merge { operands, into });
        for block in blocks {
            let new = into.part(block..block + 1);
            let old = std::mem::replace(&mut self.places[block], new);
            let spent = self.gathered[block].drain(..).chain([old]);
            self.free.extend(spent.filter(|old| old.area == Area::Scratch && !old.coincides(&new)));
        }
    }

    pub(crate) fn join(&mut self) {
        if std::mem::take(&mut self.in_flight) {
            self.push(Step::Join);
            self.free.append(&mut self.freed);
        }
    }

    pub(crate) fn copy(&mut self, from: Range, into: Range) {
        if from != into {
            self.push(Step::Copy { from, into });
        }
    }

    /// Brings `blocks` home if they are still in the input.
    pub(crate) fn keep(&mut self, blocks: Blocks) {
        let (from, into) = (self.place(blocks.clone()), self.home(blocks));
        self.copy(from, into);
    }

    /// Completes the reduction of `blocks`, which now hold every rank's share.
    pub(crate) fn finish(&mut self, blocks: Blocks) {
        if self.widens() {
            let into = match self.yields(blocks.start) {
                true => callers(Area::Output, blocks.start).part(blocks),
                false => self.scratch_for_merge(blocks, Form::Element),
            };
            return self.merge(into);
        }
        self.keep(blocks.clone());
        if self.plan_spec.collective.reduces() {
            self.push(Step::Finish(self.place(blocks)));
        }
    }

    /// Reduces every rank's value of `block`, given where the other ranks' lie.
    pub(crate) fn fold(&mut self, block: usize, theirs: impl Fn(usize) -> Range) {
        let own = self.place(block..block + 1);
        let operands =
            (0..self.size).map(|rank| if rank == self.rank { own } else { theirs(rank) });
        let (operands, into) = (operands.collect(), self.home(block..block + 1));
        if self.plan_spec.collective.reduces() {
            self.push(Step::Fold { operands, into });
        }
    }

    pub(crate) fn build(mut self) -> Plan {
        self.join();
        self.plan
    }
}
