//! The matrices `W_g`: views of the caller's memory, and the copies that Tenon makes.

mod dequantise;
mod int4;
mod matrices;
mod packed;
mod plane;
mod quantise;
mod quantised;

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};

use self::dequantise::dequantise;
pub use self::int4::Int4Layout;
pub(crate) use self::matrices::Matrices;
use self::matrices::WHOLE_ROW;
pub use self::packed::PackedWeights;
use self::plane::FP8_BLOCK;
pub(super) use self::plane::{Order, Plane};
pub use self::quantised::{Format, QuantisedWeights};
use super::code::Code;
use super::error::{Error, check_length};
use super::kernel::Kernel;
use super::panel::PADDING;
use crate::{E4m3, Float};

/// The values that share a scale in MXFP4.
const MX_BLOCK: usize = 32;

/// A borrowed matrix of `n × k` for each group, by which rows of `T` can be multiplied.
///
/// Every constructor only views the caller's memory, in the layout that checkpoints use, so it costs
/// next to nothing. Quantised weights are widened as they are multiplied, and their scales are
/// applied to sums in `f32`.
///
/// ```
/// use tenon::gemm::{self, Layout, Weights};
///
/// // One matrix of 2 × 2, with a scale for each row.
/// let weights = Weights::int8(&[1, 2, -3, 4], &[0.5f32, 10.0], 1, 2, 2)?;
/// let mut y = [0.0f32; 2];
/// gemm::grouped(&[2.0f32, 1.0], weights, Layout::contiguous(&[0, 1]), &mut y)?;
/// assert_eq!(y, [2.0, -20.0]);
/// # Ok::<(), tenon::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Weights<'a, T> {
    pub(crate) matrices: Matrices<'a>,
    rows: PhantomData<T>,
}

impl<'a, T: Float> Weights<'a, T> {
    /// Views `weights` as `groups` row-major matrices of `n × k`.
    ///
    /// # Errors
    ///
    /// If `weights` does not have `groups × n × k` elements.
    pub fn new(weights: &'a [T], groups: usize, n: usize, k: usize) -> Result<Self, Error> {
        check_length("weights", weights.len(), &[("groups", groups), ("n", n), ("k", k)])?;
        let values = Plane::row_major(cast_slice(weights), Code::of::<T>(), n, k);
        Ok(Self::of_planes(groups, [values, Plane::ABSENT, Plane::ABSENT], WHOLE_ROW))
    }

    /// Views `weights` as `groups` matrices that are stored transposed, as `k × n`.
    ///
    /// # Errors
    ///
    /// If `weights` does not have `groups × n × k` elements.
    pub fn transposed(weights: &'a [T], groups: usize, n: usize, k: usize) -> Result<Self, Error> {
        let mut this = Self::new(weights, groups, n, k)?;
        this.matrices.values.order = Order::ColumnMajor;
        Ok(this)
    }

    /// Views block FP8, as DeepSeek-V3 and Qwen3 have it. Each block of 128 × 128 `values`, or fewer
    /// at an edge, is multiplied by one of `scales`, which checkpoints call `weight_scale_inv`.
    ///
    /// # Errors
    ///
    /// If `values` is not `groups × n × k`, or `scales` is not `groups × ⌈n / 128⌉ × ⌈k / 128⌉`.
    pub fn fp8<S: Float>(
        values: &'a [E4m3],
        scales: &'a [S],
        groups: usize,
        n: usize,
        k: usize,
    ) -> Result<Self, Error> {
        let (tall, wide) = (n.div_ceil(FP8_BLOCK), k.div_ceil(FP8_BLOCK));
        check_length("values", values.len(), &[("groups", groups), ("n", n), ("k", k)])?;
        let blocks = [("groups", groups), ("⌈n / 128⌉", tall), ("⌈k / 128⌉", wide)];
        check_length("scales", scales.len(), &blocks)?;
        let bytes = [cast_slice(values), cast_slice(scales), &[]];
        Ok(Self::quantised(Format::Fp8, Code::of::<S>(), bytes, [groups, n, k]))
    }

    /// Views signed bytes with a scale for each row, as in compressed-tensors' W8A16.
    ///
    /// # Errors
    ///
    /// If `values` is not `groups × n × k`, or `scales` is not `groups × n`.
    pub fn int8<S: Float>(
        values: &'a [i8],
        scales: &'a [S],
        groups: usize,
        n: usize,
        k: usize,
    ) -> Result<Self, Error> {
        check_length("values", values.len(), &[("groups", groups), ("n", n), ("k", k)])?;
        check_length("scales", scales.len(), &[("groups", groups), ("n", n)])?;
        let bytes = [cast_slice(values), cast_slice(scales), &[]];
        Ok(Self::quantised(Format::Int8, Code::of::<S>(), bytes, [groups, n, k]))
    }

    /// Views grouped int4. `values` has two unsigned numbers in a byte, the first in its low half.
    /// Each `group_size` of them along `k` have a scale and a zero point, which is 8 if none is given,
    /// and otherwise the low half of a byte. A weight is its value, less the zero point, times the
    /// scale. [`QuantisedWeights::from_int4`] reads the layouts of GPTQ and AWQ.
    ///
    /// # Errors
    ///
    /// If `group_size` is neither `k` nor a power of two from 8 that divides it, `values` is not
    /// `groups × n × ⌈k / 2⌉`, or `scales` or `zero_points` is not `groups × n × k / group_size`.
    pub fn int4<S: Float>(
        values: &'a [u8],
        scales: &'a [S],
        zero_points: Option<&'a [u8]>,
        group_size: usize,
        groups: usize,
        n: usize,
        k: usize,
    ) -> Result<Self, Error> {
        let shape = [("groups", groups), ("n", n), ("k / group_size", int4_groups(group_size, k)?)];
        check_nibbles(values, [groups, n, k])?;
        check_length("scales", scales.len(), &shape)?;
        zero_points.map_or(Ok(()), |points| check_length("zero_points", points.len(), &shape))?;
        let format = Format::Int4 { group_size, zero_points: zero_points.is_some() };
        let bytes = [values, cast_slice(scales), zero_points.unwrap_or_default()];
        Ok(Self::quantised(format, Code::of::<S>(), bytes, [groups, n, k]))
    }

