//! Checked multiplications with their types erased, so that the loops are compiled once, in this
//! crate.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::code::Code;
use super::panel::Words;
use super::weights::Matrices;
use super::{convert, prefetch};
use crate::rows::SCALE_BLOCK;
use crate::{Float, Fp8Format};

/// The rows of `X`.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    bytes: &'a [u8],
    pub(super) code: Code,
    /// In FP8, one for each [`SCALE_BLOCK`] of a row. Otherwise empty.
    pub(super) scales: &'a [f32],
    /// Which of the stored rows each row is, if they are not simply in order.
    indices: Option<&'a [u32]>,
}

impl<'a> Input<'a> {
    /// Rows of floats, end to end.
    pub(crate) fn new<T: Float>(x: &'a [T]) -> Self {
        Self { bytes: cast_slice(x), code: Code::of::<T>(), scales: &[], indices: None }
    }

    /// Rows in FP8 with their scales, as dispatch gives them.
    pub(crate) fn fp8(format: Fp8Format, bytes: &'a [u8], scales: &'a [f32]) -> Self {
        Self { bytes, code: Code::of_fp8(format), scales, indices: None }
    }

    /// The rows of `x` that `indices` name, in that order.
    pub(crate) fn gathered<T: Float>(x: &'a [T], indices: &'a [u32]) -> Self {
        Self { indices: Some(indices), ..Self::new(x) }
    }

    /// Some of its rows, each of `k` numbers.
    pub(crate) fn rows(self, rows: Range<usize>, k: usize) -> Self {
        let part = |width: usize| rows.start * width..rows.end * width;
        match self.indices {
            Some(indices) => Self { indices: Some(&indices[rows]), ..self },
            None if rows.is_empty() => Self { bytes: &[], scales: &[], ..self },
            None => {
                let blocks = if self.code.is_fp8() { k.div_ceil(SCALE_BLOCK) } else { 0 };
                let bytes = &self.bytes[part(self.code.bytes(k))];
                Self { bytes, scales: &self.scales[part(blocks)], ..self }
            }
        }
    }

    pub(super) fn row(&self, row: usize, k: usize) -> &'a [u8] {
        let (row, length) = (self.indices.map_or(row, |all| all[row] as usize), self.code.bytes(k));
        &self.bytes[row * length..][..length]
    }
}

/// The elements of `Y`, which threads write to in parts of their own.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a> {
    start: *mut u8,
    /// In elements.
    length: usize,
    code: Code,
    memory: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut [impl Float]`.
unsafe impl Send for Output<'_> {}
// SAFETY: only `store` touches the elements, and its callers keep to parts of their own.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    pub(crate) fn new<Y: Float>(y: &'a mut [Y]) -> Self {
        let (length, start) = (y.len(), cast_slice_mut::<_, u8>(y).as_mut_ptr());
        Self { start, length, code: Code::of::<Y>(), memory: PhantomData }
    }

    pub(super) fn part(self, elements: Range<usize>) -> Self {
        assert!(elements.start <= elements.end && elements.end <= self.length);
        let start = self.start.wrapping_add(self.code.bytes(elements.start));
        Self { start, length: elements.len(), ..self }
    }

    /// Asks for the cache lines of some `rows` and `columns`, where a row has `n` elements, so that
    /// storing them need not wait for memory.
    pub(super) fn prefetch(self, rows: Range<usize>, columns: Range<usize>, n: usize) {
        let size = self.code.bytes(1);
        for row in rows {
            let address = |column| self.start.addr() + (row * n + column) * size;
            prefetch::lines(address(columns.start)..address(columns.end));
        }
    }

    /// Rounds `sums` into some `columns`, at most a panel's, of the rows from `row` on. A row has `n`
    /// elements.
    ///
    /// # Safety
    ///
    /// No other thread is using those elements.
    pub(super) unsafe fn store(self, row: usize, columns: Range<usize>, n: usize, sums: &[Words]) {
        let last = row + sums.len() - 1;
        let Self { start, code, .. } = self.part(row * n + columns.start..last * n + columns.end);
        // SAFETY: `part` keeps within the borrowed slice, and the caller owns these elements of it.
        unsafe { convert::store(sums, columns.len(), code, start, code.bytes(n)) };
    }
}

/// A multiplication `Y = X · Wᵀ + bias` of `m` rows by one matrix, whose lengths have been checked.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub(super) m: usize,
    pub(super) x: Input<'a>,
    pub(super) w: Matrices<'a>,
    /// One row of `n`.
    pub(super) bias: Option<Input<'a>>,
    pub(super) y: Output<'a>,
}
