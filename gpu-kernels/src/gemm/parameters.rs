//! The sources of the grouped GEMM's kernels, and the structs of `kernels/gemm_tiles.cuh` that they
//! take.

use super::table;
use crate::KernelSource;
use crate::runtime::fault;
use crate::runtime::layout::Layout;

pub(super) static PLAIN: KernelSource =
    source!("gemm.cu").mirroring(&[PARAMETERS, OUTPUT, fault::LAYOUT, table::LAYOUT]);
pub(super) static FP8: KernelSource =
    source!("gemm_fp8.cu").mirroring(&[PARAMETERS, OUTPUT, fault::LAYOUT]);

#[derive(Clone, Copy, Default)]
#[repr(u32)]
pub(crate) enum Gate {
    #[default]
    None,
    Halves,
    Interleaved,
}

#[derive(Clone, Copy, Default)]
#[repr(u32)]
pub(crate) enum Activation {
    #[default]
    None,
    Silu,
    Gelu,
    GeluTanh,
    Relu2,
    ClampedSwiglu,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum ScaleType {
    F32,
    F16,
    Bf16,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Output {
    pub(super) y: u64,
    pub(super) bias: u64,
    pub(super) n: u32,
    pub(super) gate: Gate,
    pub(super) activation: Activation,
    pub(super) alpha: f32,
    pub(super) limit: f32,
}

const OUTPUT: Layout =
    layout!(Output as "tenon::gemm::Output" { y, bias, n, gate, activation, alpha, limit });

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Parameters {
    pub(super) x: u64,
    pub(super) w: u64,
    pub(super) x_scales: u64,
    pub(super) w_scales: u64,
    pub(super) sources: u64,
    pub(super) offsets: u64,
    pub(super) counts: u64,
    pub(super) counter: u64,
    pub(super) fault: u64,
    pub(super) output: Output,
    pub(super) slab_rows: u32,
    pub(super) rows: u32,
    pub(super) first_group: u32,
    pub(super) groups: u32,
    pub(super) k: u32,
    pub(super) stages: u32,
    pub(super) w_scale_type: ScaleType,
    pub(super) x_is_e4m3: bool,
    pub(super) w_is_e4m3: bool,
}

const PARAMETERS: Layout = layout!(Parameters as "tenon::gemm::Parameters" {
    x, w, x_scales, w_scales, sources, offsets, counts, counter, fault, output, slab_rows, rows,
    first_group, groups, k, stages, w_scale_type, x_is_e4m3, w_is_e4m3,
});
