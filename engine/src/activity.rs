//! What a task did in one step, from which the scheduler learns when to advance it again.

use tenon_transport_core::Result;

use crate::connections::Connections;

/// What a task did during one call of `advance`, besides posting transfers.
#[derive(Default)]
pub(crate) struct Activity {
    /// It moved data or state forward by itself.
    pub(crate) worked: bool,
    /// It waits for something other than a transfer, so it must be advanced again on the next pass.
    pub(crate) polls: bool,
    /// What it waits for cannot wake a sleeping thread, so threads may only sleep briefly.
    pub(crate) cannot_wake: bool,
    /// The world rank that it polls for.
    pub(crate) awaits: Option<usize>,
    /// That rank's history of calls differs from this rank's, in a call that is not yet identified.
    pub(crate) history_differs: bool,
    /// It saw a peer's signal that it was waiting for.
    pub(crate) received: bool,
    /// It raised a signal of its own before it had seen any.
    pub(crate) signalled_first: bool,
    /// Peers count on it from now on.
    pub(crate) commits: bool,
}

impl Activity {
    /// Notes that the task waits for `peer` to write to shared memory. Returns `false`, for "not
    /// yet", or an error if `peer` is gone.
    #[inline]
    pub(crate) fn wait_for(&mut self, peer: usize, connections: &Connections) -> Result<bool> {
        self.polls = true;
        self.awaits = Some(peer);
        match connections.require(peer) {
            Err(error) if !connections.is_draining(peer) => Err(error),
            _ => Ok(false),
        }
    }
}
