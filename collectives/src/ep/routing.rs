//! What a dispatch leaves behind so that combine can retrace it.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tenon_transport_core::Result;
use tenon_transport_core::engine::Channel;

use super::layout::Pick;
use crate::group::invalid;

/// A pick, and its row if its expert is on this rank.
#[derive(Clone, Copy)]
pub(super) struct Stop {
    pub(super) pick: Pick,
    pub(super) row: u32,
}

/// The tokens of one source that came to this rank, to stay or to be passed on.
#[derive(Default)]
pub(super) struct Visits {
    /// Top-k for each.
    pub(super) stops: Vec<Stop>,
    /// Where each round's stops end.
    pub(super) ends: Vec<usize>,
}

impl Visits {
    /// Where the stops of `round` lie. A source may have run out of tokens before it.
    pub(super) fn round(&self, round: usize) -> Range<usize> {
        let end = |round: usize| self.ends.get(round).copied().unwrap_or(self.stops.len());
        round.checked_sub(1).map_or(0, end)..end(round)
    }
}

#[derive(Default)]
pub(super) struct Routing {
    /// The number of the dispatch that chose it, which is the same on all ranks.
    pub(super) number: u64,
    pub(super) tokens: usize,
    pub(super) rounds: usize,
    pub(super) rows: usize,
    pub(super) received: usize,
    /// By source. This rank's own has all its tokens.
    pub(super) visits: Vec<Visits>,
}

/// Routings to use again. It is also what ties a handle to its exchange.
pub(super) struct Spares(Arc<Home>);

struct Home {
    routings: Mutex<Vec<Routing>>,
    channel: Channel,
}

impl Spares {
    pub(super) fn new(channel: Channel) -> Self {
        Self(Arc::new(Home { routings: Mutex::default(), channel }))
    }

    /// A handle with an empty routing for `ranks`.
    pub(super) fn take(&self, ranks: usize) -> Handle {
        let spare = self.0.routings.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let mut visits = spare.unwrap_or_default().visits;
        visits.resize_with(ranks, Visits::default);
        for Visits { stops, ends } in &mut visits {
            stops.clear();
            ends.clear();
        }
        Handle { routing: Routing { visits, ..Routing::default() }, home: Arc::downgrade(&self.0) }
    }

    /// The routing of `handle`, if that was made here.
    pub(super) fn check<'a>(&self, handle: &'a Handle) -> Result<&'a Routing> {
        match handle.home.upgrade() {
            Some(home) if Arc::ptr_eq(&home, &self.0) => Ok(&handle.routing),
            Some(home) => {
                let error = invalid("`handle` is foreign: pass it to the exchange that made it");
                // That is where the other ranks may be waiting.
                home.channel.reject("another exchange's call", error.clone());
                Err(error)
            }
            None => Err(invalid("`handle` is stale: its exchange has been dropped; dispatch anew")),
        }
    }
}

/// The routing of one dispatch. It serves any number of later calls on the same exchange, such as
/// those of the backward pass.
pub struct Handle {
    pub(super) routing: Routing,
    home: Weak<Home>,
}

impl Handle {
    /// The number of tokens that this rank dispatched.
    pub fn tokens(&self) -> usize {
        self.routing.tokens
    }

    /// The number of rows that it got, padding included.
    pub fn rows(&self) -> usize {
        self.routing.rows
    }

    /// The number of tokens that those rows are copies of, its own included.
    pub fn received(&self) -> usize {
        self.routing.received
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade() {
            let routing = std::mem::take(&mut self.routing);
            home.routings.lock().unwrap_or_else(PoisonError::into_inner).push(routing);
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Routing { number, tokens, rows, .. } = &self.routing;
        f.debug_struct("Handle")
            .field("dispatch", number)
            .field("tokens", tokens)
            .field("rows", rows)
            .finish()
    }
}
