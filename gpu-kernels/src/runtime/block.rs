//! Blocks of memory as the driver allocates and frees them. `release` decides when to free one.

use tenon_transport_core::Result;

use super::Background;
use crate::Gpu;

/// The driver packs smaller allocations together into blocks of this size, and IPC exports a
/// whole block. So an allocation that will be exported must fill its blocks.
const IPC_GRANULARITY: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Device,
    /// Device memory in which a running kernel sees what other GPUs and network cards write.
    Coherent,
    /// Coherent memory that shares no block of the driver's with another allocation.
    Exportable,
    /// Page-locked host memory that every GPU can reach.
    Pinned,
}

/// One allocation of the driver's. Dropping it frees it, which waits for all the work on its GPU
/// and on the GPUs that have peer access to it.
pub(super) struct Block {
    gpu: Gpu,
    kind: Kind,
    /// The host's address for [`Kind::Pinned`], and otherwise the device's.
    pub(super) address: u64,
    bytes: usize,
}

impl Kind {
    /// The size of a block that holds `bytes`. If that overflows, it is a size that no GPU has.
    pub(super) fn size_for(self, bytes: usize) -> usize {
        let unit = if self == Self::Exportable { IPC_GRANULARITY } else { 1 };
        bytes.max(1).checked_next_multiple_of(unit).unwrap_or(bytes)
    }
}

impl Block {
    pub(super) fn new(gpu: &Gpu, kind: Kind, bytes: usize) -> Result<Self> {
        let (_bound, _background) = (gpu.bind()?, Background::enter());
        let (bytes, driver) = (kind.size_for(bytes), gpu.driver());
        // SAFETY: they take no handle.
        let address = unsafe {
            match kind {
                Kind::Device => driver.allocate(bytes),
                Kind::Coherent | Kind::Exportable => driver.allocate_coherent(bytes),
                Kind::Pinned => driver.allocate_pinned(bytes),
            }
        };
        let address = address.map_err(|error| match kind {
            Kind::Pinned => error.during(format!("pinning {bytes} bytes of host memory")),
            _ => error.during(format!("allocating {bytes} bytes on GPU {}", gpu.ordinal())),
        })?;
        Ok(Self { gpu: gpu.clone(), kind, address, bytes })
    }

    /// Whether it can serve such a request, and waste no more than half of itself.
    pub(super) fn suits(&self, gpu: &Gpu, kind: Kind, bytes: usize) -> bool {
        (self.gpu.ordinal(), self.kind) == (gpu.ordinal(), kind)
            && (self.bytes / 2..=self.bytes).contains(&kind.size_for(bytes))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (_bound, _background) = (self.gpu.bind(), Background::enter());
        if self.kind == Kind::Pinned {
            wait_by_freeing(&self.gpu);
            // SAFETY: it is a pinned allocation, and neither the CPU nor the GPU is using it.
            let _ = unsafe { self.gpu.driver().free_pinned(self.address) };
        } else {
            // SAFETY: it is a device's allocation, and the driver first waits for the queued work.
            let _ = unsafe { self.gpu.driver().free(self.address) };
        }
    }
}

/// Waits for all the work that is queued on `gpu`, by freeing a byte of its memory.
///
/// Synchronising the GPU would spoil any capture on it, and Tenon cannot see another library's.
/// It is only for a GPU that has no byte to spare.
pub(super) fn wait_by_freeing(gpu: &Gpu) {
    if Block::new(gpu, Kind::Device, 1).is_err() {
        // SAFETY: it takes no argument.
        let _ = gpu.bind().and_then(|_bound| unsafe { gpu.driver().synchronize_gpu() });
    }
}
