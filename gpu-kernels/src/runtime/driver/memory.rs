//! Allocating, copying, registering and sharing memory. Addresses are plain numbers here.

use std::ffi::{c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::from_ref;

use tenon_transport_core::Result;

use super::{Driver, Handle};
use crate::Vendor;
use crate::runtime::sys::cuda::*;
use crate::runtime::sys::hip::*;
use crate::runtime::sys::hsa::{HSA_STATUS_SUCCESS, hsa_amd_portable_export_dmabuf};

const CUDA_PINNED: u32 = CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE;
/// Unless it is coherent, a running kernel may keep host memory in the GPU's cache.
const HIP_PINNED: u32 = hipHostMallocMapped | hipHostMallocPortable | hipHostMallocCoherent;
const CUDA_REGISTERED: u32 = CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_PORTABLE;
const HIP_REGISTERED: u32 = hipHostRegisterMapped | hipHostRegisterPortable;

/// An address as the pointer that a call takes.
fn pointer(address: u64) -> *mut c_void {
    address as *mut c_void
}

/// The place of an address as the place of a pointer, for a call to write.
fn place(address: &mut u64) -> *mut *mut c_void {
    const { assert!(size_of::<*mut c_void>() == size_of::<u64>()) };
    std::ptr::from_mut(address).cast()
}

calls! {
    /// Allocates memory on the current GPU.
    fn allocate(bytes: usize) -> address: u64 {
        cuMemAlloc_v2(&mut address, bytes),
        hipMalloc(place(&mut address), bytes),
    }

    /// Allocates memory on the current GPU in which a running kernel sees what other GPUs and
    /// network cards write. On AMD's GPUs, ordinary memory is coherent only between kernels.
    fn allocate_coherent(bytes: usize) -> address: u64 {
        cuMemAlloc_v2(&mut address, bytes),
        hipExtMallocWithFlags(place(&mut address), bytes, hipDeviceMallocUncached),
    }

    /// Waits for the work on the GPU, and frees its memory.
    fn free(address: u64) {
        cuMemFree_v2(address),
        hipFree(pointer(address)),
    }

    /// Allocates page-locked host memory that every GPU can reach.
    fn allocate_pinned(bytes: usize) -> start: u64 {
        cuMemHostAlloc(place(&mut start), bytes, CUDA_PINNED),
        hipHostMalloc(place(&mut start), bytes, HIP_PINNED),
    }

    fn free_pinned(start: u64) {
        cuMemFreeHost(pointer(start)),
        hipHostFree(pointer(start)),
    }

    fn unregister(start: u64) {
        cuMemHostUnregister(pointer(start)),
        hipHostUnregister(pointer(start)),
    }

    /// The current GPU's address of pinned or registered host memory.
    fn device_address(start: u64) -> address: u64 {
        cuMemHostGetDevicePointer_v2(&mut address, pointer(start), 0),
        hipHostGetDevicePointer(place(&mut address), pointer(start), 0),
    }

    /// The start and the size of the allocation that holds `address`.
    fn allocation_of(address: u64) -> range: (u64, usize) {
        cuMemGetAddressRange_v2(&mut range.0, &mut range.1, address),
        hipMemGetAddressRange(place(&mut range.0), &mut range.1, pointer(address)),
    }

    /// Queues a copy between any two kinds of memory, which the runtime tells by their addresses.
    fn copy(to: u64, from: u64, bytes: usize, stream: Handle) {
        cuMemcpyAsync(to, from, bytes, stream),
        hipMemcpyAsync(pointer(to), pointer(from), bytes, hipMemcpyDefault, stream),
    }

    /// Queues setting device memory to zero.
    fn clear(address: u64, bytes: usize, stream: Handle) {
        cuMemsetD8Async(address, 0, bytes, stream),
        hipMemsetAsync(pointer(address), 0, bytes, stream),
    }

    /// The handle by which another process maps the allocation at `address`.
    fn export(address: u64) -> handle: [u8; 64] {
        cuIpcGetMemHandle((&raw mut handle).cast(), address),
        hipIpcGetMemHandle((&raw mut handle).cast(), pointer(address)),
    }

    /// Maps another process's allocation. The runtime checks the handle.
    fn import(handle: [u8; 64]) -> address: u64 {
        cuIpcOpenMemHandle_v2(
            &mut address,
            CUipcMemHandle { reserved: bytemuck::cast(handle) },
            CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.0 as _
        ),
        hipIpcOpenMemHandle(
            place(&mut address),
            hipIpcMemHandle_t { reserved: bytemuck::cast(handle) },
            hipIpcMemLazyEnablePeerAccess
        ),
    }

    /// Unmaps what [`import`](Self::import) has mapped.
    fn close_import(address: u64) {
        cuIpcCloseMemHandle(address),
        hipIpcCloseMemHandle(pointer(address)),
    }
}

impl Driver {
    /// Lets every GPU reach a range of host memory, or of a card's registers if `is_io`.
    pub(crate) unsafe fn register(self, start: u64, bytes: usize, is_io: bool) -> Result<()> {
        let start = pointer(start);
        // SAFETY: the caller keeps the range mapped until it has unregistered it.
        unsafe {
            if self.0 == Vendor::Nvidia {
                let flags = CUDA_REGISTERED | (u32::from(is_io) * CU_MEMHOSTREGISTER_IOMEMORY);
                return cuda!(cuMemHostRegister_v2(start, bytes, flags));
            }
            // Some versions of HIP refuse this flag, and map registers without it.
            let io = HIP_REGISTERED | hipHostRegisterIoMemory;
            if is_io && hip!(hipHostRegister(start, bytes, io) except hipErrorInvalidValue)? {
                return Ok(());
            }
            hip!(hipHostRegister(start, bytes, HIP_REGISTERED))
        }
    }

    /// The number of the GPU whose memory holds `address`, if any does. It needs no current GPU.
    #[inline]
    pub(crate) fn owner_of(self, address: u64) -> Option<usize> {
        let mut ordinal: c_int = -1;
        let answer = (&raw mut ordinal).cast();
        // SAFETY: this attribute is one `int`, and the address is only looked up.
        let found = unsafe {
            match self.0 {
                Vendor::Nvidia => {
                    cuda!(cuPointerGetAttribute(
                        answer,
                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        address
                    ))
                }
                Vendor::Amd => {
                    let which = HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
                    hip!(hipPointerGetAttribute(answer, which, pointer(address)))
                }
            }
        };
        found.ok().and_then(|()| usize::try_from(ordinal).ok())
    }

    /// Has each copy to the allocation at `address` end only once its bytes are where a network card
    /// would read them. In HIP that holds for all [coherent](Self::allocate_coherent) memory.
    pub(crate) fn complete_copies_for_card(self, address: u64) -> Result<()> {
        let (yes, which) = (from_ref(&1u32).cast(), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        match self.0 {
            // SAFETY: the driver reads one flag, and checks the address.
            Vendor::Nvidia => unsafe { cuda!(cuPointerSetAttribute(yes, which, address)) },
            Vendor::Amd => Ok(()),
        }
    }

    /// A dma-buf that holds whole pages of device memory, and their offset in it, if the driver can
    /// export one.
    pub(crate) fn dma_buf(self, address: u64, bytes: usize) -> Option<(OwnedFd, u64)> {
        let (mut descriptor, mut offset): (c_int, u64) = (-1, 0);
        // SAFETY: the runtime checks the range, and writes one descriptor, which is then ours.
        unsafe {
            let is_exported = match self.0 {
                Vendor::Nvidia => {
                    let (answer, kind) =
                        ((&raw mut descriptor).cast(), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
                    cuda!(cuMemGetHandleForAddressRange(answer, address, bytes, kind, 0)).is_ok()
                }
                // HIP 6 has no `hipMemGetHandleForAddressRange`. HSA's function is in every ROCm
                // that Tenon loads, and also gives the offset.
                Vendor::Amd => hsa_amd_portable_export_dmabuf(
                    pointer(address),
                    bytes,
                    &mut descriptor,
                    &mut offset,
                )
                .is_ok_and(|status| status == HSA_STATUS_SUCCESS),
            };
            is_exported.then(|| (OwnedFd::from_raw_fd(descriptor), offset))
        }
    }
}
