//! The quantised formats, and weights in them that own their memory.

use std::fmt;

use super::matrices::WHOLE_ROW;
use super::plane::{FP8_BLOCK, Order, Plane};
use super::{MX_BLOCK, Weights, int4_groups, quantise};
use crate::gemm::code::Code;
use crate::gemm::error::{Error, zeros};
use crate::{DType, Float};

/// A way to store weights in 8 or 4 bits. The constructors of [`Weights`] give each one's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// e4m3 floats, with a scale for each block of 128 × 128.
    Fp8,
    /// Signed bytes, with a scale for each row.
    Int8,
    /// Integers of 4 bits, with a scale for each group along `k`.
    Int4 {
        /// The weights in a group: `k`, or a power of two from 8 that divides it.
        group_size: usize,
        /// Whether each group has a zero point of its own, which takes a byte and is more exact.
        zero_points: bool,
    },
    /// e2m1 floats, with a power of two for each 32 along `k`.
    Mxfp4,
}

impl Format {
    /// The planes of `n × k` weights in this format, and their `group_shift`.
    pub(super) fn planes(
        self,
        scale: Code,
        [values, scales, zero_points]: [&[u8]; 3],
        n: usize,
        k: usize,
    ) -> ([Plane<'_>; 3], u32) {
        let (code, group_size) = match self {
            Self::Fp8 => (Code::E4m3, Some(FP8_BLOCK)),
            Self::Int8 => (Code::I8, None),
            Self::Int4 { group_size, .. } => (Code::U4, (group_size != k).then_some(group_size)),
            Self::Mxfp4 => (Code::E2m1, Some(MX_BLOCK)),
        };
        let columns = group_size.map_or(1, |size| k.div_ceil(size));
        let order = if self == Self::Fp8 { Order::SharedRows } else { Order::RowMajor };
        let zero_points = match self {
            Self::Int4 { zero_points: true, .. } => {
                Plane::row_major(zero_points, Code::U8, n, columns)
            }
            _ => Plane::ABSENT,
        };
        let scales = Plane { order, ..Plane::row_major(scales, scale, n, columns) };
        let planes = [Plane::row_major(values, code, n, k), scales, zero_points];
        (planes, group_size.map_or(WHOLE_ROW, usize::ilog2))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fp8 => "fp8",
            Self::Int8 => "int8",
            Self::Int4 { .. } => "int4",
            Self::Mxfp4 => "mxfp4",
        })
    }
}

/// Quantised weights in memory of their own, laid out as the constructors of [`Weights`] take them.
///
/// ```
/// use tenon::gemm::{self, Format, Layout, QuantisedWeights, Weights};
///
/// let exact = Weights::new(&[0.5f32, -3.0, 6.0], 1, 1, 3)?;
/// let quantised = QuantisedWeights::new(exact, Format::Mxfp4)?;
/// let mut y = [0.0f32];
/// gemm::grouped(&[2.0f32, 1.0, 1.0], quantised.weights(), Layout::contiguous(&[0, 1]), &mut y)?;
/// assert_eq!((y, quantised.values().len()), ([4.0], 2));
/// # Ok::<(), tenon::Error>(())
/// ```
#[derive(Clone)]
pub struct QuantisedWeights {
    format: Format,
    scale: Code,
    /// The groups, `n` and `k`.
    shape: [usize; 3],
    /// The values, the scales and the zero points.
    pub(super) planes: [Vec<u8>; 3],
}

impl QuantisedWeights {
    /// Rounds each of `weights` to the nearest number of `format`, under scales that fit the largest
    /// magnitudes. It uses all threads.
    ///
    /// # Errors
    ///
    /// If the format's group size does not fit `k`, a weight is NaN or 2¹²⁷ or more in size, or there is no
    /// memory for the result.
    pub fn new<T: Float>(weights: Weights<'_, T>, format: Format) -> Result<Self, Error> {
        let scale = match format {
            Format::Fp8 | Format::Int8 => Code::F32,
            Format::Int4 { .. } => Code::Bf16,
            Format::Mxfp4 => Code::E8m0,
        };
        let mut this = Self::zeroed(format, scale, [weights.groups(), weights.n(), weights.k()])?;
        quantise::fill(&weights.matrices, format, scale, &mut this.planes)?;
        Ok(this)
    }

    pub(super) fn zeroed(format: Format, scale: Code, shape: [usize; 3]) -> Result<Self, Error> {
        let [groups, n, k] = shape;
        if let Format::Int4 { group_size, .. } = format {
            int4_groups(group_size, k)?;
        }
        let [values, scales, zero_points] = format.planes(scale, [&[]; 3], n, k).0.map(|plane| {
            let rows = if plane.order == Order::SharedRows { n.div_ceil(FP8_BLOCK) } else { n };
            let rows = groups.saturating_mul(rows);
            let row_bytes = if rows == 0 { 0 } else { plane.code.bytes(plane.columns) };
            zeros(rows.saturating_mul(row_bytes), "quantised weights")
        });
        Ok(Self { format, scale, shape, planes: [values?, scales?, zero_points?] })
    }

    /// The weights, to multiply rows of `T` by.
    pub fn weights<T: Float>(&self) -> Weights<'_, T> {
        let bytes = self.planes.each_ref().map(Vec::as_slice);
        Weights::quantised(self.format, self.scale, bytes, self.shape)
    }

    /// The bytes of the values.
    pub fn values(&self) -> &[u8] {
        &self.planes[0]
    }

    /// The bytes of the scales, which are of [`scale_type`](Self::scale_type).
    pub fn scales(&self) -> &[u8] {
        &self.planes[1]
    }

    /// The type of the scales. [`new`](Self::new) makes `f32` for FP8 and int8, `bf16` for int4, and
    /// `u8` for MXFP4.
    pub fn scale_type(&self) -> DType {
        match self.scale {
            Code::F32 => DType::F32,
            Code::F16 => DType::F16,
            Code::Bf16 => DType::Bf16,
            _ => DType::U8,
        }
    }

    /// The zero points, if the format has them.
    pub fn zero_points(&self) -> Option<&[u8]> {
        matches!(self.format, Format::Int4 { zero_points: true, .. }).then_some(&self.planes[2])
    }
}

impl fmt::Debug for QuantisedWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { format, shape, .. } = self;
        f.debug_struct("QuantisedWeights").field("format", format).field("shape", shape).finish()
    }
}
