//! Device memory: [`GpuBuffer`] owns it, and [`GpuSlice`] borrows it.
//!
//! The host never dereferences either. Memory is let go only after its last buffer has been dropped
//! and the work queued on it has finished, as `release` arranges.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, DerefMut, RangeBounds};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use bytemuck::Pod;
use tenon_transport_core::{Memory, Result};

use super::block::Kind;
use super::release::{Allocation, Borrowed};
use crate::{Gpu, invalid};

/// Some elements in a GPU's memory. It is to a [`GpuBuffer`] what a slice is to a `Vec`.
// A reference to it carries the device's address and the length. Its elements have no size, so it
// refers to no bytes of the host's memory.
#[repr(transparent)]
pub struct GpuSlice<T> {
    element: PhantomData<T>,
    elements: [()],
}

impl<T> GpuSlice<T> {
    /// Views `len` elements at the device's `address`, such as another library's tensor. Making
    /// and dropping the view call nothing. Each call that is given it checks its GPU and alignment.
    ///
    /// # Safety
    /// The elements must stay allocated until all the work that is queued on them has finished,
    /// which may be after `'a` has ended. An allocator that reuses memory in the order of the
    /// stream on which that work is queued, as PyTorch's does, meets this.
    pub unsafe fn from_raw_parts<'a>(address: u64, len: usize) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw_parts_mut(address, len) }
    }

    /// Like [`from_raw_parts`](Self::from_raw_parts), to be written.
    ///
    /// # Safety
    /// As for `from_raw_parts`.
    pub unsafe fn from_raw_parts_mut<'a>(address: u64, len: usize) -> &'a mut Self {
        // SAFETY: a reference to no bytes needs only not to be null. Other libraries give empty
        // tensors the address zero.
        unsafe { &mut *Self::at(address.max(1), len) }
    }

    /// A pointer to `len` elements at the device's `address`, which must not be zero.
    pub(crate) fn at(address: u64, len: usize) -> *mut Self {
        ptr::slice_from_raw_parts_mut(ptr::without_provenance_mut::<()>(address as usize), len) as _
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.elements.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.elements.is_empty()
    }

    /// The device's address of the first element.
    pub fn address(&self) -> u64 {
        self.elements.as_ptr().addr() as u64
    }

    /// The size of all the elements, in bytes.
    pub fn bytes(&self) -> usize {
        self.len() * size_of::<T>()
    }

    /// The elements in `range`, or `None` if that is out of bounds.
    pub fn get(&self, range: impl RangeBounds<usize>) -> Option<&Self> {
        // SAFETY: a reference to no bytes needs only not to be null.
        self.part(range).map(|part| unsafe { &*part })
    }

    /// Like [`get`](Self::get), to be written.
    pub fn get_mut(&mut self, range: impl RangeBounds<usize>) -> Option<&mut Self> {
        // SAFETY: as for `get`.
        self.part(range).map(|part| unsafe { &mut *part })
    }

    fn part(&self, range: impl RangeBounds<usize>) -> Option<*mut Self> {
        let (start, end) = (range.start_bound().cloned(), range.end_bound().cloned());
        let len = self.elements.get((start, end))?.len();
        let skipped = self.len() - self.elements.get((start, Bound::Unbounded))?.len();
        Some(Self::at(self.address() + (skipped * size_of::<T>()) as u64, len))
    }
}

/// Elements in a GPU's memory. A [`Stream`](crate::Stream) makes them, and copies to and from them.
///
/// Dropping one that Tenon allocated frees it, which waits for the work queued on its GPU. During a
/// capture, and while ranks that are threads of this process are connected, the free is postponed.
pub struct GpuBuffer<T> {
    /// Never zero, since a reference to the slice must not be null.
    address: u64,
    len: usize,
    pub(crate) owner: Arc<Owner>,
    element: PhantomData<T>,
}

/// Keeps memory allocated for as long as the GPU may be using it.
pub(crate) struct Owner {
    pub(crate) gpu: Gpu,
    _keeps: Box<dyn Any + Send + Sync>,
}

