//! Finds ranks that wait for each other because they made different calls.
//!
//! Every message carries a [`Stamp`], which describes the sender's call, so a receiver sees a
//! mismatch at once. But ranks that made different calls may run algorithms in which neither sends
//! to the other, and both just wait. So a rank whose collective stalls sends the stamps of its
//! latest calls, over the control plane, to the peers that it waits for ([`check`]). They compare
//! those with their own ([`on_stalled`]).
//!
//! A stamp also has a hash of the group's earlier calls, its *history*. If two histories differ,
//! the hash cannot say in which call. The task is then left to stall, so that this exchange finds
//! the call.

use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind};

use super::{LONGEST_INTERVAL, groups};
use crate::groups::SAME_CALLS;
use crate::scheduler::Scheduler;
use crate::wire::{ControlMessage, GroupId, RankSet, Stamp};

/// A collective that has run this long counts as stalled, and its rank sends its calls. The rank
/// sends them again at doubling intervals, of at most [`LONGEST_INTERVAL`].
const FIRST_CHECK: Duration = Duration::from_millis(50);
/// Ends the search for the call in which two histories differ, which may be too old for the ranks
/// to remember. Once the interval between checks has grown past this, the group fails with an error
/// that does not name the call.
const SEARCH_LIMIT: Duration = Duration::from_millis(500);

/// If the task `id` is a collective that has stalled, and a check is due, sends this rank's latest
/// calls to the peers that the task waits for. Returns the time until the task's next check.
pub(crate) fn check(scheduler: &mut Scheduler, id: usize, now: Instant) -> Duration {
    let (entry, timers) = (&scheduler.tasks.entries[id], &mut scheduler.timers[id]);
    if !entry.collective {
        return LONGEST_INTERVAL;
    }
    let (due, interval) = *timers.stall_check.get_or_insert((now + FIRST_CHECK, FIRST_CHECK));
    if now < due {
        return due - now;
    }
    let interval = LONGEST_INTERVAL.min(2 * interval);
    timers.stall_check = Some((now + interval, interval));
    let (group, state) = (entry.group, scheduler.tasks.group_of(id));
    let calls = state.log.up_to(entry.stamp.seq);
    let message = ControlMessage::Stalled {
        group: state.id,
        calls,
        device_calls: state.device_calls.exact(),
    };
    let differing_peer = entry.awaits.filter(|_| entry.history_differs && interval > SEARCH_LIMIT);
    let unexplained = differing_peer
        .map(|peer| state.mismatch(peer, "made one call earlier", "made another", SAME_CALLS));
    for peer in Vec::from_iter(scheduler.awaited(id)) {
        scheduler.connections.send_control(peer, &message);
        scheduler.check_unexpected(peer);
    }
    scheduler.tasks.faults.extend(unexplained.map(|error| (group, error)));
    interval
}

/// Handles the message that [`check`] sends: `peer` is stalled in the last of `calls`, on the group
/// `id`. Fails the group if one of them differs from this rank's call of the same number, if this
/// rank has made a call on a GPU instead of the last, or if it has closed the group without making the last.
pub(crate) fn on_stalled(
    scheduler: &mut Scheduler,
    peer: usize,
    id: GroupId,
    calls: &[Stamp],
    device_calls: Option<u64>,
) {
    let Scheduler { tasks, connections, .. } = scheduler;
    let Some(last) = calls.last() else { return };
    let open = tasks.groups.index(id).map(|group| (group, &tasks.groups.open[group]));
    if let Some((group, state)) = open
        && let Some(error) = calls
            .iter()
            .find_map(|theirs| state.compare(peer, theirs).err())
            .or_else(|| state.compare_device_calls(peer, last, device_calls?))
    {
        tasks.faults.push((group, error));
    } else if let Some(closed) = tasks.groups.closed.get_mut(&id)
        && last.seq.wrapping_sub(closed.summary.calls as u32).cast_signed() >= 0
    {
        // This rank closed the group before the call that the peer waits in (call numbers wrap,
        // hence the signed difference). The peer's call will return the error. This rank's own
        // results are right, so clear `is_healthy`, which keeps it from reporting the error too.
        closed.is_healthy = false;
        let (me, made) = (connections.me, closed.summary.calls);
        let error = if connections.closing {
            connections.left_error(me)
        } else {
            let (own, them) = (connections.names.name(me), connections.names.name(peer));
            let message =
                format!("{own} dropped the group after {made} calls, but {them} made more");
            Error::new(ErrorKind::Mismatch, message).blaming([me])
        };
        groups::flood_failure(scheduler, id, RankSet::of([me, peer]), error);
    }
}
