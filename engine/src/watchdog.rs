//! Everything that depends on the time: stalls, deadlines, and saying who is to blame.
//!
//! The clock is read only in a sweep, and a task's time starts at the first sweep that sees it, so
//! a call that completes at once reads no clock. Time in which this process did not run is left out.

use std::fmt::Write;
use std::task::Waker;
use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind};

use super::call::Stamp;
use super::context::{Context, GroupId, SAME_CALLS};
use super::notice::{Notice, Position};
use super::outlet::blame;
use super::progress::Engine;
use super::rank_set::RankSet;
use super::stopwatch::Stopwatch;

/// A stalled collective asks its peers whether they made the same call after this long, and then
/// at doubling intervals.
const FIRST_PROBE: Duration = Duration::from_millis(50);
/// The longest between two probes, or two sweeps.
const LONGEST: Duration = Duration::from_secs(2);
/// How long to try to learn which call differed, once it is certain that one did.
const DISPUTE: Duration = Duration::from_millis(500);
/// The most time before a deadline that is spent on finding out who has not arrived.
const ROLL_CALL: Duration = Duration::from_millis(500);
/// A wait shorter than this is a poll, and not worth a roll call.
const BRIEF: Duration = Duration::from_millis(200);
/// How long a broken pair waits for the control channel to explain it.
const GRACE: Duration = Duration::from_millis(500);
/// The most ranks that one message names.
const NAMED: usize = 8;

/// The timers of one task.
#[derive(Default)]
pub(super) struct Watch {
    /// How long the current wait may last, if anyone waits.
    limit: Option<Duration>,
    stopwatch: Stopwatch,
    /// When the roll was called.
    asked: Option<Instant>,
    /// When to probe next, and the interval that led there.
    probe: Option<(Instant, Duration)>,
    /// Set when the wait has expired.
    pub(super) expired: Option<Error>,
    /// Whom to wake then, or when the task ends.
    pub(super) waker: Option<Waker>,
}

impl Watch {
    /// Starts to watch a new task.
    #[inline]
    pub(super) fn begin(&mut self, limit: Option<Duration>) {
        self.probe = None;
        self.restart(limit);
    }

    /// Begins a new wait, or with `None` ends one.
    #[inline]
    pub(super) fn restart(&mut self, limit: Option<Duration>) {
        (self.limit, self.asked, self.expired) = (limit, None, None);
        self.stopwatch = Stopwatch::default();
    }

    /// Begins a wait whose time counts from now.
    pub(super) fn start_now(&mut self, limit: Duration) {
        self.restart(Some(limit));
        self.stopwatch = Stopwatch::started();
    }

    pub(super) fn is_running(&self) -> bool {
        self.limit.is_some()
    }
}

impl Engine {
    /// Does what has fallen due, and returns how long it is until something else may.
    pub(super) fn sweep(&mut self, now: Instant) -> Duration {
        let next_probe = self.links.probe_paths(&self.ledger, now);
        let mut next = if self.links.broken.is_empty() { LONGEST } else { GRACE / 4 };
        while let Some(at) = self.links.broken.iter().position(|broken| now >= broken.when + GRACE)
        {
            let broken = self.links.broken.swap_remove(at);
            self.links.tell(broken.peer, &Notice::Broken { error: broken.error.clone() });
            // A peer closes the pair once it has read the last frame, and will say if it has not.
            if self.links.leaving {
                self.links.close(broken.peer);
            } else {
                self.cut_off(broken.peer, broken.error);
            }
            next = Duration::ZERO;
        }
        next = next.min(next_probe).min(self.attend_departure().unwrap_or(LONGEST));
        self.check_conduits();
        for id in 0..self.ledger.tasks.capacity() {
            if self.ledger.tasks.get(id).is_some_and(|entry| entry.outcome.is_none()) {
                next = next.min(self.probe(id, now)).min(self.check_deadline(id, now));
            }
        }
        next
    }

