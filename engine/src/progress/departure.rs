//! What the progress loop does for a rank that is leaving the job: this one, or a peer.
//!
//! `communicator::leave` has the steps that the leaving thread itself takes.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::failure::ranks;
use crate::groups::GroupState;
use crate::protocol::Receivable;
use crate::scheduler::{Entry, Scheduler};
use crate::stopwatch::Stopwatch;
use crate::wire::ControlMessage;

/// What this rank must wait for before it leaves.
#[derive(Default)]
pub(crate) struct Departure {
    /// The ranks that may still receive what this one sent on groups that it has closed.
    pub(crate) recipients: BTreeSet<usize>,
    /// How many threads wait to close a group or to leave. They have no task whose timers could
    /// wake them, so every run of the timers does.
    pub(crate) waiting: usize,
}

impl Departure {
    /// Remembers who may still receive on a group that is being closed.
    pub(super) fn note_recipients(&mut self, group: &GroupState) {
        if group.health.receivable != Receivable::Nothing {
            self.recipients.extend(group.members.iter());
        }
    }

    /// Wakes the waiting threads, if there are any, so that they check their timeouts. Returns how
    /// long it is until that is next due.
    pub(super) fn tick(&self, scheduler: &mut Scheduler) -> Option<Duration> {
        if self.waiting == 0 {
            return None;
        }
        scheduler.has_news = true;
        // This rank may be waiting for a peer that waits in turn for a send or a receive which this
        // rank will never start. Telling the peer so breaks that deadlock.
        let may_post = |entry: &Entry| entry.delays_leaving() && !entry.collective && !entry.posted;
        let Scheduler { tasks, connections, .. } = scheduler;
        if connections.closing && !tasks.entries.iter().any(|(_, entry)| may_post(entry)) {
            connections.send_closing();
        }
        Some(Stopwatch::interval(Duration::ZERO))
    }

    /// Answers a peer that is leaving, now that its data connection has ended.
    pub(super) fn acknowledge(scheduler: &mut Scheduler, peer: usize) {
        let connections = &scheduler.connections;
        let answer = match connections.get(peer) {
            Some(link) if !link.ended => {
                ControlMessage::Broken { error: connections.ended_early(peer) }
            }
            _ => ControlMessage::LeaveAck,
        };
        connections.send_control(peer, &answer);
        let error = connections.left_error(peer);
        ranks::on_left(scheduler, peer, true, error);
    }
}
