//! What a dispatch leaves behind so that combine can retrace it.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tenon_engine::Communicator;
use tenon_transport_core::Result;

use crate::error::invalid;
use crate::{Host, Space};

/// The way that the tokens of one dispatch went.
#[non_exhaustive]
pub struct Routing<S: Space = Host> {
    /// The number of the dispatch that chose it, which is the same on all ranks.
    pub(crate) number: u64,
    /// The tokens of this rank.
    pub tokens: usize,
    /// The rounds of the rank with the most tokens.
    pub rounds: usize,
    /// The rows that this rank got.
    pub rows: usize,
    pub(crate) received: usize,
    /// The rest, as its space keeps it.
    pub metadata: S::Metadata,
}

impl<S: Space> Routing<S> {
    /// Whether its picks are its own, and so add to the load, rather than an earlier dispatch's.
    pub fn is_new(&self) -> bool {
        self.number > 0
    }
}

/// Routings to use again. It is also what ties a handle to its exchange.
pub(crate) struct Spares<S: Space>(Arc<Home<S>>);

struct Home<S: Space> {
    metadata: Mutex<Vec<S::Metadata>>,
    communicator: Communicator,
}

impl<S: Space> Spares<S> {
    pub(crate) fn new(communicator: Communicator) -> Self {
        Self(Arc::new(Home { metadata: Mutex::default(), communicator }))
    }

    /// A handle for `tokens`, whose metadata may be left over from another.
    pub(crate) fn take(&self, tokens: usize) -> Handle<S> {
        let spare = self.0.metadata.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let metadata = spare.unwrap_or_default();
        let routing = Routing { number: 0, tokens, rounds: 1, rows: 0, received: 0, metadata };
        Handle { routing, home: Arc::downgrade(&self.0) }
    }

    /// The routing of `handle`, if that was made here.
    pub(crate) fn check<'a>(&self, handle: &'a Handle<S>) -> Result<&'a Routing<S>> {
        match handle.home.upgrade() {
            Some(home) if Arc::ptr_eq(&home, &self.0) => Ok(&handle.routing),
            Some(home) => {
                let error = invalid("`handle` is foreign: pass it to the exchange that made it");
                // That is where the other ranks may be waiting.
                home.communicator.reject("another exchange's call", error.clone());
                Err(error)
            }
            None => Err(invalid("`handle` is stale: its exchange has been dropped; dispatch anew")),
        }
    }
}

/// The routing of one dispatch. It serves any number of later calls on the same exchange, such as
/// those of the backward pass.
pub struct Handle<S: Space = Host> {
    pub(crate) routing: Routing<S>,
    home: Weak<Home<S>>,
}

impl<S: Space> Handle<S> {
    /// The number of tokens that this rank dispatched.
    pub fn tokens(&self) -> usize {
        self.routing.tokens
    }

    /// The [`len`](crate::Rows::len) of the rows that it got.
    pub fn rows(&self) -> usize {
        self.routing.rows
    }
}

impl Handle {
    /// The number of tokens that this rank's rows are copies of, its own included.
    pub fn tokens_received(&self) -> usize {
        self.routing.received
    }
}

impl<S: Space> Drop for Handle<S> {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade() {
            let metadata = std::mem::take(&mut self.routing.metadata);
            home.metadata.lock().unwrap_or_else(PoisonError::into_inner).push(metadata);
        }
    }
}

impl<S: Space> fmt::Debug for Routing<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("dispatch", &self.number)
            .field("tokens", &self.tokens)
            .field("rows", &self.rows)
            .finish()
    }
}

impl<S: Space> fmt::Debug for Handle<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.routing.fmt(f)
    }
}
