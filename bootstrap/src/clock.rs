//! The clock of `connect` and the stores, which stands still while the process is suspended.
//!
//! A thread that connects is asleep nearly all the time. It sleeps in short spans, and takes
//! whatever a span lasts beyond its limit to be a suspension. Each thread has a clock of its own,
//! so a deadline is good only on the thread that set it. The engine, whose threads take turns at
//! one wait, has a `Stopwatch` for each wait instead.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::interrupt;

/// The most of a suspension that can go unnoticed.
const SPAN: Duration = Duration::from_millis(250);
/// A busy machine may wake a thread this late.
const JITTER: Duration = Duration::from_millis(100);

thread_local! {
    static SUSPENDED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

pub(crate) fn now() -> Instant {
    Instant::now() - SUSPENDED.get()
}

/// Calls `sleep` with as much of `limit` as may pass at once. The caller loops until its deadline.
pub(crate) fn sleep<T>(limit: Duration, sleep: impl FnOnce(Duration) -> T) -> T {
    let (span, start) = (interrupt::bound(limit.min(SPAN)), Instant::now());
    let woken = sleep(span);
    SUSPENDED.set(SUSPENDED.get() + start.elapsed().saturating_sub(span + JITTER));
    woken
}
