//! The proxy FIFO, in which kernels or threads describe their writes to a host thread that carries
//! them out. The engine has one for the peers that a kernel cannot reach, and a transport may have
//! its own, as `ibgda` does.

mod ring;

use std::ops::Deref;
use std::sync::atomic::{self, AtomicU64};

pub use self::ring::{BadStamp, Source, Write};
use crate::Memory;

/// The number of slots, and so the most writes that have been pushed and have not completed. A
/// power of two.
pub const SLOTS: usize = 2048;

/// The size of a FIFO's memory.
pub const BYTES: usize = 8 * ring::words(SLOTS);

/// A FIFO in host memory that a GPU may have mapped.
pub type Fifo = ring::Ring<Words, SLOTS>;

/// The memory of a [`Fifo`].
#[derive(Debug)]
pub struct Words(Memory);

impl Words {
    /// Takes over `memory`.
    ///
    /// # Safety
    /// It must be at least [`BYTES`] zeroed bytes of the host's, aligned to 8, which nothing but the
    /// FIFO and the kernels that push to it will touch.
    pub unsafe fn new(memory: Memory) -> Self {
        Self(memory)
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the promise made to `new`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}

/// The first value of `fifo::State` in the kernels' header `fifo.cuh`, for a FIFO whose memory they
/// see at `address`.
pub fn kernel_state(address: u64) -> [u64; 16] {
    let mut state = [0; 16];
    let slots = address + 8 * ring::FIRST_SLOT as u64;
    state[..3].copy_from_slice(&[slots, address, SLOTS.ilog2().into()]);
    state
}
