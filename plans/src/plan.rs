//! One rank's plan for a collective: its steps, and the memory that they name.

use tenon_cpu_kernels::Form;

use crate::{Algorithm, Collective, Partials};

/// Consecutive blocks. Several go together only if they lie together in the caller's buffer.
pub(crate) type Blocks = std::ops::Range<usize>;

/// The memory that a [`Range`] refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Area {
    /// The caller's input. A call in place has none.
    Input,
    /// The caller's output, or its only buffer.
    Output,
    /// This rank's private memory.
    Scratch,
    /// The given rank's slot in shared scratch memory. Only that rank writes it.
    Shared(usize),
}

/// Consecutive blocks in the cells of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    /// The memory.
    pub area: Area,
    /// The first cell. In the caller's buffers, cells are numbered like blocks.
    pub cell: usize,
    /// The block in the first cell, which decides its size.
    pub block: usize,
    /// The number of blocks.
    pub len: usize,
    /// How they are stored. Only scratch holds partial results, and a wide one fills two cells.
    pub form: Form,
}

impl Range {
    /// The part of this range that holds `blocks`.
    #[inline]
    pub(crate) fn part(self, blocks: Blocks) -> Self {
        let cell = self.cell + (blocks.start - self.block) * self.form.width();
        Self { cell, block: blocks.start, len: blocks.len(), ..self }
    }

    /// Whether this range covers exactly the same bytes as `other`, whatever their forms.
    #[inline]
    pub fn coincides(&self, other: &Self) -> bool {
        self.form.width() == other.form.width() && Self { form: other.form, ..*self } == *other
    }

    /// The number of its cells.
    #[inline]
    pub(crate) fn cells(&self) -> usize {
        self.len.saturating_mul(self.form.width())
    }
}

/// One step of a plan. Peers are numbered within the group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Step {
    /// Sends `from` as this rank's message number `nth` to `peer`.
    Send { peer: usize, nth: usize, from: Range },
    /// Receives `peer`'s message number `nth` to this rank.
    Recv { peer: usize, nth: usize, into: Range },
    /// Like [`Step::Recv`], but stores in `into` the reduction of the message and `with`.
    RecvReduce { peer: usize, nth: usize, with: Range, into: Range },
    /// Waits for every send and receive so far.
    Join,
    /// Copies one range to another.
    Copy { from: Range, into: Range },
    /// Leaves in `into` the reduction of `from` and `with`.
    Reduce { from: Range, with: Range, into: Range },
    /// Completes a reduction made two operands at a time: an average is divided here.
    Finish(Range),
    /// Reduces one operand from every rank, in the order of the ranks, and finishes the result.
    Fold { operands: Vec<Range>, into: Range },
    /// Reduces up to [`MAX_MERGE_OPERANDS`](crate::MAX_MERGE_OPERANDS) operands of any forms in
    /// `f32`. A result in [`Form::Element`] is also finished, as by [`Step::Finish`]. The result
    /// may overwrite an operand of its own size.
    Merge { operands: Vec<Range>, into: Range },
    /// Lets the others read what this rank has put in shared scratch. Phases count from zero.
    Signal { phase: u8 },
    /// Waits until `peer` has signalled `phase`.
    Wait { peer: usize, phase: u8 },
}

/// What a plan is made from, besides the cluster and the rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlanSpec {
    /// The collective to carry out.
    pub collective: Collective,
    /// The algorithm that carries it out.
    pub algorithm: Algorithm,
    /// The root, or zero if the collective has none.
    pub root: usize,
    /// Whether this rank passed one buffer. Ranks may differ in this.
    pub in_place: bool,
    /// How partial results are kept.
    pub partials: Partials,
}

/// One rank's part in one segment of a collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The steps, in order. Every send and receive is followed by a join.
    pub steps: Vec<Step>,
    /// How many blocks a segment is cut into. The same on all ranks.
    pub blocks: usize,
    /// The cells of [`Area::Scratch`] that it uses.
    pub scratch: usize,
    /// The cells in each rank's slot of shared scratch, or zero if the plan uses none. The same on
    /// all ranks.
    pub shared_cells: usize,
    /// How many segments the host runs at once: a power of two, up to
    /// [`MAX_PIPELINE_DEPTH`](crate::MAX_PIPELINE_DEPTH).
    pub pipeline_depth: usize,
}
