//! The waits of a window, as a task, so that they get the engine's deadlines and failures.

use tenon_transport_core::Result;

use crate::task::{Io, Task};

pub(super) struct Until {
    pub(super) window: u64,
    pub(super) goal: Goal,
}

/// Ranks are the group's.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    /// Every member that shares memory has been mapped, and every key has come.
    Mapped,
    Signalled {
        from: usize,
        signal: usize,
        value: u64,
    },
    /// More can be queued for the rank.
    Room {
        to: usize,
    },
    /// So many operations for the rank have left.
    Written {
        to: usize,
        count: u64,
    },
}

// SAFETY: it makes no transfers.
unsafe impl Task for Until {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let Some(window) = io.rma.windows.get_mut(&self.window) else { return Ok(true) };
        let members = &io.group.members;
        let (rank, reached) = match self.goal {
            Goal::Mapped => return window.settle(io.connections, &mut io.activity),
            Goal::Signalled { from, signal, value } => {
                io.activity.received = window.read_signal(from, signal) >= value;
                (from, io.activity.received)
            }
            Goal::Room { to } => {
                (to, io.connections.get_mut(members[to]).is_none_or(|link| link.puts().has_room()))
            }
            // What was queued for a rank that has left will never be read. Waiting for it would fail
            // the group for those who are still at work.
            Goal::Written { to, .. } if io.connections.require(members[to]).is_err() => (to, true),
            Goal::Written { to, count } => (
                to,
                io.connections.get_mut(members[to]).is_none_or(|link| link.puts().written >= count),
            ),
        };
        if reached {
            return Ok(true);
        }
        // What comes by a conduit wakes nobody.
        io.activity.naps = window.by_rma[rank];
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
