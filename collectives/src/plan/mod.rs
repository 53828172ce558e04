//! A collective as data: one rank's steps, over blocks whose sizes are not yet known.
//!
//! A plan does not depend on the count. The executor cuts a call into segments and runs the plan
//! on each, several at a time. Steps start in order. Sends and receives complete later, by the next
//! [`Step::Join`]; all others complete before the next step starts.
//!
//! Since plans are data, [`check()`] can verify them and a [`Model`] can time them with no I/O.

mod algorithm;
mod builder;
mod check;
mod cluster;
mod collective;
mod display;
mod model;
mod numerics;

pub use tenon_cpu_kernels::Form;

pub use self::algorithm::{Algorithm, Demand};
pub(crate) use self::builder::{Blocks, Builder};
pub use self::check::{Flaw, Rule, check};
pub use self::cluster::Cluster;
pub use self::collective::Collective;
pub use self::model::{Link, Model};
pub use self::numerics::{MERGED, Numerics, Partials};

/// Where blocks lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Area {
    /// The caller's input. A call in place has none.
    Input,
    /// The caller's output, or its only buffer.
    Output,
    /// This rank's private memory.
    Scratch,
    /// The given rank's slot in shared scratch memory. Only that rank writes it.
    Board(usize),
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
    /// The part of it that holds `blocks`.
    pub(crate) fn part(self, blocks: Blocks) -> Self {
        let cell = self.cell + (blocks.start - self.block) * self.form.width();
        Self { cell, block: blocks.start, len: blocks.len(), ..self }
    }

    /// Whether it is the very same bytes as `other`, whatever their forms.
    pub(crate) fn coincides(&self, other: &Self) -> bool {
        self.form.width() == other.form.width() && Self { form: other.form, ..*self } == *other
    }

    /// The number of its cells.
    pub(crate) fn cells(&self) -> usize {
        self.len.saturating_mul(self.form.width())
    }
}

/// One thing that a rank does. Ranks are the group's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Step {
    /// Sends `from` as this rank's message number `nth` to `peer`.
    Send { peer: usize, nth: usize, from: Range },
    /// Receives `peer`'s message number `nth` to this rank.
    Recv { peer: usize, nth: usize, into: Range },
    /// Receives likewise, and leaves in `into` the reduction of the message and `with`.
    RecvReduce { peer: usize, nth: usize, with: Range, into: Range },
    /// Waits for every send and receive so far.
    Join,
    /// Copies one range to another.
    Copy { from: Range, into: Range },
    /// Leaves in `into` the reduction of `from` and `with`.
    Reduce { from: Range, with: Range, into: Range },
    /// Completes a reduction made two operands at a time: an average is divided here.
    Finish(Range),
    /// Reduces one operand from every rank, in the order of the ranks, and completes the result.
    Fold { operands: Vec<Range>, into: Range },
    /// Reduces up to [`MERGED`] operands of any forms in `f32`. A result in [`Form::Element`] is
    /// completed. It may overwrite an operand of its own size.
    Merge { operands: Vec<Range>, into: Range },
    /// Lets the others read what this rank has put on the board. Phases count from zero.
    Signal { phase: u8 },
    /// Waits for that signal from `peer`.
    Wait { peer: usize, phase: u8 },
}

/// What a plan is made from, besides the cluster and the rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recipe {
    /// What to do.
    pub collective: Collective,
    /// How.
    pub algorithm: Algorithm,
    /// The root, or zero.
    pub root: usize,
    /// Whether this rank passed one buffer. Ranks may differ in this.
    pub in_place: bool,
    /// How partial results are kept.
    pub partials: Partials,
}

/// One rank's part in one segment of a collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// What to do, in order. No transfer is left to join after the last.
    pub steps: Vec<Step>,
    /// How many blocks a segment is cut into. The same on all ranks.
    pub blocks: usize,
    /// The cells of [`Area::Scratch`] that it uses.
    pub scratch: usize,
    /// The cells of each [`Area::Board`], or zero. The same on all ranks.
    pub board: usize,
    /// How many segments the host runs at once: a power of two, and four at most.
    pub lanes: usize,
}

impl Plan {
    /// The plan of `rank`. The recipe's algorithm must [fit](Algorithm::fits).
    pub fn new(recipe: Recipe, cluster: &Cluster, rank: usize) -> Self {
        crate::algorithms::plan(recipe, cluster, rank)
    }

    /// How many segments a call of even blocks is cut into, with the default `segment_size`.
    pub fn segments(&self, demand: &Demand, algorithm: Algorithm) -> usize {
        crate::executor::segments(demand, algorithm, self)
    }
}