    /// A peer may be waiting for a window's write that has failed, whatever this rank waits for.
    /// The conduits of kernels have a watcher of their own.
    fn check_conduits(&mut self) {
        let sound =
            self.ledger.contexts.open.iter().filter(|(_, context)| context.failure.is_none());
        for (group, Context { conduits, members, .. }) in sound {
            let mut windows = conduits.values().filter(|conduit| conduit.proxy_fifo().is_some());
            let error = windows.find_map(|conduit| conduit.check().err());
            self.ledger.faults.extend(error.map(|error| (group, blame(error, members))));
        }
    }

    /// The world's ranks that a task is waiting for.
    pub(super) fn awaited(&self, id: usize) -> impl Iterator<Item = usize> {
        self.links.talked_to.iter().copied().filter(move |&peer| {
            self.ledger.tasks[id].awaits == Some(peer)
                || self.links.get(peer).is_some_and(|link| link.tasks().any(|task| task == id))
        })
    }

    /// Ranks that made different calls may have chosen plans that never meet. This finds them.
    fn probe(&mut self, id: usize, now: Instant) -> Duration {
        let (entry, watch) = (&self.ledger.tasks[id], &mut self.ledger.watches[id]);
        if !entry.collective {
            return LONGEST;
        }
        let (due, interval) = *watch.probe.get_or_insert((now + FIRST_PROBE, FIRST_PROBE));
        if now < due {
            return due - now;
        }
        let interval = LONGEST.min(2 * interval);
        watch.probe = Some((now + interval, interval));
        let context = &self.ledger.contexts.open[entry.context];
        let notice =
            Notice::Stalled { group: context.id, calls: context.log.up_to(entry.stamp.seq) };
        let (group, unsettled) =
            (entry.context, entry.awaits.filter(|_| entry.disputed && interval > DISPUTE));
        for peer in self.awaited(id).collect::<Vec<_>>() {
            self.links.tell(peer, &notice);
            self.audit(peer);
        }
        if let Some(peer) = unsettled {
            let error = self.ledger.contexts.open[group].contrast(
                peer,
                "made one call earlier",
                "made another",
                SAME_CALLS,
            );
            self.ledger.faults.push((group, error));
        }
        interval
    }

    /// Checks the messages of `peer` that came before this rank had made their calls.
    pub(super) fn audit(&mut self, peer: usize) {
        for header in self.links.get(peer).into_iter().flat_map(|link| link.unmatched()) {
            self.ledger.admit(peer, header);
        }
    }

    /// Compares the latest calls of `peer`, which is stalled, with this rank's.
    pub(super) fn check_stall(&mut self, peer: usize, group: GroupId, calls: &[Stamp]) {
        let contexts = &mut self.ledger.contexts;
        let Some(last) = calls.last() else { return };
        let open = contexts.index(group).map(|index| (index, &contexts.open[index]));
        if let Some((index, context)) = open
            && let Some(error) = calls.iter().find_map(|theirs| context.compare(peer, theirs).err())
        {
            self.ledger.faults.push((index, error));
        } else if let Some(closed) = contexts.closed.get_mut(&group)
            && last.seq.wrapping_sub(closed.tally.calls as u32).cast_signed() >= 0
        {
            // The peer's call reports it, and this rank's own results are right.
            closed.is_sound = false;
            let (me, made) = (self.links.me, closed.tally.calls);
            let error = if self.links.closing {
                self.has_left(me)
            } else {
                let (own, them) = (self.links.names.name(me), self.links.names.name(peer));
                let message =
                    format!("{own} dropped the group after {made} calls, but {them} made more");
                Error::new(ErrorKind::Mismatch, message).blaming([me])
            };
            self.announce(group, RankSet::of([me, peer]), error);
        }
    }

