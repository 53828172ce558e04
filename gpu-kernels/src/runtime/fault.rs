//! How a kernel tells the host of a bad argument that only the GPU ever sees, such as a wrong offset
//! in device memory.
//!
//! A stream has one record, in mapped host memory. A kernel fills it only while it is empty, and
//! the host empties it only after reading it. A stream runs one kernel at a time, so no two kernels
//! write the record at once.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use tenon_transport_core::{Error, Result};

use super::Pinned;
use crate::Gpu;

/// Turns the details that a kernel has recorded into an error.
pub(crate) type Explain = fn([u64; 5]) -> Error;

/// The record as kernels see it, such as `Fault` in `kernels/gemm.cu`.
#[repr(C)]
struct Words {
    found: AtomicU64,
    details: [AtomicU64; 5],
}

/// Holds the first fault that a stream's kernels have found, until it has been reported.
#[derive(Debug)]
pub(crate) struct FaultRecord {
    words: Pinned,
    explain: Explain,
    /// Held while the record is read and emptied, since threads may share a stream.
    reading: Mutex<()>,
}

impl FaultRecord {
    pub(super) fn new(gpu: &Gpu, explain: Explain) -> Result<Self> {
        let words = Pinned::new(gpu, size_of::<Words>())?;
        Ok(Self { words, explain, reading: Mutex::default() })
    }

    /// The address at which kernels see the record.
    pub(crate) fn address(&self) -> u64 {
        self.words.address()
    }

    /// Fails once for each fault that a kernel has recorded. It does not wait for the stream.
    pub(super) fn take(&self) -> Result<()> {
        let _reading = self.reading.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the bytes are aligned and initialised, and the host touches them only as atomics.
        let words = unsafe { &*self.words.memory().as_ptr().cast::<Words>() };
        if words.found.load(Acquire) == 0 {
            return Ok(());
        }
        let details = words.details.each_ref().map(|word| word.load(Relaxed));
        words.found.store(0, Release);
        Err((self.explain)(details))
    }
}
