//! Ends waits that last too long, with an error that says who is to blame.
//!
//! The peer that a rank waits for may itself be waiting for a third. So shortly before a collective
//! times out, its rank asks every member how far it has come, and blames those that are behind.

use std::collections::HashMap;
use std::fmt::Write;
use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind};

use super::LONGEST_INTERVAL;
use crate::groups::GroupState;
use crate::scheduler::{Scheduler, Tasks};
use crate::stopwatch::Stopwatch;
use crate::wire::{ControlMessage, GroupId, Position};

/// The most time before a deadline that is spent on asking the members.
const QUERY_TIME: Duration = Duration::from_millis(500);
/// A wait shorter than this is a poll, and not worth asking about.
const SHORTEST_QUERIED: Duration = Duration::from_millis(200);
/// The most ranks that one message names.
const MAX_NAMED: usize = 8;

/// For each open group, what its members last answered to a status query and when, by world rank.
#[derive(Default)]
pub(crate) struct Deadlines(HashMap<GroupId, HashMap<usize, (Position, Instant)>>);

/// The number of a collective among those of its group on the host, or on a GPU.
#[derive(Clone, Copy)]
enum Goal {
    OnHost(u64),
    OnDevice(u64),
}

impl Goal {
    /// Whether a member that has made so many calls may have made this one.
    fn is_reached(self, calls: u64, device_calls: Option<u64>) -> bool {
        match self {
            Self::OnHost(number) => calls >= number,
            Self::OnDevice(number) => device_calls.is_none_or(|made| made >= number),
        }
    }
}

impl Deadlines {
    /// Times out the wait for a task if that is due. Returns how long it is until the next check.
    pub(crate) fn check(&self, scheduler: &mut Scheduler, id: usize, now: Instant) -> Duration {
        let (entry, timers) = (&scheduler.tasks.entries[id], &mut scheduler.timers[id]);
        let Some(limit) = timers.limit.filter(|_| timers.expired.is_none()) else {
            return LONGEST_INTERVAL;
        };
        let (left, interval) = (timers.stopwatch.left(now, limit), Stopwatch::interval(limit));
        let involves_all = entry.collective || entry.task.device_call().is_some();
        if involves_all && limit >= SHORTEST_QUERIED && timers.queried.is_none() {
            let lead = QUERY_TIME.min(limit / 4);
            if left > lead {
                return interval.min(left - lead);
            }
            // If this rank itself was held up, the others still get their time to answer.
            timers.stopwatch.set_left(lead, limit);
            timers.queried = Some(now);
            let state = scheduler.tasks.group_of(id);
            let query = ControlMessage::StatusQuery { group: state.id };
            state.members.iter().for_each(|&peer| scheduler.connections.send_control(peer, &query));
            return interval.min(lead);
        }
        if left.is_zero() {
            let error = self.timeout(scheduler, id, limit);
            let timers = &mut scheduler.timers[id];
            timers.expired = Some(error);
            scheduler.deferred.wakers.extend(timers.waker.take());
            scheduler.has_news = true;
        }
        interval.min(left)
    }

    /// Tells `peer` how far this rank has come on a group.
    pub(crate) fn on_query(scheduler: &Scheduler, peer: usize, group: GroupId) {
        let position = position(&scheduler.tasks, group);
        scheduler.connections.send_control(peer, &ControlMessage::Status { group, position });
    }

    /// Keeps the answer of `peer`.
    pub(crate) fn on_status(&mut self, tasks: &Tasks, peer: usize, id: GroupId, answer: Position) {
        if tasks.groups.index(id).is_some() {
            self.0.entry(id).or_default().insert(peer, (answer, Instant::now()));
        }
    }

    /// Drops the answers for a group that is no longer open.
    pub(crate) fn forget(&mut self, group: GroupId) {
        self.0.remove(&group);
    }