    /// How far this rank has come on a group.
    pub(super) fn position(&self, group: GroupId) -> Position {
        let contexts = &self.ledger.contexts;
        match contexts.index(group) {
            Some(index) => {
                let log = &contexts.open[index].log;
                let mut running =
                    self.ledger.tasks.iter().filter(|(_, entry)| entry.outcome.is_none());
                let waiting = running.any(|(_, entry)| entry.collective && entry.context == index);
                let last = log.last().map(|stamp| stamp.call);
                Position::Open { calls: log.calls(), last, waiting }
            }
            None if contexts.closed.contains_key(&group) => Position::Dropped,
            None => Position::NotMade,
        }
    }

    fn check_deadline(&mut self, id: usize, now: Instant) -> Duration {
        let (entry, watch) = (&self.ledger.tasks[id], &mut self.ledger.watches[id]);
        let Some(limit) = watch.limit.filter(|_| watch.expired.is_none()) else { return LONGEST };
        let (left, interval) = (watch.stopwatch.left(now, limit), Stopwatch::interval(limit));
        if entry.collective && limit >= BRIEF && watch.asked.is_none() {
            let lead = ROLL_CALL.min(limit / 4);
            if left > lead {
                return interval.min(left - lead);
            }
            // If this rank itself was held up, the others still get their time to answer.
            watch.stopwatch.leave(lead, limit);
            watch.asked = Some(now);
            let context = &self.ledger.contexts.open[entry.context];
            let notice = Notice::RollCall { group: context.id };
            context.members.iter().for_each(|&peer| self.links.tell(peer, &notice));
            return interval.min(lead);
        }
        if left.is_zero() {
            let error = self.timeout(id, limit);
            let watch = &mut self.ledger.watches[id];
            watch.expired = Some(error);
            self.deferred.wakers.extend(watch.waker.take());
            self.news = true;
        }
        interval.min(left)
    }

    fn timeout(&self, id: usize, limit: Duration) -> Error {
        let entry = &self.ledger.tasks[id];
        let context = &self.ledger.contexts.open[entry.context];
        let mut culprits = match self.ledger.watches[id].asked {
            Some(asked) => absentees(context, context.log.ordinal(entry.stamp.seq), asked),
            None => Vec::new(),
        };
        if culprits.is_empty() {
            culprits.extend(self.awaited(id).map(|peer| (peer, "has not done its part".into())));
        }
        let mut message = format!("rank {} timed out after {limit:?}: ", self.links.me);
        for (peer, what) in culprits.iter().take(NAMED) {
            let _ = write!(message, "{} {what}; ", self.links.names.name(*peer));
        }
        let holdup = entry.task.holdup();
        message.extend(holdup.map(|holdup| format!("{holdup}; ")));
        match culprits.len() {
            0 if holdup.is_none() => message += "nothing has arrived; ",
            0..=NAMED => {}
            all => message += &format!("{} more ranks are missing too; ", all - NAMED),
        }
        message += "if that is only slowness, make the timeout longer";
        Error::new(ErrorKind::Timeout, message).blaming(culprits.iter().map(|&(peer, _)| peer))
    }
}

/// The members that, by their answers to a roll call, have not reached the call `ordinal`.
fn absentees(context: &Context, ordinal: u64, asked: Instant) -> Vec<(usize, String)> {
    let others = context.members.iter().copied().filter(|&peer| peer != context.me());
    let answer =
        |peer| context.roll.get(&peer).filter(|(_, when)| *when >= asked).map(|answer| answer.0);
    let absent = others.filter_map(|peer| {
        let what = match answer(peer) {
            Some(Position::Open { calls, .. }) if calls >= ordinal => return None,
            Some(Position::Open { calls, last: Some(last), .. }) => {
                format!("has not arrived, and last called {} #{calls}", (context.describe)(&last))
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
    // A rank that is held up in an earlier call is another victim, if there is anyone else to blame.
    let (victims, culprits): (Vec<_>, Vec<_>) = absent
        .partition(|&(peer, _)| matches!(answer(peer), Some(Position::Open { waiting: true, .. })));
    if culprits.is_empty() { victims } else { culprits }
}
