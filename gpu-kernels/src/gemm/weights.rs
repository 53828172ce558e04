//! The matrices `W_g`, as views of device memory.

use std::marker::PhantomData;

use tenon_cpu_kernels::rows::SCALE_BLOCK;
use tenon_cpu_kernels::{DType, E4m3, Float};
use tenon_transport_core::Result;

use super::{check_length, check_size};
use crate::{Gpu, GpuSlice};

/// A borrowed matrix of `n × k` for each group, by which rows of `T` can be multiplied.
///
/// Of [the CPU's formats](tenon_cpu_kernels::gemm::Weights), a GPU has plain weights and block FP8.
/// It has no transposed, packed, int8, int4 or MXFP4 weights.
#[derive(Clone, Copy, Debug)]
pub struct Weights<'a, T> {
    pub(super) values: &'a GpuSlice<u8>,
    /// With these, the values are in FP8.
    pub(super) scales: Option<(&'a GpuSlice<u8>, DType)>,
    pub(super) groups: usize,
    pub(super) n: usize,
    pub(super) k: usize,
    rows: PhantomData<T>,
}

impl<'a, T: Float> Weights<'a, T> {
    /// Views `weights` as `groups` row-major matrices of `n × k`. Nothing is copied.
    ///
    /// # Errors
    ///
    /// If `weights` does not have `groups × n × k` elements.
    pub fn new(weights: &'a GpuSlice<T>, groups: usize, n: usize, k: usize) -> Result<Self> {
        Self::of("weights", weights, [groups, n, k])
    }

    /// Views block FP8, as DeepSeek-V3 and Qwen3 have it. Each block of 128 × 128 `values`, or fewer
    /// at an edge, is multiplied by one of `scales`, which checkpoints call `weight_scale_inv`.
    ///
    /// # Errors
    ///
    /// If `values` is not `groups × n × k`, or `scales` is not `groups × ⌈n / 128⌉ × ⌈k / 128⌉`.
    pub fn fp8<S: Float>(
        values: &'a GpuSlice<E4m3>,
        scales: &'a GpuSlice<S>,
        groups: usize,
        n: usize,
        k: usize,
    ) -> Result<Self> {
        let this = Self::of("values", values, [groups, n, k])?;
        let (tall, wide) = (n.div_ceil(SCALE_BLOCK), k.div_ceil(SCALE_BLOCK));
        let blocks = [("groups", groups), ("⌈n / 128⌉", tall), ("⌈k / 128⌉", wide)];
        check_length("scales", scales.len(), &blocks)?;
        check_size("the number of scales", scales.len())?;
        Ok(Self { scales: Some((bytes_of(scales), S::DTYPE)), ..this })
    }

    fn of<E>(name: &str, values: &'a GpuSlice<E>, [groups, n, k]: [usize; 3]) -> Result<Self> {
        let shape = [("groups", groups), ("n", n), ("k", k)];
        check_length(name, values.len(), &shape)?;
        // cuBLAS counts in `int`, and the kernels round these up in 32 bits.
        shape.into_iter().try_for_each(|(name, size)| check_size(name, size))?;
        Ok(Self { values: bytes_of(values), scales: None, groups, n, k, rows: PhantomData })
    }

    /// The number of matrices.
    pub fn groups(&self) -> usize {
        self.groups
    }

    /// The rows of each matrix, which are the columns of `Y`.
    pub fn n(&self) -> usize {
        self.n
    }

    /// The columns of each matrix, and of `X`.
    pub fn k(&self) -> usize {
        self.k
    }

    pub(crate) fn is_fp8(&self) -> bool {
        self.scales.is_some()
    }

    /// Fails unless the argument `name` lies on `gpu`, with its values at a multiple of `alignment`.
    pub(crate) fn check(&self, gpu: &Gpu, name: &str, alignment: usize) -> Result<()> {
        gpu.check(name, self.values, alignment)?;
        let Some((scales, dtype)) = self.scales else { return Ok(()) };
        let checked = gpu.check("scales", scales, dtype.size());
        checked.map_err(|error| error.during(format!("checking `{name}`")))
    }
}

fn bytes_of<E>(elements: &GpuSlice<E>) -> &GpuSlice<u8> {
    // SAFETY: it is the same memory, for the same lifetime.
    unsafe { GpuSlice::from_raw_parts(elements.address(), elements.bytes()) }
}
