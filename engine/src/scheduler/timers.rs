//! The timers of each task, and when they are next due. `progress::watchdog` checks them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::task::Waker;
use std::time::{Duration, Instant};

use tenon_transport_core::Error;

use crate::stopwatch::Stopwatch;

/// The deadline of the current wait for a task, and when to check the task for a stall.
#[derive(Default)]
pub(crate) struct Timers {
    /// How long the current wait may last, if anyone waits.
    pub(crate) limit: Option<Duration>,
    pub(crate) stopwatch: Stopwatch,
    /// When the members were asked how far they have come, shortly before the wait expires.
    pub(crate) queried: Option<Instant>,
    /// When next to ask the peers whether they made the same call, and the interval that led there.
    pub(crate) stall_check: Option<(Instant, Duration)>,
    /// Set when the wait has expired.
    pub(crate) expired: Option<Error>,
    /// Whom to wake then, or when the task ends.
    pub(crate) waker: Option<Waker>,
    /// When a run of the timers first saw the task, which is soon after it began.
    pub(crate) since: Option<Instant>,
    /// Whether the task's id is in [`Agenda::started`]. Like `due`, it outlasts the task.
    is_listed: bool,
    /// The time of the one entry in [`Agenda::due`] that counts for this id.
    due: Option<Instant>,
}

impl Timers {
    /// Sets the timers up for a new task.
    #[inline]
    pub(super) fn begin(&mut self, limit: Option<Duration>) {
        (self.stall_check, self.since) = (None, None);
        self.restart(limit);
    }

    /// Begins a new wait, or with `None` ends one. Its time counts from the watchdog's next run,
    /// which spares a quick call from reading the clock.
    #[inline]
    pub(crate) fn restart(&mut self, limit: Option<Duration>) {
        (self.limit, self.queried, self.expired) = (limit, None, None);
        self.stopwatch = Stopwatch::default();
    }

    /// Begins a wait whose time counts from now.
    pub(super) fn start_now(&mut self, limit: Duration) {
        self.restart(Some(limit));
        self.stopwatch = Stopwatch::started();
    }
}

/// Which tasks' timers need checking, so that a run of the timers need not visit every task.
///
/// Nothing is removed when a task ends. An id may therefore come up when its task is gone, or early
/// for the next task that has it, and checking timers early does no harm.
pub(crate) struct Agenda {
    /// The tasks that have begun, or begun a wait, since the last run.
    started: Vec<usize>,
    due: BinaryHeap<Reverse<(Instant, usize)>>,
}

impl Agenda {
    pub(super) fn new() -> Self {
        // With this much room, steady use allocates nothing.
        Self { started: Vec::with_capacity(64), due: BinaryHeap::with_capacity(256) }
    }

    /// Has the next run check the task `id`, whose timers these are.
    #[inline]
    pub(super) fn add(&mut self, id: usize, timers: &mut Timers) {
        if !std::mem::replace(&mut timers.is_listed, true) {
            self.started.push(id);
        }
    }

    /// Has the task `id` checked again at `when`, or earlier.
    pub(crate) fn add_at(&mut self, id: usize, timers: &mut Timers, when: Instant) {
        if timers.due.is_none_or(|due| when < due) {
            timers.due = Some(when);
            self.due.push(Reverse((when, id)));
        }
    }

    /// Removes an id that is due to be checked by `now`. `timers` are those of all tasks.
    pub(crate) fn pop(&mut self, timers: &mut [Timers], now: Instant) -> Option<usize> {
        if let Some(id) = self.started.pop() {
            timers[id].is_listed = false;
            return Some(id);
        }
        while self.next().is_some_and(|when| when <= now) {
            let Reverse((when, id)) = self.due.pop()?;
            if timers[id].due.take_if(|due| *due == when).is_some() {
                return Some(id);
            }
        }
        None
    }

    /// When the next check is due, apart from those of tasks that have just started.
    pub(crate) fn next(&self) -> Option<Instant> {
        self.due.peek().map(|&Reverse((when, _))| when)
    }
}