    /// The error for a wait that has lasted `limit`.
    fn timeout(&self, scheduler: &Scheduler, id: usize, limit: Duration) -> Error {
        let Scheduler { tasks, timers, connections, .. } = scheduler;
        let (entry, state) = (&tasks.entries[id], tasks.group_of(id));
        let goal = || match entry.task.device_call() {
            Some(number) => Goal::OnDevice(number),
            None => Goal::OnHost(state.log.ordinal(entry.stamp.seq)),
        };
        let absentees = timers[id].queried.map(|queried| self.absentees(state, goal(), queried));
        let mut culprits = absentees.unwrap_or_default();
        if culprits.is_empty() {
            let awaited = scheduler.awaited(id);
            culprits.extend(awaited.map(|peer| (peer, "has not done its part".into())));
        }
        let mut message = format!("rank {} timed out after {limit:?}: ", connections.me);
        for (peer, what) in culprits.iter().take(MAX_NAMED) {
            let _ = write!(message, "{} {what}; ", connections.names.name(*peer));
        }
        let local_cause = entry.task.local_cause();
        message.extend(local_cause.map(|cause| format!("{cause}; ")));
        match culprits.len() {
            0 if local_cause.is_none() => message += "nothing has arrived; ",
            0..=MAX_NAMED => {}
            all => message += &format!("{} more ranks are missing too; ", all - MAX_NAMED),
        }
        message += "if that is only slowness, make the timeout longer";
        Error::new(ErrorKind::Timeout, message).blaming(culprits.iter().map(|&(peer, _)| peer))
    }

    /// The members that, by their answers since `queried`, have not reached the call `goal`,
    /// each with a phrase that says where it is instead.
    fn absentees(&self, state: &GroupState, goal: Goal, queried: Instant) -> Vec<(usize, String)> {
        let answer = |peer| {
            let &(position, when) = self.0.get(&state.id)?.get(&peer)?;
            (when >= queried).then_some(position)
        };
        let others = state.members.iter().copied().filter(|&peer| peer != state.me());
        let absent = others.filter_map(|peer| {
            let what = match answer(peer) {
                Some(Position::Open { calls, device_calls, .. })
                    if goal.is_reached(calls, device_calls) =>
                {
                    return None;
                }
                Some(Position::Open { device_calls: Some(made), .. })
                    if matches!(goal, Goal::OnDevice(_)) =>
                {
                    format!("has not arrived, and has made {made} of the group's GPU collectives")
                }
                Some(Position::Open { calls, last: Some(last), .. }) => {
                    let last = (state.describe)(&last);
                    format!("has not arrived, and last called {last} #{calls}")
                }
                Some(Position::Open { .. }) => {
                    "has not arrived, and has made no call on this group".into()
                }
                Some(Position::NotMade) => "has not made this group".into(),
                Some(Position::Dropped) => "has dropped this group".into(),
                None => "does not answer, so it has left or is stopped or cut off".into(),
            };
            Some((peer, what))
        });
        // A rank that waits in an earlier call is another victim, if anyone else is to blame.
        let is_waiting = |peer| matches!(answer(peer), Some(Position::Open { waiting: true, .. }));
        let (victims, culprits): (Vec<_>, Vec<_>) = absent.partition(|&(peer, _)| is_waiting(peer));
        if culprits.is_empty() { victims } else { culprits }
    }
}

/// How far this rank has come on a group.
fn position(tasks: &Tasks, id: GroupId) -> Position {
    match tasks.groups.index(id) {
        Some(group) => {
            let GroupState { log, device_calls, .. } = &tasks.groups.open[group];
            let waiting = tasks.unfinished().any(|(_, it)| it.collective && it.group == group);
            Position::Open {
                calls: log.calls(),
                last: log.last().map(|stamp| stamp.call),
                waiting,
                device_calls: device_calls.exact(),
            }
        }
        None if tasks.groups.closed.contains_key(&id) => Position::Dropped,
        None => Position::NotMade,
    }
}
