//! The matrices `W_g`, in the caller's row-major layout or packed.
//!
//! The kernels read a *panel* of a few rows at once, a [`Line`] of each in turn. Packing stores
//! the lines in that order, and pads the last line of a row and the last panel with zeros.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice};

use super::Kernel;
use super::error::{Error, check_length};
use super::simd::{LINE, Line};
use crate::Float;

/// A borrowed matrix of `n × k` for each group.
#[derive(Clone, Copy)]
pub struct Weights<'a, T> {
    bytes: &'a [u8],
    groups: usize,
    format: Format,
    element: PhantomData<T>,
}

/// How one matrix is stored, and the kernel that reads it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Format {
    pub(super) n: usize,
    pub(super) k: usize,
    pub(super) packed: bool,
    pub(super) kernel: &'static Kernel,
}

impl Format {
    /// The size of a row before packing.
    pub(super) fn row_bytes(&self) -> usize {
        self.k * self.kernel.dtype.size()
    }

    /// The lines in a row, of which the last may be partial.
    pub(super) fn lines(&self) -> usize {
        self.row_bytes().div_ceil(LINE)
    }
}

/// One group's weights. `bytes` has exactly the length that `format` implies.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) format: Format,
}

impl<'a, T: Float> Weights<'a, T> {
    /// Views `weights` as `groups` row-major matrices of `n × k`. Nothing is copied.
    ///
    /// # Errors
    ///
    /// If `weights` does not have `groups × n × k` elements.
    pub fn new(weights: &'a [T], groups: usize, n: usize, k: usize) -> Result<Self, Error> {
        check_length("weights", weights.len(), &[("groups", groups), ("n", n), ("k", k)])?;
        let format = Format { n, k, packed: false, kernel: Kernel::best::<T>() };
        Ok(Self { bytes: cast_slice(weights), groups, format, element: PhantomData })
    }

    /// The number of matrices.
    pub fn groups(&self) -> usize {
        self.groups
    }

    /// The rows of each matrix, which are the columns of `Y`.
    pub fn n(&self) -> usize {
        self.format.n
    }

    /// The columns of each matrix, and of `X`.
    pub fn k(&self) -> usize {
        self.format.k
    }

    /// One group's matrix alone.
    ///
    /// # Errors
    ///
    /// If there is no such group.
    pub fn group(&self, group: usize) -> Result<Self, Error> {
        if group >= self.groups {
            let groups = self.groups;
            return Err(Error::new(format!("`group` is {group}, but there are {groups} groups")));
        }
        Ok(Self { bytes: self.matrix(group).bytes, groups: 1, ..*self })
    }

    pub(super) fn matrix(&self, group: usize) -> Matrix<'a> {
        let size = self.bytes.len() / self.groups;
        Matrix { bytes: &self.bytes[group * size..][..size], format: self.format }
    }
}

/// Overrides the choice of [`Kernel`], so that tests and the benchmark can run each of them.
pub trait WeightsExt: Sized {
    /// These weights, to be multiplied by `kernel` instead of the best one. `None` if they are
    /// packed already, or the kernel is for another element type.
    fn with_kernel(self, kernel: &'static Kernel) -> Option<Self>;
}

impl<T: Float> WeightsExt for Weights<'_, T> {
    fn with_kernel(self, kernel: &'static Kernel) -> Option<Self> {
        let suits = !self.format.packed && kernel.dtype == T::DTYPE;
        suits.then_some(Self { format: Format { kernel, ..self.format }, ..self })
    }
}

impl<T> fmt::Debug for Weights<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { groups, format, .. } = self;
        f.debug_struct("Weights").field("groups", groups).field("format", format).finish()
    }
}

/// A copy of weights, aligned and in the order in which this processor's kernel reads them.
///
/// ```
/// use tenon::gemm::{self, Layout, PackedWeights, Weights};
///
/// let packed = PackedWeights::new(Weights::new(&[2.0f32, 3.0], 1, 1, 2)?)?;
/// let mut y = [0.0f32];
/// gemm::grouped(&[10.0, 1.0], packed.weights(), Layout::contiguous(&[0, 1]), &mut y)?;
/// assert_eq!(y, [23.0]);
/// # Ok::<(), tenon::Error>(())
/// ```
#[derive(Clone)]
pub struct PackedWeights<T> {
    lines: Vec<Line>,
    groups: usize,
    format: Format,
    element: PhantomData<T>,
}

impl<T: Float> PackedWeights<T> {
    /// Copies and packs `weights`.
    ///
    /// # Errors
    ///
    /// If there is no memory for the copy.
    pub fn new(weights: Weights<'_, T>) -> Result<Self, Error> {
        let Weights { bytes, groups, format, element } = weights;
        let lines = pack(bytes, groups, format)?;
        Ok(Self { lines, groups, format: Format { packed: true, ..format }, element })
    }

    /// The weights, to multiply by.
    pub fn weights(&self) -> Weights<'_, T> {
        let Self { groups, format, element, .. } = *self;
        Weights { bytes: cast_slice(&self.lines), groups, format, element }
    }
}

impl<T: Float> fmt::Debug for PackedWeights<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PackedWeights").field(&self.weights()).finish()
    }
}

fn pack(bytes: &[u8], groups: usize, format: Format) -> Result<Vec<Line>, Error> {
    let mut packed = Vec::new();
    if bytes.is_empty() {
        return Ok(packed);
    }
    let (columns, row_bytes) = (format.kernel.columns, format.row_bytes());
    let total = (groups * format.n.next_multiple_of(columns)).saturating_mul(format.lines());
    packed.try_reserve_exact(total).map_err(|_| {
        let size = total.saturating_mul(LINE);
        Error::new(format!("no memory for {size} bytes of packed weights: use them as they lie"))
    })?;
    if format.packed {
        packed.extend_from_slice(cast_slice(bytes));
        return Ok(packed);
    }
    let matrices = bytes.chunks(format.n * row_bytes);
    for panel in matrices.flat_map(|matrix| matrix.chunks(columns * row_bytes)) {
        for start in (0..row_bytes).step_by(LINE) {
            packed.extend(panel.chunks(row_bytes).map(|row| Line::padded(&row[start..])));
            packed.resize(packed.len().next_multiple_of(columns), Line::zeroed());
        }
    }
    Ok(packed)
}
