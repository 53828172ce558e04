//! The waits of a window, as a task, so that they get the engine's deadlines and failures.

use tenon_transport_core::Result;

use crate::task::{Io, Task};

/// A task that completes when `condition` holds for the window of this number.
#[derive(Clone, Copy)]
pub(super) struct WindowWait {
    pub(super) window: u64,
    pub(super) condition: Condition,
    /// Whether the group fails if the wait is given up, as it does at a timeout.
    pub(super) commits: bool,
}

/// What a window can wait for. Its ranks are group ranks.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    /// The window of every member that shares memory is mapped, and every remote key has arrived.
    Mapped,
    /// The signal from that rank has reached `value`.
    Signalled { from: usize, signal: usize, value: u64 },
    /// More can be queued for the rank.
    Room { to: usize },
    /// The link to the rank has written `count` operations in all.
    Written { to: usize, count: u64 },
}

// SAFETY: it makes no transfers.
unsafe impl Task for WindowWait {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let Some(window) = io.rma.windows.get_mut(&self.window) else { return Ok(true) };
        let members = &io.group.members;
        let (rank, reached) = match self.condition {
            Condition::Mapped => return window.poll_exchange(io.connections, &mut io.activity),
            Condition::Signalled { from, signal, value } => {
                io.activity.received = window.read_signal(from, signal) >= value;
                (from, io.activity.received)
            }
            Condition::Room { to } => {
                (to, io.connections.get_mut(members[to]).is_none_or(|link| link.puts().has_room()))
            }
            // What was queued for a rank that has left will never be read. Waiting for it would
            // fail the group for those who are still at work.
            Condition::Written { to, .. } if io.connections.require(members[to]).is_err() => {
                (to, true)
            }
            Condition::Written { to, count } => (
                to,
                io.connections.get_mut(members[to]).is_none_or(|link| link.puts().written >= count),
            ),
        };
        if reached {
            return Ok(true);
        }
        io.activity.commits |= self.commits;
        // A write that arrives by an RMA channel cannot wake a sleeping thread.
        io.activity.cannot_wake = window.by_rma[rank];
        if window.buffers.mapping(rank).is_none() {
            io.connections.poll_soon = true;
            // Having a link is how this rank hears that the other has left.
            if io.connections.get(members[rank]).is_none() {
                io.connections.open(members[rank])?;
            }
        }
        io.activity.wait_for(members[rank], io.connections)
    }
}
