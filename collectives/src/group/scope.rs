//! Operations in flight on borrowed buffers.
//!
//! The scope, which the user cannot leak, holds every operation until it has left the engine.
//! A request holds only the buffers: leaking it leaks them, and dropping it hands them to the scope.

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use tenon_engine::{Finished, Pending};
use tenon_transport_core::Result;

use crate::executor::{Pinned, Received};
use crate::request::{received_by, spent};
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

/// An operation of a [`Scope`], which gives its buffers back as a [`Request`](crate::Request) does.
///
/// If it is dropped, the scope waits for the operation at its end, and returns any error that
/// `wait` or `test` has not.
pub struct ScopedRequest<'scope, 'env, B: 'env> {
    scope: &'scope Scope<'env>,
    index: usize,
    buffers: Option<Pinned<B>>,
    /// Once it has been taken from the scope.
    outcome: Option<Result<Option<Received>>>,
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
    pub fn start<T, B: 'env>(&self, operation: Operation<T, B>) -> ScopedRequest<'_, 'env, B> {
        let Operation { spec, buffers, view, .. } = operation;
        let (buffers, view) = Pinned::new(buffers, view);
        let pending = self.group.borrow_mut().launch(&spec, view);
        let mut flights = self.flights.borrow_mut();
        flights.push(pending.map_or_else(|error| Flight::Over(Err(error)), Flight::InFlight));
        ScopedRequest {
            scope: self,
            index: flights.len() - 1,
            buffers: Some(buffers),
            outcome: None,
        }
    }

    /// Waits for every operation, and returns the first error that nobody has seen.
    pub(crate) fn finish(&self) -> Result<()> {
        let count = self.flights.borrow().len();
        let outcomes = (0..count).map(|index| self.land(index).map(drop));
        outcomes.fold(Ok(()), Result::and)
    }

    /// Moves an operation on, and says whether it is out of the engine.
    fn poll(&self, index: usize) -> Result<bool> {
        let flight = &mut self.flights.borrow_mut()[index];
        if let Flight::InFlight(pending) = flight
            && let Some(finished) = pending.poll(None).map_err(|error| pending.attribute(error))?
        {
            *flight = Flight::Over(outcome(finished));
        }
        Ok(matches!(flight, Flight::Over(_)))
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
    finished.result.map(|()| received_by(&*finished.task))
}

impl<B> ScopedRequest<'_, '_, B> {
    /// Waits for at most the group's timeout, and returns the buffers.
    ///
    /// If the timeout passes first, a receive that nothing has matched is withdrawn, and any other
    /// operation fails the group.
    pub fn wait(&mut self) -> Result<B> {
        self.outcome.get_or_insert_with(|| self.scope.land(self.index)).clone()?;
        self.reclaim().ok_or_else(spent)
    }

    /// Moves the operation on without waiting, and returns the buffers if it is complete.
    pub fn test(&mut self) -> Result<Option<B>> {
        if self.scope.poll(self.index)? { self.wait().map(Some) } else { Ok(None) }
    }

    /// What a completed receive got.
    pub fn received(&self) -> Option<Received> {
        *self.outcome.as_ref()?.as_ref().ok()?
    }

    /// Takes the buffers back from an operation that has failed, or withdraws a receive that
    /// nothing has matched. Returns `None` while they are in use.
    pub fn reclaim(&mut self) -> Option<B> {
        let flight = &mut self.scope.flights.borrow_mut()[self.index];
        if let Flight::InFlight(pending) = flight {
            pending.withdraw().then_some(())?;
            *flight = Flight::Over(Ok(None));
        }
        self.buffers.take().map(Pinned::into_inner)
    }
}

impl<B> Drop for ScopedRequest<'_, '_, B> {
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

impl<B> fmt::Debug for ScopedRequest<'_, '_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopedRequest").field("index", &self.index).finish_non_exhaustive()
    }
}
