//! Lets a rank that is unwinding from a panic tell its peers why. A destructor cannot see the
//! panic's message, so a panic hook records it.

use std::cell::RefCell;
use std::sync::Once;
use std::{panic, thread};

thread_local! {
    static LATEST: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Adds to the process's panic hook, which still runs.
pub(crate) fn listen() {
    static HOOKED: Once = Once::new();
    // Changing the hook while panicking would itself panic.
    if !thread::panicking() {
        HOOKED.call_once(|| {
            let previous = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                let place = info.location().map(|place| format!(" at {place}")).unwrap_or_default();
                let _ = LATEST.try_with(|latest| {
                    latest.replace(Some(format!("{place}: {}", text(info.payload()))))
                });
                previous(info);
            }));
        });
    }
}

/// Logs under the engine's lock. A subscriber is the user's code, and if its panic cut a failure
/// short, a task would stay in the engine after the borrow of its buffers had ended.
pub(crate) fn log(event: impl FnOnce()) {
    let _ = panic::catch_unwind(panic::AssertUnwindSafe(event));
}

/// The message in a panic's payload.
pub(crate) fn text(payload: &(dyn std::any::Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// If this thread is unwinding, a phrase such as "panicked at main.rs:3:5: oops", to follow the
/// rank's name in an error.
pub(crate) fn current() -> Option<String> {
    let latest = || LATEST.try_with(|latest| latest.borrow().clone()).ok().flatten();
    thread::panicking().then(|| format!("panicked{}", latest().unwrap_or_default()))
}
