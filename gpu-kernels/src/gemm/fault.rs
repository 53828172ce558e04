//! How the kernel tells the host of wrong offsets and counts, which only the GPU ever sees.
//!
//! A stream has one record, in mapped host memory. A kernel fills it only while it is empty, and
//! the host empties it only after reading it. A stream runs one kernel at a time, so no two write it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use tenon_transport_core::Result;

use super::invalid;
use crate::{Gpu, Pinned};

/// `Fault` of `kernels/gemm.cu`.
#[repr(C)]
struct Record {
    found: AtomicU64,
    details: [AtomicU64; 5],
}

/// The first wrong layout that a stream has met, until it has been reported.
#[derive(Debug)]
pub(crate) struct LayoutFault {
    record: Pinned,
    /// Held while the record is read and emptied, since threads may share a stream.
    reading: Mutex<()>,
}

impl LayoutFault {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { record: Pinned::new(gpu, size_of::<Record>())?, reading: Mutex::default() })
    }

    /// Where kernels see the record.
    pub(super) fn address(&self) -> u64 {
        self.record.address()
    }

    /// Fails once for each fault that a kernel has recorded. It does not wait for the stream.
    pub(crate) fn take(&self) -> Result<()> {
        let _reading = self.reading.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the bytes are aligned and initialised, and the host touches them only as atomics.
        let record = unsafe { &*self.record.memory().as_ptr().cast::<Record>() };
        if record.found.load(Acquire) == 0 {
            return Ok(());
        }
        let [group, start, end, count, rows] = record.details.each_ref().map(|n| n.load(Relaxed));
        record.found.store(0, Release);
        let next = group + 1;
        let cause = match end.checked_sub(start) {
            None => format!(
                "`offsets[{next}]` is {end}, but `offsets[{group}]` is {start}: offsets must not \
                 decrease"
            ),
            Some(_) if end > rows => {
                format!("`offsets[{next}]` is {end}, but `x` and `y` have {rows} rows")
            }
            Some(room) => {
                format!("`counts[{group}]` is {count}, but the group has room for {room} rows")
            }
        };
        Err(invalid(format!(
            "{cause}; the GPU found that in an earlier call on this stream, so correct that \
             call's layout and compute its `y` again"
        )))
    }
}
