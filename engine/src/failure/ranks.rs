//! What becomes of groups and tasks when a rank is lost: another one, or this one.

use tenon_bootstrap::inspect::Fate;
use tenon_transport_core::{Error, ErrorKind};

use super::groups;
use crate::groups::receivable_after;
use crate::protocol::Receivable;
use crate::scheduler::Scheduler;
use crate::wire::ControlMessage;

/// The most characters of a reason to abort that cross the wire.
const MAX_REASON: usize = 2000;

/// Takes this rank out of the job, and tells the others. `what` completes a sentence that begins
/// with this rank's name.
pub(crate) fn abort(scheduler: &mut Scheduler, what: &str) {
    let (me, what) = (scheduler.connections.me, what.chars().take(MAX_REASON).collect::<String>());
    let message = format!("{} {what}", scheduler.connections.names.name(me));
    let error = Error::new(ErrorKind::Aborted, message).blaming([me]);
    if scheduler.ranks.fatal.is_none() {
        scheduler.connections.flood(&ControlMessage::Abort { error: error.clone() });
    }
    shut_down(scheduler, error);
}

/// Fails every group with `error`, and closes every connection. It tells nobody.
pub(crate) fn shut_down(scheduler: &mut Scheduler, error: Error) {
    let error = scheduler.ranks.fatal.get_or_insert(error).clone();
    scheduler.ranks.losses.note(scheduler.connections.me, Fate::Failed);
    groups::fail_where(scheduler, &error, &|_| true);
    scheduler.connections.shut_down();
}

/// `rank` has died, fallen silent or aborted, so every group that holds it fails.
pub(crate) fn on_failed(scheduler: &mut Scheduler, rank: usize, is_dead: bool, error: Error) {
    let error = scheduler.ranks.mark_failed(rank, is_dead, error);
    groups::fail_where(scheduler, &error, &|state| state.members.contains(&rank));
    match receivable_after(&error) {
        Receivable::Nothing => scheduler.connections.lose(rank, error),
        _ => scheduler.connections.drain(rank, error, is_dead, &mut scheduler.tasks),
    }
}

/// `peer` takes no further part in the job. Only the calls that need it fail, with `error`.
pub(crate) fn on_left(scheduler: &mut Scheduler, peer: usize, is_proven: bool, error: Error) {
    scheduler.ranks.mark_left(peer, is_proven);
    for (group, state) in &scheduler.tasks.groups.open {
        scheduler.tasks.rma.groups[group].channels.abandon(state, peer, None);
    }
    scheduler.connections.drain(peer, error, is_proven, &mut scheduler.tasks);
    on_exhausted(scheduler, peer);
}

/// The data connection to `peer` has broken, though `peer` may live. Only the groups that go on to
/// need it fail.
pub(crate) fn on_cut(scheduler: &mut Scheduler, peer: usize, error: Error) {
    scheduler.connections.drain(peer, error, false, &mut scheduler.tasks);
    scheduler.ranks.cut.insert(peer);
    on_exhausted(scheduler, peer);
    for id in Vec::from_iter(scheduler.tasks.wildcards.iter().map(|receive| receive.owner.task)) {
        if let Err(error) = scheduler.require_all_members(scheduler.tasks.entries[id].group) {
            scheduler.tasks.stranded.push((id, error));
        }
    }
}

/// `peer` will complete no more transfers, so the tasks that still hope for one must end.
pub(crate) fn on_exhausted(scheduler: &mut Scheduler, peer: usize) {
    scheduler.mark_stranded(peer);
    scheduler.retry_after_failure();
}
