//! The matrices `W_g`, as views of device memory.

use std::marker::PhantomData;
use std::ops::Range;

use tenon_cpu_kernels::rows::SCALE_BLOCK;
use tenon_cpu_kernels::{DType, E4m3, E4m3Fnuz, Float, Fp8, Fp8Format};
use tenon_transport_core::Result;

use super::{check_length, check_size, kernel};
use crate::{Gpu, GpuSlice};

/// A borrowed matrix of `n × k` for each group, by which rows of `T` can be multiplied.
///
/// Of [the CPU's formats](tenon_cpu_kernels::gemm::Weights), a GPU has plain weights and block FP8.
/// It has no transposed, packed, int8, int4 or MXFP4 weights.
#[derive(Clone, Copy, Debug)]
pub struct Weights<'a, T> {
    pub(super) values: &'a GpuSlice<u8>,
    /// The variant of the values, if they are in FP8. Only then are there scales.
    pub(super) fp8_format: Option<Fp8Format>,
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
        Self::scaled(values, scales, [groups, n, k])
    }

    /// Like [`fp8`](Self::fp8), for values in the variant of FP8 that only AMD's gfx942 takes.
    ///
    /// # Errors
    ///
    /// As for [`fp8`](Self::fp8). On any other GPU, the call that is given these weights fails.
    pub fn fp8_fnuz<S: Float>(
        values: &'a GpuSlice<E4m3Fnuz>,
        scales: &'a GpuSlice<S>,
        groups: usize,
        n: usize,
        k: usize,
    ) -> Result<Self> {
        Self::scaled(values, scales, [groups, n, k])
    }

    fn scaled<F: Fp8, S: Float>(
        values: &'a GpuSlice<F>,
        scales: &'a GpuSlice<S>,
        [groups, n, k]: [usize; 3],
    ) -> Result<Self> {
        let this = Self::of("values", values, [groups, n, k])?;
        let (tall, wide) = (n.div_ceil(SCALE_BLOCK), k.div_ceil(SCALE_BLOCK));
        let blocks = [("groups", groups), ("⌈n / 128⌉", tall), ("⌈k / 128⌉", wide)];
        check_length("scales", scales.len(), &blocks)?;
        check_size("the number of scales", scales.len())?;
        Ok(Self { fp8_format: Some(F::FORMAT), scales: Some((bytes_of(scales), S::DTYPE)), ..this })
    }

    fn of<E>(name: &str, values: &'a GpuSlice<E>, [groups, n, k]: [usize; 3]) -> Result<Self> {
        let shape = [("groups", groups), ("n", n), ("k", k)];
        check_length(name, values.len(), &shape)?;
        // cuBLAS counts in `int`, and the kernels round these up in 32 bits.
        shape.into_iter().try_for_each(|(name, size)| check_size(name, size))?;
        Ok(Self {
            values: bytes_of(values),
            fp8_format: None,
            scales: None,
            groups,
            n,
            k,
            rows: PhantomData,
        })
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

    /// The matrices of some `groups`, which must exist, of weights that are not in FP8.
    pub(super) fn plain_groups(self, groups: Range<usize>) -> Self {
        let bytes = self.n * self.k * size_of::<T>();
        let values = self.values.get(groups.start * bytes..groups.end * bytes);
        Self { values: values.expect("the groups exist"), groups: groups.len(), ..self }
    }

    /// Fails unless the argument `name` lies on `gpu`, in a format that it takes, with its values at a
    /// multiple of `alignment`.
    pub(crate) fn check(&self, gpu: &Gpu, name: &str, alignment: usize) -> Result<()> {
        gpu.check(name, self.values, alignment)?;
        kernel::check_variant(gpu, name, self.fp8_format)?;
        let Some((scales, dtype)) = self.scales else { return Ok(()) };
        let checked = gpu.check("scales", scales, dtype.size());
        checked.map_err(|error| error.during(format!("checking `{name}`")))
    }
}

pub(super) fn bytes_of<E>(elements: &GpuSlice<E>) -> &GpuSlice<u8> {
    // SAFETY: it is the same memory, for the same lifetime.
    unsafe { GpuSlice::from_raw_parts(elements.address(), elements.bytes()) }
}
