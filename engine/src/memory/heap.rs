//! The engine's large allocations, which give an error where `Vec`'s own would abort the process.

use tenon_transport_core::{Error, ErrorKind, Result};

/// `len` zero bytes, whose pages cost nothing until they are touched.
pub(crate) fn zeroed(len: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| out_of_memory(len))
}

pub(crate) fn copy_of(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(bytes.len()).map_err(|_| out_of_memory(bytes.len()))?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

/// The error for an allocation of `len` bytes that has failed.
#[cold]
pub fn out_of_memory(len: usize) -> Error {
    let message = format!(
        "cannot allocate {len} bytes: out of memory; free some, or raise the limit with `ulimit -v`"
    );
    Error::new(ErrorKind::Transport, message)
}
