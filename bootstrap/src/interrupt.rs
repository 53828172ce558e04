//! Lets a thread break off its own waits, as Python must for Ctrl-C.
//!
//! A wait that goes on [`bound`]s its sleeps, and calls [`check`] when that is due, with no
//! lock held. One that ends soon never gets that far, and so reads no clock.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind, Result};

const INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum Watch {
    Off,
    /// What to ask, and when, once a wait has gone on for long enough to read the clock.
    On(*const dyn Fn() -> bool, Option<Instant>),
    Interrupted,
}

thread_local! {
    static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) };
}

struct Restore(Watch);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        WATCH.set(self.0);
    }
}

/// Runs `body`, whose waits call `stop` every 50 ms. It may use other groups. Once it returns
/// true, every wait in `body` ends as at a timeout, but with [`ErrorKind::Aborted`].
#[inline]
pub fn interruptible<T>(stop: &dyn Fn() -> bool, body: impl FnOnce() -> T) -> T {
    // SAFETY: only the lifetime changes, and the pointer is gone before this returns or unwinds.
    let stop = unsafe { std::mem::transmute::<&dyn Fn() -> bool, *const dyn Fn() -> bool>(stop) };
    let _restore = Restore(WATCH.replace(Watch::On(stop, None)));
    body()
}

/// As much of `sleep` as may pass before the next [`check`].
pub fn bound(sleep: Duration) -> Duration {
    left().map_or(sleep, |left| left.min(sleep))
}

/// Fails if this thread has been interrupted. The caller must hold no lock.
pub fn check() -> Result<()> {
    if is_due()
        && let Watch::On(stop, _) = WATCH.get()
    {
        let mut next = Restore(WATCH.replace(Watch::Off));
        // SAFETY: the call of `interruptible` that borrows it is further up this thread's stack.
        next.0 = if unsafe { (*stop)() } { Watch::Interrupted } else { Watch::On(stop, None) };
    }
    match WATCH.get() {
        Watch::Interrupted => Err(error("this rank")),
        _ => Ok(()),
    }
}

/// Whether it is time to call [`check`].
pub fn is_due() -> bool {
    left() == Some(Duration::ZERO)
}

/// The time until the next check, if this thread makes any.
pub fn left() -> Option<Duration> {
    match WATCH.get() {
        Watch::Off => None,
        Watch::On(stop, None) => {
            WATCH.set(Watch::On(stop, Some(Instant::now() + INTERVAL)));
            Some(INTERVAL)
        }
        Watch::On(_, Some(due)) => Some(due.saturating_duration_since(Instant::now())),
        Watch::Interrupted => Some(Duration::ZERO),
    }
}

/// The error of a wait that was broken off. `who` names the rank.
pub fn error(who: &str) -> Error {
    Error::new(ErrorKind::Aborted, format!("{who} was interrupted while it waited"))
}
