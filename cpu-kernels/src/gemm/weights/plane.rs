//! One array of a set of weights: their values, their scales or their zero points.
//!
//! All three are matrices with a row for each row of `W`, so all are read and packed alike.

use std::ops::Range;

use bytemuck::{Zeroable, bytes_of_mut, cast, cast_slice, cast_slice_mut, pod_read_unaligned};
use wide::{f32x4, u32x4};

use crate::gemm::code::Code;
use crate::gemm::kernel::Kernel;
use crate::gemm::panel::{DEPTH, PADDING, PANEL, Words};
use crate::gemm::prefetch::{self, Prefetch};

/// The rows, and the columns, that share a scale in block FP8.
pub(super) const FP8_BLOCK: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::gemm) enum Order {
    RowMajor,
    /// Row-major, with one stored row for each [`FP8_BLOCK`] rows.
    SharedRows,
    /// Only for the codes of `Float`s.
    ColumnMajor,
    /// Panel after panel, aligned, and padded with zeros.
    Packed,
}

/// Some matrices of `rows × columns`, end to end. `bytes` has exactly the length that they need.
/// Methods other than [`matrix`](Self::matrix) are for a plane of one matrix that is not empty.
#[derive(Clone, Copy)]
pub(in crate::gemm) struct Plane<'a> {
    pub(in crate::gemm) bytes: &'a [u8],
    pub(in crate::gemm) code: Code,
    pub(in crate::gemm) order: Order,
    pub(super) rows: usize,
    pub(in crate::gemm) columns: usize,
}

impl<'a> Plane<'a> {
    /// Stands for scales or zero points that the weights do not have.
    pub(super) const ABSENT: Self = Self::row_major(&[], Code::U8, 0, 0);

    pub(super) const fn row_major(
        bytes: &'a [u8],
        code: Code,
        rows: usize,
        columns: usize,
    ) -> Self {
        Self { bytes, code, order: Order::RowMajor, rows, columns }
    }

    /// One of its `count` matrices.
    pub(super) fn matrix(self, index: usize, count: usize) -> Self {
        let size = self.bytes.len() / count;
        Self { bytes: &self.bytes[index * size..][..size], ..self }
    }

    /// The words in a padded row.
    pub(super) fn words(&self) -> usize {
        self.columns.next_multiple_of(PADDING) / self.code.per_word()
    }

    fn row_bytes(&self) -> usize {
        self.code.bytes(self.columns)
    }

    /// Where a panel starts in `bytes`, unless the plane is column-major.
    fn offset(&self, panel: usize) -> usize {
        let offset = match self.order {
            Order::Packed => panel * self.words() * size_of::<Words>(),
            Order::SharedRows => panel * PANEL / FP8_BLOCK * self.row_bytes(),
            _ => panel * PANEL * self.row_bytes(),
        };
        offset.min(self.bytes.len())
    }

