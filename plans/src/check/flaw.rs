//! What can be wrong with a plan.

use std::fmt;

use crate::Step;

/// What [`check`](super::check()) requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// There is a plan for each rank, and they agree on the plan spec, the blocks and the board.
    Agreement,
    /// A step names only peers, cells and phases that exist, in areas that it can reach.
    Bounds,
    /// The input, a peer's slot and output blocks that are not due are never written.
    ReadOnly,
    /// Each send has one receive, and each receive one send.
    Matching,
    /// Data keeps its size wherever it goes, whatever the counts.
    Size,
    /// Every rank finishes even if no message is buffered, and leaves no transfer in flight.
    Progress,
    /// Nothing touches a cell while it is being written, or writes one while it is being read.
    Conflict,
    /// A peer's cell is read only after a signal that follows its last write.
    Publication,
    /// Only cells that hold something are read, and a result has each contribution exactly once.
    Contribution,
    /// Each reduction is completed exactly once, when it has all its contributions.
    Completion,
    /// Folds follow the order of the ranks, and an algorithm that promises it reduces only by them.
    Order,
    /// A plan that widens reduces only in `f32`, and packs a partial result only between nodes: at
    /// most once on its way, or twice in a reduce.
    Rounding,
    /// No rank leaves a barrier before it has heard from all.
    Barrier,
}

/// A broken rule, and where it is broken.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flaw {
    /// The rule.
    pub rule: Rule,
    /// The rank whose plan shows it.
    pub rank: usize,
    /// The index of the step, unless the plan as a whole is at fault.
    pub step: Option<usize>,
    detail: String,
}

impl Flaw {
    pub(super) fn at(self, index: usize, step: &Step) -> Self {
        Self { step: Some(index), detail: format!("{step}: {}", self.detail), ..self }
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            Some(step) => write!(f, "rank {}, step {step}: {}", self.rank, self.detail),
            None => write!(f, "rank {}: {}", self.rank, self.detail),
        }
    }
}

impl std::error::Error for Flaw {}

/// A flaw that has no place yet.
pub(super) struct Breach(pub(super) Rule, pub(super) String);

impl Breach {
    pub(super) fn by(self, rank: usize) -> Flaw {
        Flaw { rule: self.0, rank, step: None, detail: self.1 }
    }
}

/// Returns a breach of the named rule unless the condition holds.
macro_rules! require {
    ($condition:expr, $rule:ident, $($detail:tt)+) => {
        if !$condition {
            let rule = $crate::Rule::$rule;
            return Err($crate::check::Breach(rule, format!($($detail)+)));
        }
    };
}
pub(super) use require;
