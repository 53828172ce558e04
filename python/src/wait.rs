//! How a call blocks: it releases the GIL, and takes it now and then to run signal handlers, so
//! that Ctrl-C ends the wait.

use std::cell::Cell;

use pyo3::prelude::*;
use tenon::Result;
use tenon_bootstrap::interrupt;

use crate::error::raise;
use crate::shutdown;

/// Runs `body` without the GIL. Signal handlers run during its waits, and one that raises breaks
/// them off.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    body: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let (result, raised) = blocking_unless(py, || false, body);
    raised.map_or_else(|| result.map_err(|error| raise(py, error)), Err)
}

/// Like [`blocking`], but the waits also end once `stop` returns true. Returns the result, and the
/// exception that a signal handler raised, if any.
#[inline]
pub(crate) fn blocking_unless<T: Send>(
    py: Python<'_>,
    stop: impl Fn() -> bool + Send,
    body: impl FnOnce() -> T + Send,
) -> (T, Option<PyErr>) {
    py.detach(move || {
        let raised = Cell::new(None);
        let signalled = || {
            let exception = shutdown::attach(|py| py.check_signals().err()).flatten();
            exception.map(|exception| raised.set(Some(exception))).is_some()
        };
        let result = interrupt::interruptible(&|| signalled() || stop(), body);
        (result, raised.take())
    })
}

/// Drops `handle` without the GIL. It may be the job's last, and leaving a job waits for the peers.
pub(crate) fn dispose(handle: impl Send) {
    Python::try_attach(|py| py.detach(|| drop(handle)));
}
