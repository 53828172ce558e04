//! Joins a job.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::config::with_config;
use crate::group::Group;
use crate::wait;

/// Joins the job, and returns the group of all its ranks.
///
/// Settings are keywords, or one string such as `"transport=tcp timeout=30s"`, and keywords win.
/// Whatever is left out or `None` comes from `TENON_<KEY>` variables, and then from the launcher.
/// `store` may be an object with the methods of PyTorch's `Store`, and times may be seconds or a
/// `timedelta`.
#[pyfunction]
#[pyo3(signature = (config = "", /, **settings))]
pub(crate) fn connect(
    py: Python<'_>,
    config: &str,
    settings: Option<&Bound<'_, PyDict>>,
) -> PyResult<Group> {
    let world =
        with_config(config, settings, |config| wait::blocking(py, || tenon::connect(config?)))?;
    Group::world(py, world)
}
