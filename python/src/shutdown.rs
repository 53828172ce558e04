//! Whether the interpreter has begun to shut down, and which threads may still use it.
//!
//! Once the exit handler has started, a daemon thread that takes the GIL may find the interpreter
//! gone. Only the thread that runs the handler, and the callback thread that it waits for, go on.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether this thread may use the interpreter during the shutdown.
    static IS_EXEMPT: Cell<bool> = const { Cell::new(false) };
}

/// Marks the start of the shutdown. The first thread to call this is the one that carries it out.
pub(crate) fn begin() {
    if !HAS_BEGUN.swap(true, SeqCst) {
        exempt_this_thread();
    }
}

pub(crate) fn has_begun() -> bool {
    HAS_BEGUN.load(SeqCst)
}

/// Lets this thread use the interpreter during the shutdown, which must therefore wait for it.
pub(crate) fn exempt_this_thread() {
    IS_EXEMPT.set(true);
}

/// Takes the GIL, unless the interpreter may be gone by the time that this thread gets it.
pub(crate) fn attach<T>(act: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    if must_stop() { None } else { Python::try_attach(act) }
}

/// During the shutdown, the `SystemExit` that a daemon thread raises in place of any error, so
/// that it ends without a traceback.
pub(crate) fn silent_exit() -> Option<PyErr> {
    must_stop().then(|| PySystemExit::new_err(()))
}

fn must_stop() -> bool {
    has_begun() && !IS_EXEMPT.get()
}
