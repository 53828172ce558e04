//! Lets an algorithm speak of blocks, and works out where each one lies.
//!
//! A block is read from the caller's input until something is first written to it. From then on it
//! lives at home: in the output if this rank must end with it, and in scratch if not. So one
//! algorithm serves calls in place and out of place, and copies nothing that it need not.

use rustc_hash::FxHashMap;

use super::{Area, Plan, Range, Recipe, Step};

/// Consecutive blocks. Several go together only if they lie together in the caller's buffer.
pub(crate) type Blocks = std::ops::Range<usize>;

pub(crate) struct Builder {
    pub(crate) recipe: Recipe,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    plan: Plan,
    /// The area and cell of each block's latest value.
    places: Vec<(Area, usize)>,
    /// Scratch cells that can be used again, and those that can after the next join.
    free: Vec<usize>,
    freed: Vec<usize>,
    /// How many messages have gone to each peer, and come from it.
    messages: FxHashMap<usize, [usize; 2]>,
    in_flight: bool,
}

impl Builder {
    pub(crate) fn new(recipe: Recipe, rank: usize, size: usize, blocks: usize) -> Self {
        let source = if recipe.in_place { Area::Output } else { Area::Input };
        Self {
            recipe,
            rank,
            size,
            plan: Plan { steps: Vec::new(), blocks, scratch: 0, board: 0 },
            places: (0..blocks).map(|block| (source, block)).collect(),
            free: Vec::new(),
            freed: Vec::new(),
            messages: FxHashMap::default(),
            in_flight: false,
        }
    }

    pub(crate) fn yields(&self, block: usize) -> bool {
        self.recipe.collective.yields(self.rank, self.recipe.root, block)
    }

    /// Where `blocks` are now.
    pub(crate) fn place(&self, blocks: Blocks) -> Range {
        let (area, cell) = self.places[blocks.start];
        Range { area, cell, block: blocks.start, len: blocks.len() }
    }

    /// Where `blocks` are to be written, and will be from now on.
    pub(crate) fn home(&mut self, blocks: Blocks) -> Range {
        for block in blocks.clone() {
            if self.yields(block) {
                self.places[block] = (Area::Output, block);
            } else if self.places[block].0 != Area::Scratch {
                self.places[block] = (Area::Scratch, self.spare(block).cell);
            }
        }
        self.place(blocks)
    }

    /// A scratch cell the size of `block`.
    pub(crate) fn spare(&mut self, block: usize) -> Range {
        let cell = self.free.pop().unwrap_or(self.plan.scratch);
        self.plan.scratch = self.plan.scratch.max(cell + 1);
        Range { area: Area::Scratch, cell, block, len: 1 }
    }

    /// Gives every rank's slot on the board this many cells.
    pub(crate) fn use_board(&mut self, cells: usize) {
        self.plan.board = cells;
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
        let (nth, from) = (self.next(peer, 0), self.place(blocks));
        self.push(Step::Send { peer, nth, from });
    }

    /// Sends blocks whose present value this rank will not need again.
    pub(crate) fn give(&mut self, peer: usize, blocks: Blocks) {
        self.send(peer, blocks.clone());
        for block in blocks {
            if let (Area::Scratch, cell) = self.places[block] {
                self.freed.push(cell);
                self.places[block] = (Area::Input, block);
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

    pub(crate) fn recv_reduce(&mut self, peer: usize, blocks: Blocks) {
        let (nth, with, into) = (self.next(peer, 1), self.place(blocks.clone()), self.home(blocks));
        self.push(Step::RecvReduce { peer, nth, with, into });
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
        self.keep(blocks.clone());
        if self.recipe.collective.reduces() {
            self.push(Step::Finish(self.place(blocks)));
        }
    }

    /// Reduces every rank's value of `block`, given where the other ranks' lie.
    pub(crate) fn fold(&mut self, block: usize, theirs: impl Fn(usize) -> Range) {
        let own = self.place(block..block + 1);
        let operands =
            (0..self.size).map(|rank| if rank == self.rank { own } else { theirs(rank) });
        let (operands, into) = (operands.collect(), self.home(block..block + 1));
        if self.recipe.collective.reduces() {
            self.push(Step::Fold { operands, into });
        }
    }

    pub(crate) fn build(mut self) -> Plan {
        self.join();
        self.plan
    }
}
