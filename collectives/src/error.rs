//! The error for a bad argument.

use tenon_transport_core::{Error, ErrorKind};

#[cold]
pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
