//! The clock for the deadlines of `connect` and the stores. It stands still while the process is
//! suspended, as by Ctrl-Z or a debugger, so that a suspension does not cause a timeout.
//!
//! A thread that connects is asleep nearly all the time. It sleeps in short spans, and counts the
//! time by which a span overruns as a suspension. Each thread has a clock of its own, so a deadline
//! is valid only on the thread that set it. The engine cannot use this clock, since several threads
//! take turns at one of its waits.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use tenon_transport_core::Result;

use crate::interrupt;

/// The most of a suspension that can go unnoticed.
const SPAN: Duration = Duration::from_millis(250);
/// A busy machine may wake a thread this late.
const JITTER: Duration = Duration::from_millis(100);

thread_local! {
    /// How long this thread has been suspended in all.
    static SUSPENDED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

pub(crate) fn now() -> Instant {
    Instant::now() - SUSPENDED.get()
}

/// Calls `sleep` with `limit`, or with a shorter span, and records any suspension during it. The
/// caller loops until its deadline.
pub(crate) fn sleep<T>(limit: Duration, sleep: impl FnOnce(Duration) -> T) -> T {
    let (span, start) = (interrupt::bound(limit.min(SPAN)), Instant::now());
    let woken = sleep(span);
    SUSPENDED.set(SUSPENDED.get() + start.elapsed().saturating_sub(span + JITTER));
    woken
}

/// Sleeps until `wake_at`, unless this thread is interrupted first.
pub(crate) fn sleep_until(wake_at: Instant) -> Result<()> {
    loop {
        sleep(wake_at.saturating_duration_since(now()), thread::sleep);
        interrupt::check()?;
        if now() >= wake_at {
            return Ok(());
        }
    }
}
