//! Launching `kernels/gemm.cu` and `kernels/gemm_fp8.cu`. Nothing about a launch depends on the
//! groups' sizes, so a graph that has captured one serves any.

use tenon_cpu_kernels::{DType, Float, Fp8Format};
use tenon_transport_core::Result;

use super::counters::Counters;
use super::parameters::{FP8, Output, PLAIN, Parameters, ScaleType};
use super::product::{Epilogue, Input, Product};
use super::{Weights, fault, invalid};
use crate::runtime::fault::FaultRecord;
use crate::{Gpu, GpuSlice, Kernel, Launch, Stream, Vendor};

/// The kernels move this many bytes at a time, so every row must start at a multiple.
pub(crate) const ALIGNMENT: usize = 16;

// `kernels/gemm_tiles.cuh` and `kernels/gemm_pipeline.cuh` have the same sizes.
const WARPS: u32 = 8;
const MAX_GROUPS: usize = 256;
/// The height of a tile, in the kernels that have the lowest.
const LEAST_TILE_ROWS: usize = 64;
const TILE_COLUMNS: usize = 256;
const CLAIMS_BYTES: usize = 256;
const STAGE_BYTES: usize = (128 + TILE_COLUMNS) * 128 + 128 * size_of::<f32>();

pub(super) struct TensorCores {
    /// For `bf16` and `f16`.
    plain: [Kernel; 2],
    /// The same with FP8 rows, FP8 weights, and both. They are loaded when first needed.
    fp8: Option<[[Kernel; 2]; 3]>,
    /// Those in shared memory.
    stages: usize,
    counters: Counters,
    pub(super) fault: FaultRecord,
}

impl TensorCores {
    pub(super) fn load(stream: &Stream) -> Result<Self> {
        let gpu = stream.gpu();
        let plain = [gpu.kernel(&PLAIN, "gemm_bf16")?, gpu.kernel(&PLAIN, "gemm_f16")?];
        Ok(Self {
            plain,
            fp8: None,
            stages: match gpu.vendor() {
                Vendor::Nvidia => stages(gpu.shared_memory()? as usize),
                // The second is in registers.
                Vendor::Amd => 1,
            },
            counters: Counters::new(stream)?,
            fault: FaultRecord::new(gpu, fault::explain)?,
        })
    }

    pub(super) fn load_fp8(&mut self, stream: &Stream) -> Result<&[[Kernel; 2]; 3]> {
        let kernels = match &mut self.fp8 {
            Some(kernels) => kernels,
            none => {
                stream.require_eager("loading the FP8 kernels of the grouped GEMM")?;
                let load = |operands| -> Result<_> {
                    let of =
                        |dtype| stream.gpu().kernel(&FP8, &format!("gemm_fp8_{operands}_{dtype}"));
                    Ok([of("bf16")?, of("f16")?])
                };
                none.insert([load("rows")?, load("weights")?, load("both")?])
            }
        };
        Ok(kernels)
    }

    pub(super) fn limit_shared_memory(&mut self, bytes: usize) {
        self.stages = self.stages.min(stages(bytes));
    }

    /// # Safety
    /// As for [`Gemm::queue`](super::Gemm::queue).
    pub(super) unsafe fn multiply<T: Float>(
        &mut self,
        stream: &Stream,
        product: &Product<'_, T>,
    ) -> Result<()> {
        let Weights { groups, n, .. } = product.weights;
        // An upper bound on the tiles, since each group may end in a partial one. It is not zero
        // even with no rows, so a block still checks the layout.
        let bands = groups.min(MAX_GROUPS) + product.rows / LEAST_TILE_ROWS;
        let Ok(tiles) = i32::try_from(bands * n.div_ceil(TILE_COLUMNS)) else {
            let rows = product.rows;
            return Err(invalid(format!(
                "`y` is {rows} × {n}, which is too large: split the call"
            )));
        };
        let launch = Launch {
            blocks: stream.multiprocessors().min(tiles as u32),
            threads: WARPS * stream.gpu().lanes(),
            shared_bytes: (CLAIMS_BYTES + self.stages * STAGE_BYTES) as u32,
        };
        let counter = self.counters.take(stream)?;
        let mut parameters = self.parameters(product, counter);
        let kernels = match (product.x.fp8_format().is_some(), product.weights.is_fp8()) {
            (false, false) => &self.plain,
            (true, false) => &self.load_fp8(stream)?[0],
            (false, true) => &self.load_fp8(stream)?[1],
            (true, true) => &self.load_fp8(stream)?[2],
        };
        let kernel = &kernels[usize::from(T::DTYPE == DType::F16)];
        for first_group in (0..groups).step_by(MAX_GROUPS) {
            parameters.first_group = first_group as u32;
            parameters.groups = MAX_GROUPS.min(groups - first_group) as u32;
            // SAFETY: the parameters are the kernel's. The caller vouches for the operands, and the
            // kernel stays within them whatever the layout holds. Freeing the counters and the
            // record of a fault waits for the kernel.
            unsafe { kernel.launch(stream, launch, &parameters) }?;
        }
        Ok(())
    }

