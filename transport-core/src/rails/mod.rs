//! Several devices of one transport, made to look like one.

use crate::{Device, Error, ErrorKind, Result};

/// Makes one device of `rails`.
pub(crate) fn bond(rails: Vec<Box<dyn Device>>) -> Result<Box<dyn Device>> {
    rails.into_iter().next().ok_or_else(|| Error::new(ErrorKind::Unavailable, "it has no device"))
}
