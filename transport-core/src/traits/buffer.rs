//! The registration of memory with a device, and buffers that peers can map.

use std::any::Any;

use super::Memory;
use crate::Result;

/// One registration of [`Memory`] with a device.
///
/// # Safety
/// `memory` must always return the same memory, which the buffer lets nobody read or write but the
/// engine and the peers that were given the remote key.
pub unsafe trait Buffer: Any + Send + Sync {
    /// The registered memory.
    fn memory(&self) -> &Memory;

    /// What a peer needs to reach the memory: opaque bytes, at most 30 for a device that may be one
    /// of several rails, and otherwise 256.
    fn remote_key(&self) -> Vec<u8>;

    /// Makes the remote key useless to any peer that has not used it yet.
    ///
    /// # Errors
    /// If the device cannot invalidate the key, in which case peers may still reach the memory.
    fn revoke(&mut self) -> Result<()>;
}

/// A device's capability to make buffers that peers can map.
///
/// # Safety
/// A buffer's memory must be the host's, and belong to no other buffer.
pub unsafe trait Allocate {
    /// Makes a buffer of at least `len` zeroed bytes, aligned to a page.
    ///
    /// # Errors
    /// If the memory cannot be allocated or shared.
    fn allocate(&mut self, len: usize) -> Result<Box<dyn Buffer>>;
}

/// A pair's capability to map the other side's buffers.
///
/// # Safety
/// `import` must return a mapping of the very memory that the other side exported under that key,
/// coherent for atomics, and that stays valid whatever becomes of the other side.
pub unsafe trait Share {
    /// Lets the other side import `buffer`. Returns `false` if it must be tried again later.
    ///
    /// # Errors
    /// If `buffer` is not from this pair's device, or the connection has broken.
    fn export(&mut self, buffer: &dyn Buffer) -> Result<bool>;

    /// Maps the buffer that the other side has exported under `remote_key`.
    ///
    /// # Errors
    /// If nothing was exported under that key, or it cannot be mapped.
    fn import(&mut self, remote_key: &[u8]) -> Result<Memory>;
}