    /// The parameters of a launch, but for its groups.
    fn parameters<T>(&self, product: &Product<'_, T>, counter: u64) -> Parameters {
        let Product { x, weights, layout, rows, epilogue, y } = product;
        let Epilogue { bias, gate, activation, alpha, limit } = *epilogue;
        let [x_is_e4m3, w_is_e4m3] =
            [x.fp8_format(), weights.fp8_format].map(|format| format == Some(Fp8Format::E4m3));
        let (x, x_scales, sources) = match x {
            Input::Plain(x) => (x.address(), 0, 0),
            Input::Gathered { tokens, sources } => (tokens.address(), 0, sources.address()),
            Input::Fp8 { values, scales, .. } => (values.address(), scales.address(), 0),
        };
        let (w_scales, w_scale_type) = match weights.scales {
            None => (0, ScaleType::F32),
            Some((scales, DType::F16)) => (scales.address(), ScaleType::F16),
            Some((scales, DType::Bf16)) => (scales.address(), ScaleType::Bf16),
            Some((scales, _)) => (scales.address(), ScaleType::F32),
        };
        // With `k` of zero nothing is read, but the copies still need aligned addresses.
        let [x, w, x_scales] = match weights.k {
            0 => [y.address(); 3],
            _ => [x, weights.values.address(), x_scales],
        };
        let (y, bias, n) = (y.address(), bias.map_or(0, GpuSlice::address), weights.n as u32);
        Parameters {
            x,
            w,
            x_scales,
            w_scales,
            sources,
            offsets: layout.offsets.map_or(0, GpuSlice::address),
            counts: layout.counts.map_or(0, GpuSlice::address),
            counter,
            fault: self.fault.address(),
            output: Output { y, bias, n, gate, activation, alpha, limit },
            slab_rows: layout.slab_rows as u32,
            rows: *rows as u32,
            first_group: 0,
            groups: 0,
            k: weights.k as u32,
            stages: self.stages as u32,
            w_scale_type,
            x_is_e4m3,
            w_is_e4m3,
        }
    }
}

/// Fails unless the kernels take these weights' type and shape, with rows that may be in FP8.
pub(super) fn check_shape<T: Float>(weights: &Weights<'_, T>, has_fp8_rows: bool) -> Result<()> {
    let Weights { n, k, .. } = *weights;
    let (depth, remedy) = match has_fp8_rows || weights.is_fp8() {
        true => (16, ""),
        false => (8, ", or give the layout on the host"),
    };
    Err(invalid(if !matches!(T::DTYPE, DType::Bf16 | DType::F16) {
        format!("a layout in device memory takes bf16 or f16, not {}: convert{remedy}", T::DTYPE)
    } else if !n.is_multiple_of(8) || !k.is_multiple_of(depth) {
        format!(
            "n is {n} and k is {k}, but a layout in device memory takes multiples of 8, and in FP8 a \
             k that is a multiple of 16: pad the matrices{remedy}"
        )
    } else {
        return Ok(());
    }))
}

/// Fails if the argument `name` is in a variant of FP8 that the kernels for `gpu` would misread.
pub(super) fn check_variant(gpu: &Gpu, name: &str, format: Option<Fp8Format>) -> Result<()> {
    if format.is_none_or(|format| format == Fp8Format::E4m3 || format == gpu.fp8_format()) {
        return Ok(());
    }
    let architecture = gpu.architecture();
    Err(invalid(format!(
        "`{name}` is in e4m3fnuz, which only gfx942 takes, and this GPU is {architecture}: quantise \
         it to e4m3fn, which every GPU takes"
    )))
}

/// The depth of the pipeline on NVIDIA's GPUs, where a block may have `bytes` of shared memory.
fn stages(bytes: usize) -> usize {
    (bytes.saturating_sub(CLAIMS_BYTES) / STAGE_BYTES).clamp(2, 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pipeline_fits_the_shared_memory_of_every_generation() {
        // sm_86, sm_89 and sm_120; sm_80; sm_90 and sm_100.
        for (kib, expected) in [(99, 2), (163, 3), (227, 4)] {
            assert_eq!(stages(kib << 10), expected);
            assert!(CLAIMS_BYTES + expected * STAGE_BYTES <= kib << 10);
        }
        // gfx90a and gfx942 keep one stage there.
        const { assert!(CLAIMS_BYTES + STAGE_BYTES <= 64 << 10) };
    }
}
