//! The rules that plans must keep, and the error for one that is broken.

use std::fmt;

use crate::Step;

/// What [`check`](super::check()) requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// There is a plan for each rank, and they agree on the plan spec, the number of blocks,
    /// the pipeline depth and the cells of shared scratch.
    Agreement,
    /// A step names only peers, cells and phases that exist, in areas that it can reach.
    Bounds,
    /// The input, a peer's slot and output blocks outside the result are never written.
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
    /// Each reduction is finished exactly once, when it has all its contributions.
    Completion,
    /// Folds follow the order of the ranks, and an algorithm that promises it reduces only by them.
    Order,
    /// A plan that widens reduces only in `f32`. It rounds a partial result to 16 bits only between
    /// nodes, and each contribution at most once, or twice in a reduce.
    Rounding,
    /// No rank leaves a barrier before it has heard from all.
    Barrier,
}

/// A broken rule, and where it is broken.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// The rank whose plan shows it.
    pub rank: usize,
    /// The index of the step, unless the plan as a whole is at fault.
    pub step: Option<usize>,
    detail: String,
}

impl Violation {
    pub(super) fn at(self, index: usize, step: &Step) -> Self {
        Self { step: Some(index), detail: format!("{step}: {}", self.detail), ..self }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            Some(step) => write!(f, "rank {}, step {step}: {}", self.rank, self.detail),
            None => write!(f, "rank {}: {}", self.rank, self.detail),
        }
    }
}

impl std::error::Error for Violation {}

/// A broken rule and its description, to which the caller has yet to add the rank and the step.
pub(super) struct BrokenRule(pub(super) Rule, pub(super) String);

impl BrokenRule {
    pub(super) fn on_rank(self, rank: usize) -> Violation {
        Violation { rule: self.0, rank, step: None, detail: self.1 }
    }
}

/// Returns a [`BrokenRule`] from the enclosing function unless the condition holds.
macro_rules! require {
    ($condition:expr, $rule:ident, $($detail:tt)+) => {
        if !$condition {
            let rule = $crate::Rule::$rule;
            return Err($crate::check::BrokenRule(rule, format!($($detail)+)));
        }
    };
}
pub(super) use require;
