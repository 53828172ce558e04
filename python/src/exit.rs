//! Leaves every job before the interpreter shuts down, whatever still holds its groups.

use std::sync::Mutex;

use pyo3::prelude::*;
use tenon_engine::Membership;

use crate::error::describe;
use crate::mutex::lock;
use crate::{devices, request, shutdown, wait};

/// The jobs that this process has joined. Locked only with the GIL.
static JOBS: Mutex<Vec<Membership>> = Mutex::new(Vec::new());

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let leave = wrap_pyfunction!(leave, module)?;
    module.setattr("_leave", &leave)?;
    module.py().import("atexit")?.call_method1("register", (leave,)).map(drop)
}

/// Records a job that `connect` has joined, so that the exit handler leaves it.
pub(crate) fn remember(py: Python<'_>, job: Membership) -> PyResult<()> {
    py.import("tenon._worker")?.call_method0("leave_at_end")?;
    let mut jobs = lock(&JOBS);
    jobs.retain(Membership::is_held);
    jobs.push(job);
    Ok(())
}

/// The exit handler. `raised` is the exception that ends this process, if the interpreter does not
/// know of it.
#[pyfunction]
#[pyo3(signature = (raised = None))]
fn leave<'py>(py: Python<'py>, raised: Option<Bound<'py, PyAny>>) -> PyResult<()> {
    shutdown::begin();
    // An interactive interpreter keeps the last exception too, but has survived it.
    let sys = py.import("sys")?;
    let uncaught = sys.getattr("last_value").ok().filter(|_| sys.getattr("ps1").is_err());
    let reason = raised.or(uncaught).map(|exception| format!("uncaught {}", describe(&exception)));
    let jobs = std::mem::take(&mut *lock(&JOBS));
    let gpus = devices::opened(py);
    let left = wait::blocking(py, || {
        // Leaving would break off the calls that are still queued, which the peers may need.
        if reason.is_none() && jobs.iter().any(Membership::is_held) {
            gpus.iter().for_each(tenon_gpu_kernels::ext::quiesce);
        }
        jobs.iter().for_each(|job| job.end(reason.as_deref()));
        Ok(())
    });
    request::stop_callbacks(py);
    left
}
