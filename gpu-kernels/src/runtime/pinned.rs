//! Host memory that a GPU can load, store and copy without the CPU.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE};
use tenon_transport_core::{Memory, Result};

use crate::Gpu;

/// Zeroed, page-locked, mapped bytes. Freeing them waits for the work queued on their GPU.
#[derive(Clone, Debug)]
pub struct Pinned {
    memory: Memory,
    address: u64,
}

/// An address from `cuMemHostAlloc`, which is freed on drop.
struct Locked(Gpu, usize);

impl Drop for Locked {
    fn drop(&mut self) {
        self.0.quiesce();
        // SAFETY: it came from `cuMemHostAlloc`, and neither the CPU nor the GPU is using it.
        let _ = unsafe { call!(cuMemFreeHost(self.1 as *mut c_void)) };
    }
}

impl Pinned {
    /// Allocates `bytes` of zeros that `gpu` can reach.
    ///
    /// # Errors
    /// If the driver cannot pin so much memory.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let (mut start, mut address) = (null_mut(), 0);
        let flags = CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE;
        gpu.bind()?;
        // SAFETY: the driver writes two addresses of the same bytes. They are set before anyone
        // sees them, and last until `Locked` is dropped.
        unsafe {
            call!(cuMemHostAlloc(&mut start, bytes.max(1), flags))
                .map_err(|error| error.during(format!("pinning {bytes} bytes of host memory")))?;
            let owner = Locked(gpu.clone(), start as usize);
            call!(cuMemHostGetDevicePointer_v2(&mut address, start, 0))?;
            let start = NonNull::new_unchecked(start.cast::<u8>());
            start.write_bytes(0, bytes);
            Ok(Self { memory: Memory::from_raw_parts(start, bytes, owner), address })
        }
    }

    /// The bytes, as the CPU sees them.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The address at which the GPU sees the bytes.
    pub fn address(&self) -> u64 {
        self.address
    }
}
