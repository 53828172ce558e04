//! The host's routing tables: which tokens reached this rank in one dispatch, and where their rows
//! lie. A handle keeps them, so that combine can follow the same routes in reverse.

use std::ops::Range;

use tenon_transport_core::Result;

use crate::layout::Pick;
use crate::memory::reserve;
use crate::settings::ExchangePlan;

/// A pick, and its row if its expert is on this rank.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub(super) pick: Pick,
    pub(super) row: u32,
}

/// The tokens of one source that reached this rank, for its own experts or to be forwarded.
#[derive(Debug, Default)]
pub struct RouteTable {
    /// Top-k routes for each token, in the order of arrival.
    pub(super) routes: Vec<Route>,
    /// Where each round's routes end.
    pub(super) ends: Vec<usize>,
}

impl RouteTable {
    /// Makes room for so many more `routes` and `rounds`. The capacity never exceeds what one
    /// source can send.
    pub(super) fn reserve(
        &mut self,
        plan: &ExchangePlan,
        routes: usize,
        rounds: usize,
    ) -> Result<()> {
        reserve(&mut self.routes, routes, plan.max_picks())?;
        reserve(&mut self.ends, rounds, plan.max_rounds())
    }

    /// Where the routes of `round` lie. A source may have run out of tokens before it.
    pub(super) fn round(&self, round: usize) -> Range<usize> {
        let end = |round: usize| self.ends.get(round).copied().unwrap_or(self.routes.len());
        round.checked_sub(1).map_or(0, end)..end(round)
    }
}

/// A table for each source. This rank's own table has all of its tokens.
pub(super) type RouteTables = Vec<RouteTable>;
