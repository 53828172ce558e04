//! Fails groups, and ends the tasks that run on them.

use tenon_transport_core::{Error, ErrorKind};

use crate::groups::{GroupState, receivable_after};
use crate::panics;
use crate::protocol::Receivable;
use crate::scheduler::Scheduler;
use crate::wire::{ControlMessage, GroupId, RankSet};

/// Fails an open group here and on all its members, unless it has failed already.
pub(crate) fn fail(scheduler: &mut Scheduler, group: usize, error: Error) {
    let state = &scheduler.tasks.groups.open[group];
    if !state.health.has_failed() {
        let (id, members) = (state.id, RankSet::of(state.members.iter().copied()));
        flood_failure(scheduler, id, members, error);
    }
}

/// Tells every rank, this one last, that a group has failed. It need not be open here any longer.
pub(super) fn flood_failure(
    scheduler: &mut Scheduler,
    id: GroupId,
    members: RankSet,
    error: Error,
) {
    let message =
        ControlMessage::GroupFailed { group: id, members: members.clone(), error: error.clone() };
    scheduler.connections.flood(&message);
    on_failed(scheduler, id, &members, error);
}

/// Acts on a report that a group has failed, whether this rank has it open, has closed it, or has
/// yet to make it.
pub(crate) fn on_failed(scheduler: &mut Scheduler, id: GroupId, members: &RankSet, error: Error) {
    let groups = &mut scheduler.tasks.groups;
    if let Some(group) = groups.index(id) {
        fail_locally(scheduler, group, error);
    } else if let Some(closed) = groups.closed.get_mut(&id) {
        if std::mem::take(&mut closed.is_healthy) && error.kind() == ErrorKind::Mismatch {
            scheduler.unreported.failures.push((id, error));
        }
    } else if members.contains(scheduler.connections.me) {
        groups.early_failures.entry(id).or_insert(error);
        scheduler.forget(id);
    }
}

/// Tells every rank that this one will make no group of `family`. The call that makes them may have
/// succeeded elsewhere, and those members would otherwise wait for this rank until their timeout.
pub(crate) fn flood_absence(scheduler: &mut Scheduler, family: GroupId, error: Error) {
    let absent = scheduler.tasks.groups.absent.entry(family).or_default();
    if absent.insert(scheduler.connections.me, error.clone()).is_none() {
        scheduler.connections.flood(&ControlMessage::Absent { family, error });
    }
}

/// Acts on a report that `rank` will make no group of `family`.
pub(crate) fn on_absent(scheduler: &mut Scheduler, rank: usize, family: GroupId, error: Error) {
    fail_where(scheduler, &error, &|open| open.family == family && open.members.contains(&rank));
    scheduler.tasks.groups.absent.entry(family).or_default().insert(rank, error);
}

/// Fails the `affected` groups on this rank, for a cause that all their members hear of anyway.
pub(super) fn fail_where(
    scheduler: &mut Scheduler,
    error: &Error,
    affected: &dyn Fn(&GroupState) -> bool,
) {
    let groups = scheduler.tasks.groups.open.iter().filter(|(_, state)| affected(state));
    for group in Vec::from_iter(groups.map(|(group, _)| group)) {
        fail_locally(scheduler, group, error.clone());
    }
}

/// Ends the group's tasks, or if messages can still be received on it, lets them try for those.
fn fail_locally(scheduler: &mut Scheduler, group: usize, error: Error) {
    let state = &mut scheduler.tasks.groups.open[group];
    if !state.health.has_failed() {
        let size = state.members.len();
        panics::log(|| tracing::warn!("a group of {size} has failed: {error}"));
    }
    let error = state.health.fail(error);
    let is_out = scheduler.ranks.fatal.is_some();
    let receivable = if is_out { Receivable::Nothing } else { receivable_after(&error) };
    scheduler.keep_at_most(group, receivable);
    let running = scheduler.tasks.unfinished().filter(|(_, entry)| entry.group == group);
    for id in Vec::from_iter(running.map(|(id, _)| id)) {
        if receivable == Receivable::Nothing {
            scheduler.detach(id);
            scheduler.finish(id, Err(error.clone()));
        } else {
            scheduler.tasks.schedule(id);
        }
    }
}

/// Ends a task that nobody will wait for any longer. A receive that nothing has matched is simply
/// withdrawn; anything else would leave peers stuck, so it fails the group.
pub(crate) fn cancel(scheduler: &mut Scheduler, id: usize, error: Error) {
    let entry = &scheduler.tasks.entries[id];
    let group = entry.group;
    if entry.outcome.is_none() && entry.committed {
        fail(scheduler, group, error.clone());
    }
    // Failing the group may have ended the task, and if it was an orphan, removed it.
    if scheduler.tasks.entries.get(id).is_some_and(|entry| entry.outcome.is_none()) {
        let failure = scheduler.tasks.groups.open[group].health.failure().cloned();
        scheduler.detach(id);
        scheduler.finish(id, Err(failure.unwrap_or(error)));
    }
}

/// Cancels a task whose caller has gone, if it is still running. Returns whether it was.
pub(crate) fn cancel_abandoned(scheduler: &mut Scheduler, id: usize) -> bool {
    let is_running = scheduler.tasks.entries[id].outcome.is_none();
    if is_running {
        let me = scheduler.connections.me;
        let what = panics::current().unwrap_or_else(|| "gave up a call half way".into());
        let message = format!("{} {what}", scheduler.connections.names.name(me));
        cancel(scheduler, id, Error::new(ErrorKind::Aborted, message).blaming([me]));
    }
    is_running
}
