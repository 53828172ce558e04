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

impl<S: Space> Default for Routing<S> {
    fn default() -> Self {
        Self { number: 0, tokens: 0, rounds: 1, rows: 0, received: 0, metadata: Default::default() }
    }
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
    /// A combine in flight may still be reading one of these.
    dropped: Mutex<Vec<Arc<Routing<S>>>>,
    communicator: Communicator,
}

/// Identifies the exchange that made a handle, or a half of a call.
pub(crate) struct Origin<S: Space>(Weak<Pool<S>>);

impl<S: Space> HandlePool<S> {
    pub(crate) fn new(communicator: Communicator) -> Self {
        Self(Arc::new(Pool { dropped: Mutex::default(), communicator }))
    }

    pub(crate) fn origin(&self) -> Origin<S> {
        Origin(Arc::downgrade(&self.0))
    }

    /// A handle for `tokens`, whose metadata is left over from another if `backend` can reuse any.
    pub(crate) fn take(&self, tokens: usize, backend: &S::Backend) -> Handle<S> {
        let mut dropped = self.0.dropped.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = dropped.iter_mut().rposition(|routing| {
            Arc::get_mut(routing).is_some_and(|unused| backend.can_reuse(&unused.metadata))
        });
        let routing = latest.map(|index| dropped.remove(index)).unwrap_or_default();
        let mut handle = Handle { routing, origin: self.origin() };
        let routing = handle.routing_mut();
        *routing = Routing {
            tokens,
            metadata: std::mem::take(&mut routing.metadata),
            ..Routing::default()
        };
        handle
    }

    /// The routing of `handle`, if this exchange made it.
    pub(crate) fn check<'a>(&self, handle: &'a Handle<S>) -> Result<&'a Arc<Routing<S>>> {
        self.check_origin("`handle`", &handle.origin).map(|()| &handle.routing)
    }

    /// Checks that this exchange is the `origin` of the argument that errors call `what`.
    pub(crate) fn check_origin(&self, what: &str, origin: &Origin<S>) -> Result<()> {
        match origin.0.upgrade() {
            Some(pool) if Arc::ptr_eq(&pool, &self.0) => Ok(()),
            Some(pool) => {
                let error =
                    invalid(format!("{what} is foreign: pass it to the exchange that made it"));
                // The other ranks may be waiting in a call on that exchange.
                pool.communicator.reject("another exchange's call", error.clone());
                Err(error)
            }
            None => Err(invalid(format!(
                "{what} is stale: its exchange has been dropped; dispatch anew"
            ))),
        }
    }
}

/// The routing of one dispatch. It serves any number of later calls on the same exchange, such as
/// those of the backward pass.
pub struct Handle<S: Space = Host> {
    /// A combine in halves shares it, so that the handle may be dropped between them.
    pub(crate) routing: Arc<Routing<S>>,
    pub(crate) origin: Origin<S>,
}

impl<S: Space> Handle<S> {
    /// The routing of a handle whose dispatch has not returned it yet.
    pub(crate) fn routing_mut(&mut self) -> &mut Routing<S> {
        Arc::get_mut(&mut self.routing).expect("only a combine shares it, after the dispatch")
    }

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
        if let Some(pool) = self.origin.0.upgrade() {
            pool.dropped.lock().unwrap_or_else(PoisonError::into_inner).push(self.routing.clone());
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
