//! Launching `kernels/gemm.cu`. Nothing about a launch depends on the groups' sizes.

use tenon_cpu_kernels::{DType, Float};
use tenon_transport_core::Result;

use super::layout::OnDevice;
use super::{Operands, Weights, fault, invalid};
use crate::{GpuSlice, Kernel, KernelSource, Launch, Stream};

pub(super) static SOURCE: KernelSource = source!("gemm.cu");

/// The kernel moves this many bytes at a time, so every row must start at a multiple.
pub(super) const ALIGNMENT: usize = 16;

const THREADS: u32 = 256;
const MAX_GROUPS: usize = THREADS as usize;
const TILE_ROWS: usize = 128;
const TILE_COLUMNS: usize = 256;
const DEPTH: usize = 64;

const TILES_BYTES: usize = 3 * MAX_GROUPS * size_of::<u32>();
const STAGE_BYTES: usize = (TILE_ROWS + TILE_COLUMNS) * DEPTH * 2;

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    x: u64,
    w: u64,
    y: u64,
    offsets: u64,
    counts: u64,
    fault: u64,
    slab_rows: u32,
    rows: u32,
    first_group: u32,
    groups: u32,
    n: u32,
    k: u32,
    stages: u32,
}

pub(super) struct TensorCores {
    bf16: Kernel,
    f16: Kernel,
    stages: usize,
    /// Where kernels see the stream's record of a wrong layout.
    fault: u64,
}

impl TensorCores {
    pub(super) fn load(stream: &Stream) -> Result<Self> {
        let (gpu, fault) = (stream.gpu(), stream.fault_record(fault::explain)?.address());
        let (bf16, f16) = (gpu.kernel(&SOURCE, "gemm_bf16")?, gpu.kernel(&SOURCE, "gemm_f16")?);
        Ok(Self { bf16, f16, stages: stages(gpu.shared_memory()? as usize), fault })
    }

    pub(super) fn limit_shared_memory(&mut self, bytes: usize) {
        self.stages = self.stages.min(stages(bytes));
    }

    pub(super) fn multiply<T: Float>(
        &self,
        stream: &Stream,
        Operands { x, weights, y, rows }: Operands<'_, T>,
        layout: OnDevice<'_>,
    ) -> Result<()> {
        const REMEDY: &str = "give the layout on the host, for cuBLAS";
        let Weights { elements, groups, n, k } = weights;
        let kernel = match T::DTYPE {
            DType::Bf16 => &self.bf16,
            DType::F16 => &self.f16,
            other => {
                return Err(invalid(format!(
                    "a layout in device memory takes bf16 or f16, not {other}: convert, or {REMEDY}"
                )));
            }
        };
        if !n.is_multiple_of(8) || !k.is_multiple_of(8) {
            return Err(invalid(format!(
                "n is {n} and k is {k}, but a layout in device memory takes multiples of 8: pad \
                 the matrices, or {REMEDY}"
            )));
        }
        // An upper bound on the tiles, since each group may end in a partial one. It is not zero
        // even with no rows, so a block still checks the layout.
        let tiles = (groups.min(MAX_GROUPS) + rows / TILE_ROWS) * n.div_ceil(TILE_COLUMNS);
        let Ok(tiles) = i32::try_from(tiles) else {
            return Err(invalid(format!(
                "`y` is {rows} × {n}, which is too large: split the call"
            )));
        };
        if tiles == 0 {
            return Ok(());
        }

        let launch = Launch {
            blocks: stream.gpu().multiprocessors().min(tiles as u32),
            threads: THREADS,
            shared_bytes: (TILES_BYTES + self.stages * STAGE_BYTES) as u32,
        };
        for first_group in (0..groups).step_by(MAX_GROUPS) {
            let parameters = Parameters {
                // With `k` of zero nothing is read, but the copies still need aligned addresses.
                x: if k == 0 { y.address() } else { x.address() },
                w: if k == 0 { y.address() } else { elements.address() },
                y: y.address(),
                offsets: layout.offsets.map_or(0, GpuSlice::address),
                counts: layout.counts.map_or(0, GpuSlice::address),
                fault: self.fault,
                slab_rows: layout.slab_rows as u32,
                rows: rows as u32,
                first_group: first_group as u32,
                groups: MAX_GROUPS.min(groups - first_group) as u32,
                n: n as u32,
                k: k as u32,
                stages: self.stages as u32,
            };
            // SAFETY: the parameters are the kernel's. The matrices and lists have the sizes that
            // they state, and the kernel stays within those whatever the lists hold. The stream
            // owns the record of a fault, and freeing that waits for the kernel.
            unsafe { kernel.launch(stream, launch, &parameters) }?;
        }
        Ok(())
    }
}

/// The depth of the pipeline, where a block may have `bytes` of shared memory.
fn stages(bytes: usize) -> usize {
    (bytes.saturating_sub(TILES_BYTES) / STAGE_BYTES).clamp(2, 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pipeline_fits_the_shared_memory_of_every_generation() {
        // sm_86, sm_89 and sm_120; sm_80; sm_90 and sm_100.
        for (kib, expected) in [(99, 2), (163, 3), (227, 4)] {
            assert_eq!(stages(kib << 10), expected);
            assert!(TILES_BYTES + expected * STAGE_BYTES <= kib << 10);
        }
    }
}
