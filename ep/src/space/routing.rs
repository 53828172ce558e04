//! The handle that a dispatch returns, with the routing that combine follows in reverse.
//!
//! A dropped handle returns its memory to its exchange's pool, so that a warm call need not
//! allocate it again.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tenon_engine::Communicator;
use tenon_transport_core::Result;

use super::Backend;
use crate::error::invalid;
use crate::{Host, Space};

/// Where the tokens of one dispatch went.
#[non_exhaustive]
pub struct Routing<S: Space = Host> {
    /// The number of the dispatch, from 1 and the same on all ranks. It is 0 for `dispatch_again`.
    pub(crate) number: u64,
    /// The number of tokens that this rank dispatched.
    pub tokens: usize,
    /// The number of rounds, which the rank with the most tokens sets.
    pub rounds: usize,
    /// The number of rows that this rank received, padding included.
    pub rows: usize,
    /// The number of tokens that those rows are copies of.
    pub(crate) received: usize,
    /// Where each pick's row lies, in the form that the space's back end keeps.
    pub metadata: S::Metadata,
}

impl<S: Space> Routing<S> {
    /// Whether this is a new dispatch, which adds to the load, rather than `dispatch_again`.
    pub fn is_new(&self) -> bool {
        self.number > 0
    }
}

/// The memory of an exchange's dropped handles. Its address also tells which exchange made a
/// handle.
pub(crate) struct HandlePool<S: Space>(Arc<Pool<S>>);

struct Pool<S: Space> {
    metadata: Mutex<Vec<S::Metadata>>,
    communicator: Communicator,
}

impl<S: Space> HandlePool<S> {
    pub(crate) fn new(communicator: Communicator) -> Self {
        Self(Arc::new(Pool { metadata: Mutex::default(), communicator }))
    }

    /// A handle for `tokens`, whose metadata is left over from another if `backend` can reuse any.
    pub(crate) fn take(&self, tokens: usize, backend: &S::Backend) -> Handle<S> {
        let mut unused = self.0.metadata.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = unused.iter().rposition(|metadata| backend.can_reuse(metadata));
        let metadata = latest.map(|index| unused.remove(index)).unwrap_or_default();
        let routing = Routing { number: 0, tokens, rounds: 1, rows: 0, received: 0, metadata };
        Handle { routing, pool: Arc::downgrade(&self.0) }
    }

    /// The routing of `handle`, if this exchange made it.
    pub(crate) fn check<'a>(&self, handle: &'a Handle<S>) -> Result<&'a Routing<S>> {
        match handle.pool.upgrade() {
            Some(pool) if Arc::ptr_eq(&pool, &self.0) => Ok(&handle.routing),
            Some(pool) => {
                let error = invalid("`handle` is foreign: pass it to the exchange that made it");
                // The other ranks may be waiting in a call on the handle's own exchange.
                pool.communicator.reject("another exchange's call", error.clone());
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
    pool: Weak<Pool<S>>,
}

impl<S: Space> Handle<S> {
    /// The number of tokens that this rank dispatched.
    pub fn tokens(&self) -> usize {
        self.routing.tokens
    }

    /// The [`len`](crate::Rows::len) of the rows that this rank received.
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
        if let Some(pool) = self.pool.upgrade() {
            let metadata = std::mem::take(&mut self.routing.metadata);
            pool.metadata.lock().unwrap_or_else(PoisonError::into_inner).push(metadata);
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
