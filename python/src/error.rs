//! Turns errors into the package's exceptions.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tenon::{Error, ErrorKind};

use crate::shutdown;

/// The exception that is named after the error's kind.
#[cold]
pub(crate) fn raise(py: Python<'_>, error: Error) -> PyErr {
    let exception = || {
        let package = py.import("tenon")?;
        let class = package.getattr(format!("{:?}Error", error.kind()));
        let exception = class.or_else(|_| package.getattr("Error"))?.call1((error.to_string(),))?;
        exception.setattr("ranks", PyTuple::new(py, error.ranks())?)?;
        Ok(PyErr::from_value(exception))
    };
    shutdown::silent_exit().unwrap_or_else(|| exception().unwrap_or_else(|failure| failure))
}

#[cold]
pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// The name of an object's type, for a message.
pub(crate) fn type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "object".into(), |name| name.to_string())
}

/// An exception as the last line of a traceback has it.
pub(crate) fn describe(exception: &Bound<'_, PyAny>) -> String {
    let (name, text) = (type_name(exception), exception.to_string());
    if text.is_empty() { name } else { format!("{name}: {text}") }
}
