//! Remote memory access (RMA): one-sided writes that bypass the engine, which a GPU kernel or the
//! caller's own thread starts.
//!
//! A transport offers them through [`Device::rma_provider`](crate::Device::rma_provider). Each window
//! or GPU channel then opens an [`RmaChannel`] among its ranks' blocks of memory.

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Memory;
use crate::Result;

/// A device's capability to make [`RmaChannel`]s. It is called outside the engine, and may block.
///
/// # Safety
/// An RMA channel must hold on to its block for as long as the device can reach it, and the device may
/// write to it only what the channel's peers put there.
pub unsafe trait RmaProvider: Send + Sync {
    /// The most queues that an RMA channel has to each peer: at least one.
    fn queues(&self) -> usize;

    /// Whether its channels can be fed by threads, with no accelerator.
    fn serves_threads(&self) -> bool;

    /// The most bytes that a channel that is [opened](Self::open) with these arguments holds besides its
    /// block: of the accelerator's memory if it is `for_kernels`, and otherwise of the host's.
    fn footprint(&self, peers: &[bool], queues: usize, for_kernels: bool) -> usize {
        let _ = (peers, queues, for_kernels);
        0
    }

    /// Makes one rank's end of an RMA channel. `peers` says for each rank of a group whether it is to be
    /// reached. Kernels of `accelerator` will feed it, or else threads.
    fn open(
        &self,
        block: &Memory,
        peers: &[bool],
        queues: usize,
        accelerator: Option<Arc<dyn Accelerator>>,
    ) -> Result<Box<dyn RmaChannel>>;
}

/// One rank's end of one-sided connections among blocks of memory, one block on each rank.
///
/// There are numbered *queues* to each peer, each of which keeps two kinds of order, whatever the
/// network does. A word lands after every earlier write on its queue, so that it may be a flag. A put
/// lands after the earlier writes to any of the same bytes. Offsets count from the start of a block.
///
/// # Safety
/// A write may touch only the bytes that it names, and only within the two blocks. Once the channel
/// has been dropped, nothing may be read or written on its behalf, or on a peer's.
pub unsafe trait RmaChannel: Send + Sync {
    /// What `peer` needs to connect to this end: opaque bytes, at most 255.
    fn address(&self, peer: usize) -> Vec<u8>;

    /// Connects, given each peer's address for this rank. Nothing is written until all ends have.
    fn connect(&mut self, addresses: &[&[u8]]) -> Result<()>;

    /// Notes that `peer` has dropped its end. Writes to it, past and future, then count as done.
    fn abandon(&self, peer: usize);

    /// Fails if a write has, and blames its peer.
    fn check(&self) -> Result<()>;

    /// How threads feed it, if it was made for them.
    fn proxy_fifo(&self) -> Option<&dyn ProxyFifo> {
        None
    }

    /// How kernels feed it, if it was made for an accelerator.
    fn device_side(&self) -> Option<DeviceSide> {
        None
    }
}

/// The side of an [`RmaChannel`] that threads use. No method blocks, and `false` means "not yet".
pub trait ProxyFifo {
    /// Writes the bytes `source` of this block at `offset` of the peer's.
    fn try_put(&self, peer: usize, queue: usize, offset: usize, source: Range<usize>) -> bool;

    /// Writes one word at `offset` of the peer's block, once all earlier writes on the queue have landed.
    fn try_write(&self, peer: usize, queue: usize, offset: usize, value: u64) -> bool;

    /// Whether every write so far has ended, so that its source may be changed.
    fn is_flushed(&self) -> bool;
}

/// The side of an [`RmaChannel`] that kernels use.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSide {
    /// The accelerator's address of what the source calls `rma::State`.
    pub state: u64,
    /// The names and texts of CUDA headers. One of them takes the place of `rma.cuh`, whose
    /// default in `tenon::gpu` says what it must define.
    pub headers: &'static [(&'static str, &'static str)],
}

/// The memory of the GPU whose kernels feed an [`RmaChannel`]. Any method may wait for running kernels,
/// and so may dropping what it returns.
///
/// # Safety
/// Each result must be the memory that its method describes.
pub unsafe trait Accelerator: Send + Sync {
    /// Allocates its own memory, aligned to 64 KiB and fit to register, with these contents.
    fn upload(&self, bytes: &[u8]) -> Result<Memory>;

    /// Lets kernels load and store `memory`, which is whole pages of the host's.
    fn map(&self, memory: &Memory) -> Result<Mapped>;

    /// Lets kernels store to a card's registers, which need not start a page. Channels may share a
    /// page, so it can be mapped any number of times.
    ///
    /// # Safety
    /// The page of `registers` must stay mapped in this process until the result is dropped.
    unsafe fn map_registers(&self, registers: NonNull<u8>) -> Result<Mapped>;
}

/// Keeps something of the host's within reach of an [`Accelerator`]'s kernels.
#[derive(Debug)]
pub struct Mapped {
    address: u64,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Mapped {
    /// Kernels see it at `address` until `owner` is dropped.
    pub fn new(address: u64, owner: impl Any + Send + Sync) -> Self {
        Self { address, _owner: Box::new(owner) }
    }

    /// Where kernels see it.
    pub fn address(&self) -> u64 {
        self.address
    }
}
