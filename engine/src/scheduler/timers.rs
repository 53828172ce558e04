//! The timers of one task. `progress::watchdog` checks them.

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
}

impl Timers {
    /// Sets the timers up for a new task.
    #[inline]
    pub(super) fn begin(&mut self, limit: Option<Duration>) {
        self.stall_check = None;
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
    pub(crate) fn start_now(&mut self, limit: Duration) {
        self.restart(Some(limit));
        self.stopwatch = Stopwatch::started();
    }
}