    /// Views MXFP4, as in the `blocks` and `scales` of gpt-oss. `values` has two e2m1 numbers in a
    /// byte, the first in its low half. Each 32 of them along `k`, or fewer at the end of a row, are
    /// multiplied by 2 to the power of a byte of `scales` less 127.
    ///
    /// # Errors
    ///
    /// If `values` is not `groups × n × ⌈k / 2⌉`, or `scales` is not `groups × n × ⌈k / 32⌉`.
    pub fn mxfp4(
        values: &'a [u8],
        scales: &'a [u8],
        groups: usize,
        n: usize,
        k: usize,
    ) -> Result<Self, Error> {
        check_nibbles(values, [groups, n, k])?;
        let blocks = [("groups", groups), ("n", n), ("⌈k / 32⌉", k.div_ceil(MX_BLOCK))];
        check_length("scales", scales.len(), &blocks)?;
        Ok(Self::quantised(Format::Mxfp4, Code::E8m0, [values, scales, &[]], [groups, n, k]))
    }

    /// The number of matrices.
    pub fn groups(&self) -> usize {
        self.matrices.groups
    }

    /// The rows of each matrix, which are the columns of `Y`.
    pub fn n(&self) -> usize {
        self.matrices.n()
    }

    /// The columns of each matrix, and of `X`.
    pub fn k(&self) -> usize {
        self.matrices.k()
    }

    /// One group's matrix alone.
    ///
    /// # Errors
    ///
    /// If there is no such group.
    pub fn group(&self, group: usize) -> Result<Self, Error> {
        let groups = self.groups();
        if group >= groups {
            return Err(Error::new(format!("`group` is {group}, but there are {groups} groups")));
        }
        Ok(Self::of(self.matrices.group(group)))
    }

    /// Writes the weights that these stand for to `out`, row-major.
    ///
    /// # Errors
    ///
    /// If `out` is not `groups × n × k`, or there is no memory for a row.
    pub fn dequantise<Y: Float>(&self, out: &mut [Y]) -> Result<(), Error> {
        let shape = [("groups", self.groups()), ("n", self.n()), ("k", self.k())];
        check_length("out", out.len(), &shape)?;
        dequantise(&self.matrices, Code::of::<Y>(), cast_slice_mut(out))
    }

    fn of(matrices: Matrices<'a>) -> Self {
        Self { matrices, rows: PhantomData }
    }

    fn of_planes(groups: usize, planes: [Plane<'a>; 3], group_shift: u32) -> Self {
        let ([values, scales, zero_points], kernel) = (planes, Kernel::best::<T>());
        Self::of(Matrices { groups, values, scales, zero_points, group_shift, kernel })
    }

    /// Views values, scales of the code `scale`, and zero points, whose lengths have been checked.
    fn quantised(format: Format, scale: Code, bytes: [&'a [u8]; 3], shape: [usize; 3]) -> Self {
        let [groups, n, k] = shape;
        let (planes, group_shift) = format.planes(scale, bytes, n, k);
        Self::of_planes(groups, planes, group_shift)
    }
}

fn check_nibbles(values: &[u8], [groups, n, k]: [usize; 3]) -> Result<(), Error> {
    check_length(
        "values",
        values.len(),
        &[("groups", groups), ("n", n), ("⌈k / 2⌉", k.div_ceil(2))],
    )
}

/// The scales in a row of int4 weights, if `group_size` fits.
fn int4_groups(group_size: usize, k: usize) -> Result<usize, Error> {
    let divides = |size: usize| size.is_power_of_two() && size >= PADDING && k.is_multiple_of(size);
    if divides(group_size) {
        return Ok(k / group_size);
    }
    if group_size == k {
        return Ok(1);
    }
    let fitting = [128, 64, 32, 16, 8].into_iter().find(|&size| divides(size)).unwrap_or(k);
    Err(Error::new(format!(
        "`group_size` is {group_size}, but must be k, which is {k}, or a power of two from 8 that \
         divides k; try {fitting}"
    )))
}

/// What tests and the benchmark need of [`Weights`].
pub trait WeightsExt<'a>: Sized {
    /// These weights, to be multiplied by `kernel` instead of the best one. `None` if the kernel is
    /// for rows of another type.
    fn with_kernel(self, kernel: &'static Kernel) -> Option<Self>;

    /// The memory of the values, the scales and the zero points.
    fn bytes(&self) -> [&'a [u8]; 3];
}

impl<'a, T: Float> WeightsExt<'a> for Weights<'a, T> {
    fn with_kernel(self, kernel: &'static Kernel) -> Option<Self> {
        kernel.takes(Code::of::<T>()).then_some(Self::of(Matrices { kernel, ..self.matrices }))
    }

    fn bytes(&self) -> [&'a [u8]; 3] {
        self.matrices.planes().map(|plane| plane.bytes)
    }
}

impl<T> fmt::Debug for Weights<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.matrices.fmt(f)
    }
}
