//! Host memory that a GPU can load, store and copy without the CPU.

use std::ptr::NonNull;

use tenon_transport_core::{Memory, Result};

use super::block::Kind;
use super::release::Allocation;
use crate::Gpu;

/// Zeroed, page-locked, mapped bytes. They are freed as a [`GpuBuffer`](crate::GpuBuffer) is.
#[derive(Clone, Debug)]
pub struct Pinned {
    memory: Memory,
    address: u64,
}

impl Pinned {
    /// Allocates `bytes` of zeros that `gpu` can reach.
    ///
    /// # Errors
    /// If the driver cannot pin so much memory.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let owner = Allocation::new(gpu, Kind::Pinned, bytes)?;
        let _bound = gpu.bind()?;
        // SAFETY: the allocation is pinned. Its bytes are set before anyone sees them, and
        // last until their allocation is dropped.
        unsafe {
            let address = gpu.driver().device_address(owner.address)?;
            let start = NonNull::new_unchecked(owner.address as *mut u8);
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
