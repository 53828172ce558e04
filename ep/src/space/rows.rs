//! What dispatch delivers: rows, grouped by expert.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use tenon_cpu_kernels::rows::copy_past_cache;
use tenon_transport_core::Result;

use crate::layout::TokenFormat;
use crate::settings::ExchangePlan;
use crate::{Host, Space};

/// More rows than this are written past the caches. It is a whole last-level cache, and more than
/// collectives allow, since the experts read the rows next.
const CACHEABLE_BYTES: usize = 32 << 20;

/// The tokens that this rank's experts were picked for, one row for each pick, ready for a grouped
/// GEMM. Each dispatch fills it anew, in the memory that it already has if that is enough.
///
/// Rows are ordered by local expert, then by the token's rank, the token, and the pick.
///
/// `R` is the tokens' type, or [`E4m3`](tenon_cpu_kernels::E4m3) or
/// [`E4m3Fnuz`](tenon_cpu_kernels::E4m3Fnuz) to have them travel in that variant of FP8.
pub struct Rows<R: Pod, S: Space = Host> {
    arrays: RowArrays<R, S>,
    len: usize,
    /// The number of local experts, once there has been a dispatch.
    experts: Option<usize>,
    /// The number of values, and of scales, in a row.
    widths: (usize, usize),
}

/// The memory of a [`Rows`]. Each array may be longer than what is in it.
pub struct RowArrays<R: Pod, S: Space> {
    /// For [`Rows::values`].
    pub values: S::Array<R>,
    /// For [`Rows::scales`].
    pub scales: S::Array<f32>,
    /// For [`Rows::weights`].
    pub weights: S::Array<f32>,
    /// For [`Rows::offsets`].
    pub offsets: S::Array<u32>,
    /// For [`Rows::counts`].
    pub counts: S::Array<u32>,
}

impl<R: Pod, S: Space> Rows<R, S> {
    /// No rows, and no memory yet.
    pub fn new() -> Self {
        let (values, scales, weights, offsets, counts) = Default::default();
        Self::from_arrays(RowArrays { values, scales, weights, offsets, counts })
    }

    /// The number of rows, padding included. In low-latency mode on a GPU, where the host never
    /// learns that, it is the most that can come, and the offsets say which are in use.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether [`len`](Self::len) is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The rows, end to end.
    pub fn values(&self) -> &S::Slice<R> {
        S::front(&self.arrays.values, self.len * self.widths.0)
    }

    /// The rows, for experts that work in place.
    pub fn values_mut(&mut self) -> &mut S::Slice<R> {
        S::front_mut(&mut self.arrays.values, self.len * self.widths.0)
    }

    /// In FP8, each row's scales: one for every 128 values, or fewer at its end. Otherwise empty.
    pub fn scales(&self) -> &S::Slice<f32> {
        S::front(&self.arrays.scales, self.len * self.widths.1)
    }

    /// The weight that combine will give each row.
    pub fn weights(&self) -> &S::Slice<f32> {
        S::front(&self.arrays.weights, self.len)
    }

    /// The first row of each local expert, followed by the total number of rows.
    pub fn offsets(&self) -> &S::Slice<u32> {
        S::front(&self.arrays.offsets, self.experts.map_or(0, |experts| experts + 1))
    }

    /// The rows of each local expert, without its padding.
    pub fn counts(&self) -> &S::Slice<u32> {
        S::front(&self.arrays.counts, self.experts.unwrap_or(0))
    }
}

/// How a back end reaches the memory of the [`Rows`] that it is about to fill.
pub trait RowsExt<R: Pod, S: Space> {
    /// No rows, in this memory.
    fn from_arrays(arrays: RowArrays<R, S>) -> Self;

    /// The memory of the rows.
    fn arrays(&self) -> &RowArrays<R, S>;

    /// Makes room for `len` rows of `format`, among this rank's experts. Their contents are
    /// unspecified.
    ///
    /// # Errors
    /// If the memory cannot be allocated. The rows are then empty.
    fn resize(
        &mut self,
        space: &S,
        plan: &ExchangePlan,
        len: usize,
        format: TokenFormat,
    ) -> Result<()>;
}

impl<R: Pod, S: Space> RowsExt<R, S> for Rows<R, S> {
    fn from_arrays(arrays: RowArrays<R, S>) -> Self {
        Self { arrays, len: 0, experts: None, widths: (0, 0) }
    }

    fn arrays(&self) -> &RowArrays<R, S> {
        &self.arrays
    }

