//! Finds ranks that wait for each other because they made different calls.
//!
//! A message carries its call, so a receiver sees a mismatch at once. But different calls may
//! choose plans that never exchange a message. So a rank whose collective stalls sends its latest
//! calls, over the control plane, to the peers that it waits for, and they compare those with their
//! own.

use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind};

use super::{LONGEST_INTERVAL, groups};
use crate::groups::SAME_CALLS;
use crate::scheduler::Scheduler;
use crate::wire::{ControlMessage, GroupId, RankSet, Stamp};

/// A collective counts as stalled after this long. It then asks again at doubling intervals.
const FIRST_CHECK: Duration = Duration::from_millis(50);
/// How long to try to learn which call differed, once the histories show that one did. After that
/// the group fails with a less precise message.
const SEARCH_LIMIT: Duration = Duration::from_millis(500);

/// Sends a task's calls to its peers if that is due, and returns how long it is until it next is.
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
    let message = ControlMessage::Stalled { group: state.id, calls };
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

/// Compares the latest `calls` of `peer`, which is stalled in the last of them, with this rank's.
pub(crate) fn on_stalled(scheduler: &mut Scheduler, peer: usize, id: GroupId, calls: &[Stamp]) {
    let Scheduler { tasks, connections, .. } = scheduler;
    let Some(last) = calls.last() else { return };
    let open = tasks.groups.index(id).map(|group| (group, &tasks.groups.open[group]));
    if let Some((group, state)) = open
        && let Some(error) = calls.iter().find_map(|theirs| state.compare(peer, theirs).err())
    {
        tasks.faults.push((group, error));
    } else if let Some(closed) = tasks.groups.closed.get_mut(&id)
        && last.seq.wrapping_sub(closed.summary.calls as u32).cast_signed() >= 0
    {
        // The peer waits in a call that this rank will never make. The peer's call reports that,
        // and this rank need not, since its own results are right.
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
        groups::announce(scheduler, id, RankSet::of([me, peer]), error);
    }
}
