//! The library's memory that is registered with one device, found by address.
//!
//! Unlike an MPI registration cache, this needs no hooks on `free`. An entry keeps its memory
//! allocated, so its addresses cannot come to mean other memory, and it is removed when the
//! allocation or window that made it is dropped.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tenon_transport_core::Buffer;

/// The registered buffers, by start address. It has a lock of its own, since an allocation may be
/// dropped on any thread, with or without the engine's lock.
#[derive(Clone, Default)]
pub(crate) struct Regions(Arc<Mutex<BTreeMap<usize, Arc<dyn Buffer>>>>);

/// Where some bytes start within a buffer.
pub(crate) struct Part {
    pub(crate) buffer: Arc<dyn Buffer>,
    pub(crate) offset: usize,
}

/// Keeps memory registered with one device until it is dropped.
pub struct Registration {
    regions: Regions,
    start: usize,
    /// The process's count of forks when the memory was registered.
    forks: u64,
}

impl Regions {
    pub(crate) fn insert(&self, buffer: Box<dyn Buffer>) -> Registration {
        let start = buffer.memory().as_ptr().addr();
        self.lock().insert(start, buffer.into());
        Registration { regions: self.clone(), start, forks: tenon_transport_core::net::forks() }
    }

    /// The buffer that holds all of `bytes`, if one does.
    pub(crate) fn find(&self, bytes: *const [u8]) -> Option<Part> {
        let regions = self.lock();
        let (start, buffer) = regions.range(..=bytes.addr()).next_back()?;
        let offset = bytes.addr() - start;
        (offset + bytes.len() <= buffer.memory().len())
            .then(|| Part { buffer: buffer.clone(), offset })
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<usize, Arc<dyn Buffer>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Registration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Registration").field("start", &self.start).finish_non_exhaustive()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // In a forked child the buffers are the parent's, and nobody may be left to free the lock.
        if self.forks == tenon_transport_core::net::forks() {
            // Deregistering is slow, so it happens after the lock is released.
            let _buffer = self.regions.lock().remove(&self.start);
        } else {
            std::mem::forget(self.regions.clone());
        }
    }
}
