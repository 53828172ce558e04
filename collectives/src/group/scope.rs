//! Operations in flight on borrowed buffers.
//!
//! The engine must stop using a buffer before its borrow ends, even if the user calls
//! `mem::forget`. So the scope, which the user cannot leak, holds every operation until it has left
//! the engine. A request holds only the buffers: leaking it leaks them, and dropping it hands them
//! to the scope.

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use tenon_engine::{Finished, Pending};
use tenon_transport_core::Result;

use crate::executor::{Pinned, Received};
use crate::operation::{Spec, View};
use crate::request::{already_returned, received_by};
use crate::{Group, Operation};

/// Starts operations on buffers that live for `'env`. See [`Group::scope`].
pub struct Scope<'env> {
    group: RefCell<&'env mut Group>,
    timeout: Duration,
    /// Dropping an operation takes it out of the engine. This field comes before
    /// `orphaned_buffers`, so that it happens before those are freed.
    operations: RefCell<Vec<State>>,
    /// The buffers of requests that were dropped, which the engine may still be using.
    orphaned_buffers: RefCell<Vec<Box<dyn Erased + 'env>>>,
}

enum State {
    InFlight(Pending),
    /// The outcome. It becomes `Ok(None)` once it has been reported.
    Over(Result<Option<Received>>),
}

/// Any value, kept only to be dropped. Unlike `Any`, it need not be `'static`.
trait Erased {}
impl<T> Erased for T {}

/// An operation of a [`Scope`], which gives its buffers back as a [`Request`](crate::Request) does.
///
/// If it is dropped, the scope waits for the operation at its end, and returns any error that
/// `wait` or `test` has not.
pub struct ScopedRequest<'scope, 'env, B: 'env> {
    scope: &'scope Scope<'env>,
    index: usize,
    buffers: Option<Pinned<B>>,
    /// The operation's outcome, once it has been taken from the scope.
    outcome: Option<Result<Option<Received>>>,
}

impl<'env> Scope<'env> {
    pub(crate) fn new(group: &'env mut Group) -> Self {
        Self {
            timeout: group.timeout(),
            group: group.into(),
            operations: RefCell::default(),
            orphaned_buffers: RefCell::default(),
        }
    }

    /// Starts `operation`, which goes on while the caller computes. Any error comes from the
    /// request, or from the end of the scope.
    pub fn start<T, B: 'env>(&self, operation: Operation<T, B>) -> ScopedRequest<'_, 'env, B> {
        let Operation { spec, buffers, view, .. } = operation;
        let (buffers, view) = Pinned::new(buffers, view);
        let index = self.launch(&spec, view);
        ScopedRequest { scope: self, index, buffers: Some(buffers), outcome: None }
    }

    /// The part of [`start`](Self::start) that is not generic. Returns the operation's index.
    fn launch(&self, spec: &Spec, view: View) -> usize {
        let pending = self.group.borrow_mut().launch(spec, view);
        let mut operations = self.operations.borrow_mut();
        operations.push(pending.map_or_else(|error| State::Over(Err(error)), State::InFlight));
        operations.len() - 1
    }

    /// Withdraws a receive that nothing has matched. Returns whether its buffers are free.
    fn release(&self, index: usize) -> bool {
        let state = &mut self.operations.borrow_mut()[index];
        if let State::InFlight(pending) = state {
            if !pending.withdraw() {
                return false;
            }
            *state = State::Over(Ok(None));
        }
        true
    }

    /// Withdraws a send or a receive that nothing has matched. Returns whether it did.
    fn withdraw(&self, index: usize) -> Result<bool> {
        let state = &mut self.operations.borrow_mut()[index];
        let State::InFlight(pending) = state else { return Ok(false) };
        let is_withdrawn =
            pending.withdraw_message(self.timeout).map_err(|error| pending.attribute(error))?;
        if is_withdrawn {
            *state = State::Over(Ok(None));
        }
        Ok(is_withdrawn)
    }

    /// Waits for every operation, and returns the first error that nobody has seen.
    pub(crate) fn finish(&self) -> Result<()> {
        let count = self.operations.borrow().len();
        let outcomes = (0..count).map(|index| self.wait_for(index).map(drop));
        outcomes.fold(Ok(()), Result::and)
    }

    /// Makes progress without waiting, and returns whether the operation has ended.
    fn poll(&self, index: usize) -> Result<bool> {
        let state = &mut self.operations.borrow_mut()[index];
        if let State::InFlight(pending) = state
            && let Some(finished) = pending.poll(None).map_err(|error| pending.attribute(error))?
        {
            *state = State::Over(outcome(finished));
        }
        Ok(matches!(state, State::Over(_)))
    }

    /// Waits until an operation is out of the engine, and takes its outcome.
    fn wait_for(&self, index: usize) -> Result<Option<Received>> {
        let state = &mut self.operations.borrow_mut()[index];
        let outcome = match state {
            State::InFlight(pending) => {
                outcome(pending.wait(self.timeout).or_else(|expired| pending.cancel(expired))?)
            }
            State::Over(outcome) => outcome.clone(),
        };
        *state = State::Over(Ok(None));
        outcome
    }
}

fn outcome(finished: Finished) -> Result<Option<Received>> {
    finished.result.map(|()| received_by(&*finished.task))
}

impl<B> ScopedRequest<'_, '_, B> {
    /// Waits for at most the group's timeout, and returns the buffers.
    ///
    /// # Errors
    /// The [operation's error](Group#errors), or `InvalidArgument` if the buffers have been
    /// returned already. If the timeout passes, a receive that nothing has matched is withdrawn,
    /// and any other operation fails the group.
    pub fn wait(&mut self) -> Result<B> {
        self.outcome.get_or_insert_with(|| self.scope.wait_for(self.index)).clone()?;
        self.reclaim().ok_or_else(already_returned)
    }

    /// Makes progress without waiting, and returns the buffers if the operation is complete.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait), except that it never times out.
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
        self.scope.release(self.index).then_some(())?;
        self.buffers.take().map(Pinned::into_inner)
    }

    /// Takes back a send or a receive that nothing has matched, and returns its buffers. `None` means
    /// that the message is delivered. See [`Request::withdraw`](crate::Request::withdraw).
    ///
    /// # Errors
    /// As for [`Request::withdraw`](crate::Request::withdraw).
    pub fn withdraw(&mut self) -> Result<Option<B>> {
        if self.buffers.is_none() {
            return Err(already_returned());
        }
        if self.scope.withdraw(self.index)? {
            return Ok(self.reclaim());
        }
        if self.scope.poll(self.index)? {
            self.outcome.get_or_insert_with(|| self.scope.wait_for(self.index)).clone()?;
        }
        Ok(None)
    }
}

impl<B> Drop for ScopedRequest<'_, '_, B> {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take() {
            self.scope.orphaned_buffers.borrow_mut().push(Box::new(buffers));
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
