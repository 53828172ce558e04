//! A ring in memory that two processes have mapped.

use tenon_transport_core::{Error, ErrorKind, Memory, Result};

use super::{Consumer, Cursors, Producer, Storage, Watcher, ends};

/// The cursors have a page to themselves, and the bytes follow.
const PAGE: usize = 4096;
const ONE_RING: usize = PAGE + SharedRing::CAPACITY;
const _: () = assert!(size_of::<Cursors>() <= PAGE);

#[derive(Clone)]
pub(crate) struct SharedRing {
    memory: Memory,
    offset: usize,
}

impl SharedRing {
    /// The size of a pair's memory: a ring for each direction.
    pub(crate) const BYTES: usize = 2 * ONE_RING;

    /// Makes one side's producer, consumer and watcher. The side that is `first` sends on the first
    /// ring.
    ///
    /// # Safety
    /// `memory` must be a fresh mapping that is used for nothing else, and be attached at most
    /// once with each value of `first`.
    pub(crate) unsafe fn attach(
        memory: &Memory,
        first: bool,
    ) -> Result<(Producer<Self>, Consumer<Self>, Watcher<Self>)> {
        if memory.len() != Self::BYTES {
            return Err(Error::new(ErrorKind::Protocol, "the peer's rings have another size"));
        }
        let ring =
            |first| Self { memory: memory.clone(), offset: if first { 0 } else { ONE_RING } };
        // SAFETY: the other side, if any, takes the opposite ends.
        Ok(unsafe { ends(ring(first), ring(!first)) })
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(self.offset + offset)
    }
}

impl Storage for SharedRing {
    const CAPACITY: usize = 512 << 10;
    const STRIDE: usize = 32 << 10;

    fn cursors(&self) -> &Cursors {
        // SAFETY: the page is mapped, aligned, and holds only atomics, for which any bits will do.
        unsafe { &*self.at(0).cast() }
    }

    unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the caller owns the destination, which `attach` found to be inside the mapping.
        unsafe { self.at(PAGE + offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    unsafe fn read(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the caller owns the bytes, which `attach` found to be inside the mapping.
        unsafe { std::slice::from_raw_parts(self.at(PAGE + offset), len) }
    }
}
