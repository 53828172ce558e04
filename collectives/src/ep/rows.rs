//! What dispatch delivers: rows, grouped by expert.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use tenon_cpu_kernels::rows::copy_past_cache;
use tenon_transport_core::Result;

use super::layout::Form;
use crate::group::invalid;

/// Output larger than this is gone from the caches before anyone reads it, so it bypasses them.
const CACHED: usize = 32 << 20;

/// A kind of memory. Tokens, and the offsets that describe them, lie in the same kind.
pub trait Space {
    /// Elements in it.
    type Array<T: Pod>;
}

/// The CPU's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host;

impl Space for Host {
    type Array<T: Pod> = Vec<T>;
}

/// The tokens that this rank's experts were picked for, one row for each pick, ready for a grouped
/// GEMM. Each dispatch fills it anew, in the memory that it already has if that is enough.
///
/// Rows are ordered by local expert, then by the token's rank, the token, and the pick.
///
/// `R` is the tokens' type, or [`E4m3`](tenon_cpu_kernels::E4m3) to have them travel in FP8.
pub struct Rows<R: Pod, S: Space = Host> {
    // The first three may be longer than the rows in them.
    values: S::Array<R>,
    scales: S::Array<f32>,
    weights: S::Array<f32>,
    offsets: S::Array<u32>,
    counts: S::Array<u32>,
    len: usize,
    /// The values and the scales in a row.
    widths: (usize, usize),
}

impl<R: Pod> Rows<R> {
    /// No rows, and no memory yet.
    pub fn new() -> Self {
        let (values, scales, weights, offsets, counts, len, widths) = Default::default();
        Self { values, scales, weights, offsets, counts, len, widths }
    }

    /// The rows, end to end.
    pub fn values(&self) -> &[R] {
        &self.values[..self.len * self.widths.0]
    }

    /// The rows, for experts that work in place.
    pub fn values_mut(&mut self) -> &mut [R] {
        &mut self.values[..self.len * self.widths.0]
    }

    /// In FP8, each row's scales: one for every 128 values, or fewer at its end. Otherwise empty.
    pub fn scales(&self) -> &[f32] {
        &self.scales[..self.len * self.widths.1]
    }

    /// The weight that combine will give each row.
    pub fn weights(&self) -> &[f32] {
        &self.weights[..self.len]
    }

    /// The row at which each local expert's start, and then the number of rows.
    pub fn offsets(&self) -> &[u32] {
        &self.offsets
    }

    /// The rows of each local expert, without its padding.
    pub fn counts(&self) -> &[u32] {
        &self.counts
    }

    /// Makes room for `counts` rows of each expert, and zeroes the padding.
    pub(super) fn arrange(
        &mut self,
        counts: impl Iterator<Item = u32>,
        alignment: usize,
        form: Form,
    ) -> Result<()> {
        self.len = 0;
        self.counts.clear();
        self.counts.extend(counts);
        self.offsets.clear();
        self.offsets.push(0);
        let mut len = 0;
        for &count in &self.counts {
            len += (count as usize).next_multiple_of(alignment);
            self.offsets.push(len as u32);
        }
        self.widths =
            (form.values / size_of::<R>(), (form.len - form.scales_at) / size_of::<f32>());
        grow(&mut self.values, len * self.widths.0)?;
        grow(&mut self.scales, len * self.widths.1)?;
        grow(&mut self.weights, len)?;
        self.len = len;

        for (bounds, &count) in self.offsets.windows(2).zip(&self.counts) {
            let padding = (bounds[0] + count) as usize..bounds[1] as usize;
            bytemuck::fill_zeroes(&mut self.values[scaled(&padding, self.widths.0)]);
            self.scales[scaled(&padding, self.widths.1)].fill(0.0);
            self.weights[padding].fill(0.0);
        }
        Ok(())
    }

    /// Makes `token`, which has `form`, the row numbered `row`.
    #[inline]
    pub(super) fn set(&mut self, row: usize, token: &[u8], form: Form, weight: f32) {
        let row = row..row + 1;
        let values = bytemuck::cast_slice_mut(&mut self.values[scaled(&row, self.widths.0)]);
        // Either way of copying spares the read of lines that are not in this core's cache.
        match self.len * form.values > CACHED {
            true => copy_past_cache(values, token),
            false => values.copy_from_slice(&token[..form.values]),
        }
        bytemuck::cast_slice_mut(&mut self.scales[scaled(&row, self.widths.1)])
            .copy_from_slice(&token[form.scales_at..form.len]);
        self.weights[row.start] = weight;
    }
}

impl<R: Pod, S: Space> Rows<R, S> {
    /// The number of rows, padding included.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token came.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

fn scaled(rows: &Range<usize>, width: usize) -> Range<usize> {
    rows.start * width..rows.end * width
}

/// Makes `buffer` at least `len` long, with no regard for what it held.
pub(super) fn grow<T: Pod>(buffer: &mut Vec<T>, len: usize) -> Result<()> {
    if buffer.len() < len {
        *buffer = Vec::new();
        // The next call may bring a little more, and pages that are never touched cost nothing.
        *buffer = bytemuck::try_zeroed_vec(len + len / 8).map_err(|()| {
            invalid(format!("cannot allocate {} bytes; send fewer tokens", len * size_of::<T>()))
        })?;
    }
    Ok(())
}

impl<R: Pod> Default for Rows<R> {
    fn default() -> Self {
        Self::new()
    }
}

impl<R: Pod, S: Space> fmt::Debug for Rows<R, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").field("len", &self.len).finish_non_exhaustive()
    }
}
