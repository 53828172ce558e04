//! The engine's tasks for a collective on a GPU that is run or started, and for the wait of a cold
//! call that is enqueued.

use tenon_engine::{Io, Task};
use tenon_transport_core::Result;

use super::attempts::{Attempts, Marks};
use super::state::{Shared, State};

/// Dropping it waits until the GPU has stopped using its buffers.
pub(super) struct CollectiveTask {
    /// `None` once the call is complete.
    pub(super) attempts: Option<Attempts>,
    /// Its number among the group's collectives on a GPU, if that is known.
    pub(super) number: Option<u64>,
    pub(super) marks: Marks,
    pub(super) shared: Shared,
}

// SAFETY: it makes no transfers.
unsafe impl Task for CollectiveTask {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        io.commit();
        if let Some(attempts) = &mut self.attempts
            && let Some(mut state) = self.shared.try_lock()
            && self.marks.are_reached()?
            // SAFETY: the promise made to `Executor::task`.
            && unsafe { attempts.advance(&mut state, io) }?
        {
            self.attempts = None;
        }
        io.poll_later();
        Ok(self.attempts.is_none())
    }

    fn is_on_accelerator(&self) -> bool {
        true
    }

    fn device_call(&self) -> Option<u64> {
        self.number
    }

    fn local_cause(&self) -> Option<&'static str> {
        let is_cold = self.attempts.as_ref().is_some_and(|attempts| !attempts.has_begun());
        let cold =
            "not every rank has made its first call on a GPU, or an earlier one is not complete";
        self.marks.cause().or(is_cold.then_some(cold))
    }
}

/// A wait for something about a [`State`], as a task, so that it has the engine's deadline, failures
/// and interrupts.
pub(super) struct Until<F> {
    pub(super) shared: Shared,
    pub(super) holds: F,
    /// Its number among the group's collectives on a GPU, if that is known.
    pub(super) number: Option<u64>,
    /// What a timeout says.
    pub(super) cause: &'static str,
}

// SAFETY: it makes no transfers.
unsafe impl<F: FnMut(&mut State) -> Result<bool> + Send + 'static> Task for Until<F> {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        io.commit();
        io.poll_later();
        self.shared.try_lock().map_or(Ok(false), |mut state| (self.holds)(&mut state))
    }

    fn is_on_accelerator(&self) -> bool {
        true
    }

    fn device_call(&self) -> Option<u64> {
        self.number
    }

    fn local_cause(&self) -> Option<&'static str> {
        Some(self.cause)
    }
}