    fn resize(
        &mut self,
        space: &S,
        plan: &ExchangePlan,
        len: usize,
        format: TokenFormat,
    ) -> Result<()> {
        let (most, experts) = (plan.max_rows, plan.local_experts.len());
        (self.len, self.experts) = (0, None);
        self.widths = (format.values / size_of::<R>(), format.scales() / size_of::<f32>());
        space.grow(&mut self.arrays.values, len * self.widths.0, most * self.widths.0)?;
        space.grow(&mut self.arrays.scales, len * self.widths.1, most * self.widths.1)?;
        space.grow(&mut self.arrays.weights, len, most)?;
        space.grow(&mut self.arrays.offsets, experts + 1, experts + 1)?;
        space.grow(&mut self.arrays.counts, experts, experts)?;
        (self.len, self.experts) = (len, Some(experts));
        Ok(())
    }
}

/// [`Rows`] on the host with their element type erased, so that dispatch is compiled only once.
pub(crate) trait HostRows {
    /// Like [`RowsExt::resize`], and returns the arrays to fill.
    fn resize_bytes(
        &mut self,
        plan: &ExchangePlan,
        len: usize,
        format: TokenFormat,
    ) -> Result<RowsMut<'_>>;
}

impl<R: Pod> HostRows for Rows<R> {
    fn resize_bytes(
        &mut self,
        plan: &ExchangePlan,
        len: usize,
        format: TokenFormat,
    ) -> Result<RowsMut<'_>> {
        self.resize(&Host, plan, len, format)?;
        Ok(RowsMut {
            values: bytemuck::cast_slice_mut(&mut self.arrays.values[..len * self.widths.0]),
            scales: bytemuck::cast_slice_mut(&mut self.arrays.scales[..len * self.widths.1]),
            weights: &mut self.arrays.weights[..len],
            offsets: &mut self.arrays.offsets,
            counts: &mut self.arrays.counts,
            format,
        })
    }
}

/// The arrays of a [`Rows`] on the host while a dispatch fills them.
pub(crate) struct RowsMut<'a> {
    values: &'a mut [u8],
    scales: &'a mut [u8],
    weights: &'a mut [f32],
    offsets: &'a mut [u32],
    counts: &'a mut [u32],
    format: TokenFormat,
}

impl<'a> RowsMut<'a> {
    /// Makes room in `rows` for `counts` rows of each expert, and zeroes the padding.
    pub(crate) fn arrange(
        rows: &'a mut dyn HostRows,
        counts: impl Iterator<Item = u32> + Clone,
        plan: &ExchangePlan,
        format: TokenFormat,
    ) -> Result<Self> {
        let padded = |count: u32| (count as usize).next_multiple_of(plan.alignment);
        let rows = rows.resize_bytes(plan, counts.clone().map(padded).sum(), format)?;
        // A Python program can write to the offsets of an earlier dispatch, so even this is reset.
        rows.offsets[0] = 0;
        let mut start = 0;
        for (expert, count) in counts.enumerate() {
            let padding = start + count as usize..start + padded(count);
            start = padding.end;
            (rows.counts[expert], rows.offsets[expert + 1]) = (count, start as u32);
            rows.values[scaled(&padding, format.values)].fill(0);
            rows.scales[scaled(&padding, format.scales())].fill(0);
            rows.weights[padding].fill(0.0);
        }
        Ok(rows)
    }

    /// The number of rows, padding included.
    pub(crate) fn len(&self) -> usize {
        self.weights.len()
    }

    /// The first row of a local `expert`.
    pub(crate) fn offset(&self, expert: usize) -> u32 {
        self.offsets[expert]
    }

    /// Copies an encoded `token` into the row numbered `row`.
    #[inline]
    pub(crate) fn set(&mut self, row: usize, token: &[u8], weight: f32) {
        let (row, format) = (row..row + 1, self.format);
        let exceeds_cache = self.values.len() > CACHEABLE_BYTES;
        let values = &mut self.values[scaled(&row, format.values)];
        // Both copies avoid reading the destination's cache lines before overwriting them.
        match exceeds_cache {
            true => copy_past_cache(values, token),
            false => values.copy_from_slice(&token[..format.values]),
        }
        self.scales[scaled(&row, format.scales())]
            .copy_from_slice(&token[format.scales_at..format.len]);
        self.weights[row.start] = weight;
    }
}

/// Where `rows` lie in an array that has `width` elements for each row.
#[inline]
fn scaled(rows: &Range<usize>, width: usize) -> Range<usize> {
    rows.start * width..rows.end * width
}

impl<R: Pod, S: Space> Default for Rows<R, S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<R: Pod, S: Space> fmt::Debug for Rows<R, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").field("len", &self.len).finish_non_exhaustive()
    }
}

impl<R: Pod, S: Space> fmt::Debug for RowArrays<R, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RowArrays").finish_non_exhaustive()
    }
}
