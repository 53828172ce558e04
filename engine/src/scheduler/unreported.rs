//! Errors that no call is left to return, such as the failure of a request that was dropped.
//!
//! They are kept until a group is closed or dropped. `close` returns one, and the rest are printed.

use std::collections::BTreeSet;
use std::io::{self, Write};

use tenon_transport_core::{Error, Result};

use super::{Scheduler, Withdrawal};
use crate::wire::GroupId;

/// The errors that are waiting for a `close` or a drop to report them.
#[derive(Default)]
pub(crate) struct Unreported {
    /// Failures of groups that this rank has closed.
    pub(crate) failures: Vec<(GroupId, Error)>,
    /// The first operation or message that was lost while this rank left the job.
    pub(crate) loss: Option<Error>,
    /// The ranks that a caller has seen named in an error. Leaving does not report their broken
    /// connections again.
    pub(crate) blamed: BTreeSet<usize>,
}

/// What closing or dropping a handle has found.
#[derive(Default)]
#[must_use]
pub(crate) struct Report {
    /// For the caller of `close`.
    result: Option<Error>,
    /// These have no caller, and go to standard error.
    others: Vec<Error>,
}

impl Report {
    /// Prints the errors that have no caller, and returns the other. Printing may block, so the
    /// engine's lock must not be held.
    pub(crate) fn deliver(self) -> Result<()> {
        for error in self.others {
            // Unlike `eprintln!`, this cannot panic in a destructor.
            let _ = writeln!(io::stderr(), "tenon: {error}");
        }
        self.result.map_or(Ok(()), Err)
    }
}

impl Scheduler {
    /// Takes the unreported errors. If the caller has `closed` a group, its result is that group's
    /// failure, or else what was lost while leaving.
    pub(crate) fn take_report(&mut self, closed: Option<GroupId>) -> Report {
        let Unreported { failures, loss, .. } = &mut self.unreported;
        let open = self.tasks.groups.open.iter().map(|(_, state)| state);
        let over =
            open.filter(|state| self.connections.has_said_goodbye || Some(state.id) == closed);
        failures.extend(over.filter_map(|state| Some((state.id, state.health.take_unreported()?))));
        let own = failures.extract_if(.., |(group, _)| Some(*group) == closed).last();
        let result = own.map(|(_, error)| error).or_else(|| loss.take_if(|_| closed.is_some()));
        let others = failures.drain(..).map(|(_, error)| error).chain(loss.take()).collect();
        Report { result, others }
    }

    /// Records the failure of a running task if no caller may be left to see it: its request was
    /// dropped, or this rank is leaving.
    #[cold]
    pub(super) fn note_loss(&mut self, id: usize, error: &Error) {
        let entry = &mut self.tasks.entries[id];
        if entry.delays_leaving() && self.connections.closing {
            // Dropping its request later must not report it again.
            entry.must_complete = false;
            let error = self.attribute(id, error.clone());
            self.unreported.loss.get_or_insert(error);
        } else if entry.orphaned_buffers.is_some() {
            self.note_dropped_failure(id, error);
        }
    }

    /// Leaves it to a task's group to report its failure, since its request has been dropped.
    #[cold]
    pub(crate) fn note_dropped_failure(&mut self, id: usize, error: &Error) {
        let entry = &self.tasks.entries[id];
        let (group, failures) = (self.tasks.group_of(id).id, &self.unreported.failures);
        // Dropping a receive that nothing has matched withdraws it, which loses nothing.
        let is_unmatched_receive = !entry.committed && entry.task.only_receives();
        if !entry.must_complete || is_unmatched_receive {
            return;
        }
        if entry.withdrawal != Withdrawal::Declined {
            self.tasks.groups.open[entry.group].health.has_lost_request = true;
        } else if failures.iter().all(|(other, _)| *other != group) {
            // A declined send leaves its group healthy, so the group has no error of its own.
            self.unreported.failures.push((group, self.attribute(id, error.clone())));
        }
    }
}
