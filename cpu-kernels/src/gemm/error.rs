//! The error of a GEMM, and the check of a slice's length.

use std::fmt;

/// Arguments that describe no multiplication, or one that there is no memory for. The message names
/// the argument and both values, or the size.
///
/// The `?` operator turns it into a `tenon::Error` of the kind `InvalidArgument`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl Error {
    pub(crate) fn new(message: String) -> Self {
        Self(message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "grouped GEMM: {}", self.0)
    }
}

impl std::error::Error for Error {}

impl From<Error> for tenon_transport_core::Error {
    fn from(error: Error) -> Self {
        Self::invalid_argument(error)
    }
}

/// Checks that the slice `argument` has as many elements as the product of the named sizes.
///
/// # Errors
/// If the length differs. The message gives both lengths.
pub fn check_length(argument: &str, length: usize, shape: &[(&str, usize)]) -> Result<(), Error> {
    let needed = shape.iter().fold(1u128, |all, &(_, size)| all.saturating_mul(size as u128));
    if needed == length as u128 {
        return Ok(());
    }
    let names: Vec<_> = shape.iter().map(|&(name, _)| name).collect();
    let sizes: Vec<_> = shape.iter().map(|(_, size)| size.to_string()).collect();
    Err(Error(format!(
        "`{argument}` has {length} elements, but {} is {} = {needed}",
        names.join(" × "),
        sizes.join(" × ")
    )))
}

/// `length` zeros to hold `what`.
pub(crate) fn zeros<T: bytemuck::Zeroable>(length: usize, what: &str) -> Result<Vec<T>, Error> {
    bytemuck::try_zeroed_vec(length).map_err(|()| {
        let bytes = length.saturating_mul(size_of::<T>());
        Error(format!(
            "no memory for {bytes} bytes of {what}: free some, or raise the process's limit"
        ))
    })
}