    /// The bytes of `panels`, unless the plane is column-major.
    pub(in crate::gemm) fn panels(&self, panels: &Range<usize>) -> &'a [u8] {
        &self.bytes[self.offset(panels.start)..self.offset(panels.end)]
    }

    /// A cursor over `panels`. If the plane is column-major, it covers only the stretch at `start`.
    pub(in crate::gemm) fn prefetch(&self, panels: &Range<usize>, start: usize) -> Prefetch {
        if self.order != Order::ColumnMajor {
            return Prefetch::contiguous(self.panels(panels));
        }
        let size = |count| self.code.bytes(count);
        let first =
            self.bytes.as_ptr().wrapping_add(size(start * self.rows + panels.start * PANEL));
        let count = DEPTH.min(self.columns - start);
        Prefetch::runs(first, count, size(panels.len() * PANEL), size(self.rows))
    }

    /// Asks at once for one of `parts` equal parts of `panels`. It is for scales and zero points,
    /// which are too small to need a cursor.
    pub(in crate::gemm) fn prefetch_part(&self, panels: &Range<usize>, part: usize, parts: usize) {
        let bytes = self.panels(panels);
        let (first, length) = (bytes.as_ptr().addr(), bytes.len().div_ceil(parts));
        prefetch::lines(first + part * length..first + (part + 1) * length);
    }

    /// Some of a panel's [`words`](Self::words): at most [`DEPTH`], from a multiple of four. Unless
    /// they are packed, they are put together in `buffer`, and each ticks `prefetch` once, except at
    /// the end of the matrix.
    pub(in crate::gemm) fn read<'b>(
        &'b self,
        (panel, words): (usize, Range<usize>),
        kernel: &Kernel,
        buffer: &'b mut [Words; DEPTH],
        prefetch: &mut Prefetch,
    ) -> &'b [Words] {
        let count = words.len();
        match self.order {
            Order::Packed => return &cast_slice(self.bytes)[panel * self.words()..][words],
            Order::ColumnMajor => {
                self.interleave(panel, words.start, &mut buffer[..count], prefetch)
            }
            _ => {
                let buffer = &mut buffer[..count.next_multiple_of(kernel.transposed_words)];
                self.transpose(panel, words.start, kernel, buffer, prefetch);
            }
        }
        &buffer[..count]
    }

    /// Fills `to`, whose length suits the kernel, from row-major rows.
    fn transpose(
        &self,
        panel: usize,
        first_word: usize,
        kernel: &Kernel,
        to: &mut [Words],
        prefetch: &mut Prefetch,
    ) {
        let stride = if self.order == Order::SharedRows { 0 } else { self.row_bytes() };
        let rows = &self.bytes[self.offset(panel) + 4 * first_word..];
        let length = (self.row_bytes() - 4 * first_word).min(4 * to.len());
        if (PANEL - 1) * stride + 4 * to.len() <= rows.len() {
            // SAFETY: the processor has the kernel's instructions, and the last row's last word lies
            // within `rows`.
            unsafe { (kernel.transpose)(rows.as_ptr(), stride, to, prefetch) };
            // Words past the end of a row came from the next one.
            for (index, words) in to.iter_mut().enumerate().skip(length / 4) {
                let mask = (1 << (8 * length.saturating_sub(4 * index))) - 1;
                words.0.iter_mut().for_each(|word| *word &= mask);
            }
            return;
        }
        to.fill(Words::zeroed());
        for row in 0..PANEL.min(self.rows - panel * PANEL) {
            let (whole, rest) = rows[row * stride..][..length].as_chunks();
            for (words, &word) in to.iter_mut().zip(whole) {
                words.0[row] = u32::from_le_bytes(word);
            }
            for (index, &byte) in rest.iter().enumerate() {
                to[whole.len()].0[row] |= u32::from(byte) << (8 * index);
            }
        }
    }

    /// Fills `to` from column-major floats, whose panels already lie along vectors.
    fn interleave(&self, panel: usize, first_word: usize, to: &mut [Words], cursor: &mut Prefetch) {
        let (size, per_word) = (self.code.bytes(1), self.code.per_word());
        let (stride, rows) = (size * self.rows, PANEL.min(self.rows - panel * PANEL));
        let first = first_word * per_word;
        let bytes = &self.bytes[first * stride + size * panel * PANEL..];
        let columns = (self.columns - first).min(to.len() * per_word);
        let (whole, edge) = to.split_at_mut(if rows == PANEL { columns / per_word } else { 0 });

        let mut prefetch = *cursor;
        for (to, bytes) in whole.iter_mut().zip(bytes.chunks(per_word * stride)) {
            prefetch.tick();
            match self.code {
                Code::F32 => bytes_of_mut(to).copy_from_slice(&bytes[..size_of::<Words>()]),
                _ => pair_up(&bytes[..2 * PANEL], &bytes[stride..][..2 * PANEL], to),
            }
        }
        *cursor = prefetch;

        edge.fill(Words::zeroed());
        for column in whole.len() * per_word..columns {
            let to = bytes_of_mut(&mut edge[column / per_word - whole.len()]).chunks_exact_mut(4);
            for (word, number) in to.zip(bytes[column * stride..].chunks(size).take(rows)) {
                word[column % per_word * size..][..size].copy_from_slice(number);
            }
        }
    }

    /// The bytes of one row. If they do not lie together, they are gathered in `buffer`.
    pub(super) fn row<'b>(&'b self, row: usize, buffer: &'b mut [u32]) -> &'b [u8] {
        let length = self.row_bytes();
        match self.order {
            Order::RowMajor => return &self.bytes[row * length..][..length],
            Order::SharedRows => return &self.bytes[row / FP8_BLOCK * length..][..length],
            Order::Packed => {
                let panel = &cast_slice::<_, Words>(self.bytes)[row / PANEL * self.words()..];
                for (to, words) in buffer.iter_mut().zip(&panel[..self.words()]) {
                    *to = words.0[row % PANEL];
                }
            }
            Order::ColumnMajor if self.code == Code::F32 => self.gather::<4>(row, buffer),
            Order::ColumnMajor => self.gather::<2>(row, buffer),
        }
        &cast_slice(buffer)[..length]
    }

    fn gather<const SIZE: usize>(&self, row: usize, buffer: &mut [u32]) {
        let numbers = self.bytes.as_chunks::<SIZE>().0[row..].iter().step_by(self.rows);
        let to = cast_slice_mut::<_, u8>(buffer).as_chunks_mut().0;
        to.iter_mut().zip(numbers).for_each(|(to, &number)| *to = number);
    }
}

/// Makes a word of each 16-bit number of `first` and its partner in `second`.
#[inline(always)]
fn pair_up(first: &[u8], second: &[u8], to: &mut Words) {
    let low = u32x4::splat(0xffff);
    for (index, to) in cast_slice_mut::<_, [u32; 8]>(&mut to.0).iter_mut().enumerate() {
        let eight = |bytes: &[u8]| pod_read_unaligned::<u32x4>(&bytes[16 * index..][..16]);
        let (first, second) = (eight(first), eight(second));
        let even: f32x4 = cast(first & low | second << 16u32);
        let odd: f32x4 = cast(first >> 16u32 | second & !low);
        *to = cast([even.unpack_lo(odd), even.unpack_hi(odd)]);
    }
}
