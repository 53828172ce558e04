//! Memory that the library owns, and its registration with a device.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

use crate::{Error, ErrorKind, Result};

/// Bytes that stay valid for as long as any clone lives, so that hardware or a peer may reach
/// them after a call returns. It hands out addresses only, never references.
#[derive(Clone, Debug)]
pub struct Memory {
    start: NonNull<u8>,
    len: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: `Memory` gives no access to the bytes, and its owner is `Send` and `Sync`.
unsafe impl Send for Memory {}
// SAFETY: as for `Send`.
unsafe impl Sync for Memory {}

impl Memory {
    /// Wraps memory that `owner` keeps alive.
    ///
    /// # Safety
    /// Until `owner` is dropped, the `len` bytes at `start` must stay initialised, readable and
    /// writable from any thread, and no Rust reference to them may exist while Tenon uses them.
    pub unsafe fn from_raw_parts(
        start: NonNull<u8>,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self { start, len, _owner: Arc::new(owner) }
    }

    /// Private, zeroed memory that starts on a page.
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        let mapping = MmapMut::map_anon(len.max(1)).map(MmapRaw::from).map_err(|error| {
            Error::new(ErrorKind::InvalidArgument, format!("cannot allocate {len} bytes: {error}"))
        })?;
        let start = NonNull::new(mapping.as_mut_ptr()).unwrap_or(NonNull::dangling());
        // SAFETY: the mapping lasts until it is dropped, and `MmapRaw` hands out no references.
        Ok(unsafe { Self::from_raw_parts(start, len, mapping) })
    }

    /// The address of the first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// One registration of [`Memory`] with a device.
///
/// # Safety
/// `memory` must always return the same memory, which nothing but the engine and the peers that
/// were given the remote key reads or writes.
pub unsafe trait Buffer: Any + Send {
    /// The registered memory.
    fn memory(&self) -> &Memory;

    /// What a peer needs to reach the memory: opaque bytes, at most 256.
    fn remote_key(&self) -> Vec<u8>;

    /// Makes the remote key useless to any peer that has not used it yet.
    fn revoke(&mut self) -> Result<()>;
}

/// A device's capability to make buffers that peers can map.
pub trait Allocate {
    /// Makes a buffer of at least `len` zeroed bytes, aligned to a page.
    fn allocate(&mut self, len: usize) -> Result<Box<dyn Buffer>>;
}

/// A pair's capability to map the other side's buffers.
///
/// # Safety
/// `import` must return a mapping of the very memory that the other side exported under that key,
/// coherent for atomics, and that stays valid whatever becomes of the other side.
pub unsafe trait Share {
    /// Lets the other side import `buffer`. Returns `false` if it must be tried again later.
    fn export(&mut self, buffer: &dyn Buffer) -> Result<bool>;

    /// Maps the buffer that the other side has exported under `remote_key`.
    fn import(&mut self, remote_key: &[u8]) -> Result<Memory>;
}
