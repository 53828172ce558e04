//! Lets a blocking call be interrupted from its own thread, as Python needs for Ctrl-C.
//!
//! The caller installs a hook with [`interruptible`]. Every wait loop shortens its sleeps with
//! [`bound`], and calls [`check`] between them with no lock held. A wait that ends before its first
//! sleep calls neither, and so never reads the clock.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind, Result};

const INTERVAL: Duration = Duration::from_millis(50);

/// Returns how soon to be called again, or `None` to stop the waits.
type Callback<'a> = dyn Fn() -> Option<Duration> + 'a;

#[derive(Clone, Copy)]
enum Hook {
    Off,
    /// The hook, and when to call it next. That time is set by the first wait that sleeps.
    On(*const Callback<'static>, Option<Instant>),
    Interrupted,
}

thread_local! {
    static HOOK: Cell<Hook> = const { Cell::new(Hook::Off) };
}

struct Restore(Hook);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        HOOK.set(self.0);
    }
}

/// Runs `body`, whose waits call `stop` every 50 ms. `stop` may itself make calls on other groups.
/// Once it returns true, every wait in `body` ends as at a timeout, but with
/// [`ErrorKind::Aborted`].
#[inline]
pub fn interruptible<T>(stop: &dyn Fn() -> bool, body: impl FnOnce() -> T) -> T {
    hooked(&|| (!stop()).then_some(INTERVAL), None, body)
}

/// Runs `body`, whose waits call `watch` as often as it asks. Once that returns `None` they end, as
/// in [`interruptible`]. Unlike there, a hook that the thread already has stays in force.
pub fn watching<T>(watch: &dyn Fn() -> Option<Duration>, body: impl FnOnce() -> T) -> T {
    let outer = Cell::new(HOOK.get());
    let both = || {
        HOOK.set(outer.get());
        let (is_interrupted, outer_left) = (check().is_err(), left());
        outer.set(HOOK.replace(Hook::Off));
        if is_interrupted { None } else { Some(watch()?.min(outer_left.unwrap_or(INTERVAL))) }
    };
    let outcome = hooked(&both, Some(Instant::now()), body);
    HOOK.set(outer.get());
    outcome
}

#[inline]
fn hooked<T>(callback: &Callback, due: Option<Instant>, body: impl FnOnce() -> T) -> T {
    // SAFETY: only the lifetime changes, and the pointer is gone before this returns or unwinds.
    let callback = unsafe { std::mem::transmute::<&Callback, *const Callback<'static>>(callback) };
    let _restore = Restore(HOOK.replace(Hook::On(callback, due)));
    body()
}

/// As much of `sleep` as may pass before the next [`check`].
pub fn bound(sleep: Duration) -> Duration {
    left().map_or(sleep, |left| left.min(sleep))
}

/// Calls this thread's hook, if that is due. The caller must hold no lock.
///
/// # Errors
/// [`ErrorKind::Aborted`] if the hook has asked to stop, in this call or an earlier one.
pub fn check() -> Result<()> {
    if is_due()
        && let Hook::On(callback, _) = HOOK.get()
    {
        let mut next = Restore(HOOK.replace(Hook::Off));
        // SAFETY: the call of `hooked` that borrows it is further up this thread's stack.
        next.0 = match unsafe { (*callback)() } {
            Some(pause) => Hook::On(callback, Some(Instant::now() + pause)),
            None => Hook::Interrupted,
        };
    }
    match HOOK.get() {
        Hook::Interrupted => Err(error("this rank")),
        _ => Ok(()),
    }
}

/// Whether it is time to call [`check`].
pub fn is_due() -> bool {
    left() == Some(Duration::ZERO)
}

/// The time until the next check, if this thread makes any.
pub fn left() -> Option<Duration> {
    match HOOK.get() {
        Hook::Off => None,
        Hook::On(callback, None) => {
            HOOK.set(Hook::On(callback, Some(Instant::now() + INTERVAL)));
            Some(INTERVAL)
        }
        Hook::On(_, Some(due)) => Some(due.saturating_duration_since(Instant::now())),
        Hook::Interrupted => Some(Duration::ZERO),
    }
}

/// The error of a wait that was interrupted. `who` names the rank.
pub fn error(who: &str) -> Error {
    Error::new(ErrorKind::Aborted, format!("{who} was interrupted while it waited"))
}
