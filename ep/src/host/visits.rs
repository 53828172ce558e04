//! The tokens that came to this rank in one dispatch, and where their rows lie.

use std::ops::Range;

use tenon_transport_core::Result;

use crate::layout::Pick;
use crate::memory::reserve;
use crate::settings::ExchangePlan;

/// A pick, and its row if its expert is on this rank.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stop {
    pub(super) pick: Pick,
    pub(super) row: u32,
}

/// The tokens of one source that came to this rank, to stay or to be passed on.
#[derive(Debug, Default)]
pub struct Visits {
    /// Top-k for each.
    pub(super) stops: Vec<Stop>,
    /// Where each round's stops end.
    pub(super) ends: Vec<usize>,
}

impl Visits {
    /// Makes room for so many more `stops` and `rounds`, with none to spare beyond what one source
    /// can send.
    pub(super) fn reserve(
        &mut self,
        plan: &ExchangePlan,
        stops: usize,
        rounds: usize,
    ) -> Result<()> {
        reserve(&mut self.stops, stops, plan.max_picks())?;
        reserve(&mut self.ends, rounds, plan.max_rounds())
    }

    /// Where the stops of `round` lie. A source may have run out of tokens before it.
    pub(super) fn round(&self, round: usize) -> Range<usize> {
        let end = |round: usize| self.ends.get(round).copied().unwrap_or(self.stops.len());
        round.checked_sub(1).map_or(0, end)..end(round)
    }
}

/// By source. This rank's own has all its tokens.
pub(super) type AllVisits = Vec<Visits>;
