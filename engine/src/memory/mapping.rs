//! Bounds-checked access to memory that other processes may be using too.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use tenon_transport_core::{Memory, Result};

use crate::wire::violation;

/// Two cache lines, since CPUs fetch them in pairs.
pub(crate) const CACHE_LINE_PAIR: usize = 128;

/// One rank's part of a window or of the shared scratch, as this process sees it.
#[derive(Clone)]
pub(crate) struct Mapping(Memory);

impl Mapping {
    /// Fails unless `memory`, which may be a peer's, is aligned and has at least `len` bytes.
    pub(crate) fn new(memory: Memory, len: usize) -> Result<Self> {
        if memory.len() < len || !memory.as_ptr().addr().is_multiple_of(CACHE_LINE_PAIR) {
            return Err(violation(format!("a buffer of {} bytes, not {len}", memory.len())));
        }
        Ok(Self(memory))
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.0
    }

    /// The address of `len` bytes at `offset`. Callers lay out within the size that they chose.
    #[inline]
    pub(crate) fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        self.0.as_ptr().wrapping_add(offset)
    }

    /// Like [`bytes`](Self::bytes), as a raw slice.
    pub(crate) fn slice(&self, range: Range<usize>) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.bytes(range.start, range.len()), range.len())
    }

    /// The words at `offset`, which must never be accessed in any other way.
    #[inline]
    pub(crate) fn words<const N: usize>(&self, offset: usize) -> &[AtomicU64; N] {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the words are in bounds and aligned, `self` keeps them alive, and `Memory`
        // promises that they are initialised and that no plain reference to them exists.
        unsafe { &*self.bytes(offset, 8 * N).cast() }
    }

    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words::<1>(offset)[0]
    }
}
