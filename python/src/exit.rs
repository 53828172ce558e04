//! Leaves every job before the interpreter shuts down, whatever still holds its groups.

use std::sync::{Mutex, OnceLock};

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use tenon_engine::Membership;

use crate::callbacks;
use crate::error::type_name;
use crate::wait::{self, lock, this_thread};

/// Locked only with the GIL.
static JOBS: Mutex<Vec<Membership>> = Mutex::new(Vec::new());
/// The thread that is shutting the interpreter down.
static EXITING: OnceLock<usize> = OnceLock::new();

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let leave = wrap_pyfunction!(leave, module)?;
    module.setattr("_leave", &leave)?;
    module.py().import("atexit")?.call_method1("register", (leave,)).map(drop)
}

pub(crate) fn remember(py: Python<'_>, job: Membership) -> PyResult<()> {
    py.import("tenon._worker")?.call_method0("leave_at_end")?;
    let mut jobs = lock(&JOBS);
    jobs.retain(Membership::is_held);
    jobs.push(job);
    Ok(())
}

pub(crate) fn has_begun() -> bool {
    EXITING.get().is_some()
}

/// Takes the GIL, unless the interpreter may be gone by the time that this thread gets it.
pub(crate) fn attach<T>(act: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    if is_left_behind() { None } else { Python::try_attach(act) }
}

/// What a daemon thread gets in place of an error once the exit has begun: it ends in silence.
pub(crate) fn dismissal() -> Option<PyErr> {
    is_left_behind().then(|| PySystemExit::new_err(()))
}

fn is_left_behind() -> bool {
    EXITING.get().is_some_and(|&thread| thread != this_thread()) && !callbacks::is_this_thread()
}

/// An exception as the last line of a traceback has it.
pub(crate) fn describe(exception: &Bound<'_, PyAny>) -> String {
    let (name, text) = (type_name(exception), exception.to_string());
    if text.is_empty() { name } else { format!("{name}: {text}") }
}

/// `raised` is the exception that ends this process, if the interpreter does not know of it.
#[pyfunction]
#[pyo3(signature = (raised = None))]
fn leave<'py>(py: Python<'py>, raised: Option<Bound<'py, PyAny>>) -> PyResult<()> {
    EXITING.get_or_init(this_thread);
    // An interactive interpreter keeps the last exception too, but has survived it.
    let sys = py.import("sys")?;
    let uncaught = sys.getattr("last_value").ok().filter(|_| sys.getattr("ps1").is_err());
    let reason = raised.or(uncaught).map(|exception| format!("uncaught {}", describe(&exception)));
    let jobs = std::mem::take(&mut *lock(&JOBS));
    let left = wait::blocking(py, || {
        jobs.iter().for_each(|job| job.end(reason.as_deref()));
        Ok(())
    });
    callbacks::stop(py);
    left
}
