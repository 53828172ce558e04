//! Operations in flight on borrowed buffers.
//!
//! The scope, which the user cannot leak, holds every operation until it has left the engine.
//! A handle holds only the buffers: leaking it leaks them, and dropping it hands them to the scope.

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use tenon_transport_core::engine::{Finished, Pending};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::executor::{Pinned, Received, Transfer};
use crate::{Group, Operation};

/// Starts operations on buffers that live for `'env`. See [`Group::scope`].
pub struct Scope<'env> {
    group: RefCell<&'env mut Group>,
    timeout: Duration,
    /// Dropping one takes it out of the engine, so they must come before `kept`.
    flights: RefCell<Vec<Flight>>,
    kept: RefCell<Vec<Box<dyn Kept + 'env>>>,
}

enum Flight {
    InFlight(Pending),
    /// The outcome, until somebody has been told of it.
    Over(Result<Option<Received>>),
}

trait Kept {}
impl<T> Kept for T {}

/// An operation of a [`Scope`]. If it is dropped, the scope waits for the operation at its end.
pub struct Handle<'scope, 'env, B: 'env> {
    scope: &'scope Scope<'env>,
    index: usize,
    buffers: Option<Pinned<B>>,
}

impl<'env> Scope<'env> {
    pub(crate) fn new(group: &'env mut Group) -> Self {
        Self {
            timeout: group.timeout(),
            group: group.into(),
            flights: RefCell::default(),
            kept: RefCell::default(),
        }
    }

    /// Starts `operation`, which goes on while the caller computes.
    pub fn start<T, B: 'env>(&self, operation: Operation<T, B>) -> Handle<'_, 'env, B> {
        let Operation { spec, buffers, view, .. } = operation;
        let (buffers, view) = Pinned::new(buffers, view);
        let pending = self.group.borrow_mut().launch(&spec, view);
        let mut flights = self.flights.borrow_mut();
        flights.push(pending.map_or_else(|error| Flight::Over(Err(error)), Flight::InFlight));
        Handle { scope: self, index: flights.len() - 1, buffers: Some(buffers) }
    }

    /// Waits for every operation, and returns the first error that nobody has seen.
    pub(crate) fn finish(&self) -> Result<()> {
        let count = self.flights.borrow().len();
        let outcomes = (0..count).map(|index| self.land(index).map(drop));
        outcomes.fold(Ok(()), Result::and)
    }

    /// Waits until an operation is out of the engine, and takes its outcome.
    fn land(&self, index: usize) -> Result<Option<Received>> {
        let flight = &mut self.flights.borrow_mut()[index];
        let outcome = match flight {
            Flight::InFlight(pending) => {
                outcome(pending.wait(self.timeout).or_else(|expired| pending.cancel(expired))?)
            }
            Flight::Over(outcome) => outcome.clone(),
        };
        *flight = Flight::Over(Ok(None));
        outcome
    }
}

fn outcome(finished: Finished) -> Result<Option<Received>> {
    finished.result.map(|()| Transfer::outcome(&*finished.task))
}

impl<B> Handle<'_, '_, B> {
    /// Waits for the operation, and returns its buffers; with what it got, if it receives.
    ///
    /// If the timeout passes first, a receive that nothing has matched is withdrawn, and any other
    /// operation fails the group.
    pub fn wait(mut self) -> Result<(B, Option<Received>)> {
        let received = self.scope.land(self.index)?;
        let gone = || Error::new(ErrorKind::InvalidArgument, "the buffers have been taken");
        Ok((self.buffers.take().ok_or_else(gone)?.into_inner(), received))
    }

    /// Moves the operation on without waiting, and says whether [`wait`](Self::wait) would return
    /// at once.
    pub fn test(&self) -> bool {
        let flight = &mut self.scope.flights.borrow_mut()[self.index];
        if let Flight::InFlight(pending) = flight
            && let Ok(Some(finished)) = pending.poll(None)
        {
            *flight = Flight::Over(outcome(finished));
        }
        matches!(flight, Flight::Over(_))
    }

    /// Withdraws a receive that nothing has matched, and returns its buffer. Gives the handle back
    /// if it is too late for that, or the operation is of another kind.
    pub fn withdraw(mut self) -> Result<B, Self> {
        let mut flights = self.scope.flights.borrow_mut();
        let flight = &mut flights[self.index];
        let Flight::InFlight(pending) = flight else { return Err(self) };
        if !pending.withdraw() {
            return Err(self);
        }
        *flight = Flight::Over(Ok(None));
        self.buffers.take().map(Pinned::into_inner).ok_or(self)
    }
}

impl<B> Drop for Handle<'_, '_, B> {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take() {
            self.scope.kept.borrow_mut().push(Box::new(buffers));
        }
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for Handle<'_, '_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("index", &self.index).finish_non_exhaustive()
    }
}