impl<T: Pod> GpuBuffer<T> {
    /// Takes `len` elements that another library has allocated on `gpu`, with no copy.
    ///
    /// Dropping the buffer never waits. If work that Tenon has queued is unfinished by then, `owner`
    /// is dropped later, at a synchronisation, allocation or drop that finds the work finished. To
    /// know that, Tenon records an event after each launch while the buffer lives.
    /// [`GpuSlice::from_raw_parts`] has no such cost.
    ///
    /// # Safety
    /// They must stay allocated until `owner` is dropped.
    ///
    /// # Errors
    /// If `address` is not on that GPU, or is not aligned for `T`.
    pub unsafe fn from_raw_parts(
        gpu: &Gpu,
        address: u64,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let buffer = Self::owning(gpu, address, len, Borrowed::new(gpu, owner));
        gpu.check("address", &buffer, align_of::<T>()).map(|()| buffer)
    }

    /// Allocates `len` elements, without initialising them.
    pub(crate) fn allocate(gpu: &Gpu, len: usize) -> Result<Self> {
        Self::allocate_as(gpu, Kind::Device, len)
    }

    /// Like [`allocate`](Self::allocate), for memory that another GPU or a network card writes or
    /// reads while a kernel runs. On AMD's GPUs it is uncached.
    pub(crate) fn coherent(gpu: &Gpu, len: usize) -> Result<Self> {
        Self::allocate_as(gpu, Kind::Coherent, len)
    }

    /// Like [`coherent`](Self::coherent), for memory that other processes will map. The allocation
    /// is rounded up to 2 MiB, so that exporting it exposes no other.
    pub(crate) fn exportable(gpu: &Gpu, len: usize) -> Result<Self> {
        Self::allocate_as(gpu, Kind::Exportable, len)
    }

    /// The memory that [`exportable`](Self::exportable) takes for `bytes`.
    pub(crate) fn exportable_bytes(bytes: usize) -> usize {
        Kind::Exportable.size_for(bytes)
    }

    fn allocate_as(gpu: &Gpu, kind: Kind, len: usize) -> Result<Self> {
        let size = size_of::<T>();
        let bytes = len.checked_mul(size);
        let bytes =
            bytes.ok_or_else(|| invalid(format!("no memory holds {len} × {size} bytes")))?;
        let allocation = Allocation::new(gpu, kind, bytes)?;
        Ok(Self::owning(gpu, allocation.address, len, allocation))
    }

    /// Wraps memory that stays allocated until `owner` is dropped. The owner must itself keep the
    /// memory for the work that is queued on it, as a [`Pinned`](super::Pinned) does.
    pub(crate) fn owning(
        gpu: &Gpu,
        address: u64,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self::sharing(address, len, Arc::new(Owner { gpu: gpu.clone(), _keeps: Box::new(owner) }))
    }

    /// Wraps a part of an allocation that another buffer already owns.
    pub(crate) fn sharing(address: u64, len: usize, owner: Arc<Owner>) -> Self {
        // Other libraries give empty tensors the address zero.
        Self { address: address.max(1), len, owner, element: PhantomData }
    }

    /// The GPU that it was made for.
    pub fn gpu(&self) -> &Gpu {
        &self.owner.gpu
    }

    /// The same memory, for an RDMA card to register. It comes with a dma-buf if the driver can
    /// export one, which takes a whole number of pages.
    pub(crate) fn for_card(&self) -> Memory {
        let export = |_bound| self.gpu().driver().dma_buf(self.address, self.bytes());
        let dma_buf = self.gpu().bind().ok().and_then(export);
        let start = NonNull::new(self.address as *mut u8).unwrap_or(NonNull::dangling());
        // SAFETY: the owner keeps the bytes allocated, and the dma-buf was exported from them.
        unsafe { Memory::from_device(start, self.bytes(), dma_buf, self.owner.clone()) }
            .on_gpu(self.gpu().on_pci())
    }
}

impl<T> Deref for GpuBuffer<T> {
    type Target = GpuSlice<T>;

    fn deref(&self) -> &GpuSlice<T> {
        // SAFETY: a reference to no bytes needs only not to be null.
        unsafe { &*GpuSlice::at(self.address, self.len) }
    }
}

impl<T> DerefMut for GpuBuffer<T> {
    fn deref_mut(&mut self) -> &mut GpuSlice<T> {
        // SAFETY: as for `deref`.
        unsafe { &mut *GpuSlice::at(self.address, self.len) }
    }
}

impl<T> fmt::Debug for GpuSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{} elements at {:#x}]", self.len(), self.address())
    }
}

impl<T> fmt::Debug for GpuBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on GPU {}", &**self, self.owner.gpu.ordinal())
    }
}
