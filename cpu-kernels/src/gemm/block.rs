//! One thread's work on a *block* of `Y`: some rows by a few [panels](super::panel) of `W`.
//!
//! The rows of `X` are first converted to the kernel's operands, and serve all blocks beside this
//! one. Then `k` is taken a *stretch* at a time, and for each panel:
//!
//! 1. The stretch is transposed into the first-level cache, unless the weights are packed.
//! 2. The first [strip](super::strips) of up to four rows multiplies it, widening the weights in registers.
//! 3. Further strips usually multiply the widened weights, which the first has left in that cache.
//!
//! Meanwhile the next block's weights are [prefetched](super::prefetch), so `W` leaves memory once.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice_mut};

use super::code::{Code, MIDDLE};
use super::convert;
use super::kernel::Strip;
use super::panel::{DEPTH, PADDING, PANEL, Words};
use super::prefetch::Prefetch;
use super::product::Product;
use super::strips::Strips;
use super::weights::{Order, Plane};
use crate::rows::SCALE_BLOCK;

/// The scales of weights that have none.
static ONES: Words = Words::splat(1f32.to_bits());

/// Some rows and some panels of a product, at least one of each.
#[derive(Clone)]
pub(super) struct Block<'a> {
    pub(super) product: Product<'a>,
    pub(super) rows: Range<usize>,
    pub(super) panels: Range<usize>,
}

/// The parts of a thread's scratch memory.
struct Buffers<'a> {
    /// The operands of `X`: for each stretch, for each row. This comes first, so that it stays in
    /// place from block to block.
    x: &'a mut [Words],
    /// For each panel, for each row.
    sums: &'a mut [Words],
    /// For each panel, for each group along `k`.
    scales: &'a mut [Words],
    zero_points: &'a mut [Words],
    /// A stretch of one panel as it is stored, and then widened.
    stored: &'a mut [Words; DEPTH],
    widened: &'a mut [Words; DEPTH],
}

impl Product<'_> {
    /// The `Words` that one row of `X` takes as operands, in each stretch.
    fn row_room(&self) -> usize {
        DEPTH / self.w.kernel.operand.per_word() / PANEL
    }

    /// The `Words` that one row of `X` takes as operands.
    pub(super) fn operand_room(&self) -> usize {
        self.w.k().div_ceil(DEPTH) * self.row_room()
    }

    /// The lengths of the [`Buffers`] for a block of this size.
    fn lengths(&self, rows: usize, panels: usize) -> [usize; 6] {
        let scales = panels * self.w.scales.columns;
        let zero_points = if self.w.values.code == Code::U4 { scales } else { 0 };
        [rows * self.operand_room(), panels * rows, scales, zero_points, DEPTH, DEPTH]
    }

    /// The `Words` of scratch memory for a block of at most this size.
    pub(super) fn scratch_length(&self, rows: usize, panels: usize) -> usize {
        self.lengths(rows, panels).into_iter().sum()
    }
}

impl Block<'_> {
    fn buffers<'s>(&self, mut scratch: &'s mut [Words]) -> Buffers<'s> {
        let lengths = self.product.lengths(self.rows.len(), self.panels.len());
        let [x, sums, scales, zero_points, stored, widened] = lengths
            .map(|length| scratch.split_off_mut(..length).expect("the scratch was sized for this"));
        let whole = |buffer: &'s mut [Words]| buffer.try_into().expect("its length is `DEPTH`");
        Buffers { x, sums, scales, zero_points, stored: whole(stored), widened: whole(widened) }
    }

    /// Converts the block's rows of `X` to operands.
    pub(super) fn load_rows(&self, scratch: &mut [Words]) {
        let Product { x, ref w, .. } = self.product;
        let (operand, gain) = (w.kernel.operand, (w.kernel.gain)(w.values.code));
        let (operands, room) = (self.buffers(scratch).x, self.product.row_room());
        for (index, row) in self.rows.clone().enumerate() {
            for (stretch, numbers) in x.row(row, w.k()).chunks(x.code.bytes(DEPTH)).enumerate() {
                let to = &mut operands[(stretch * self.rows.len() + index) * room..][..room];
                let count = numbers.len() / x.code.bytes(1);
                match (operand, x.code) {
                    (Code::F32, code) => convert::widen(code, numbers, gain, cast_slice_mut(to)),
                    (_, Code::Bf16) => cast_slice_mut(to)[..numbers.len()].copy_from_slice(numbers),
                    (_, code) => {
                        let mut wide = [0.0; DEPTH];
                        convert::widen(code, numbers, gain, &mut wide);
                        convert::narrow(&wide[..count], operand, cast_slice_mut(to));
                    }
                }
                let padding = operand.bytes(count)..operand.bytes(count.next_multiple_of(PADDING));
                if !padding.is_empty() {
                    cast_slice_mut::<_, u8>(to)[padding].fill(0);
                }
            }
        }
    }

    /// Computes the block, and prefetches the weights of the `next`.
    ///
    /// # Safety
    ///
    /// No other thread computes these elements of `Y`.
    pub(super) unsafe fn compute(&self, next: Option<&Block<'_>>, scratch: &mut [Words]) {
        let (Product { x, ref w, .. }, rows) = (self.product, self.rows.len());
        let mut buffers = self.buffers(scratch);
        self.start_sums(buffers.sums);
        self.load_scales(&mut buffers);

        let (k, per_word) = (w.k().next_multiple_of(PADDING), w.values.code.per_word());
        let (x_scales_stride, longest_segment) = match x.code.is_fp8() {
            true => (w.k().div_ceil(SCALE_BLOCK), SCALE_BLOCK),
            false => (0, DEPTH),
        };
        let x_scales = x.scales[self.rows.start * x_scales_stride..].as_ptr();
        let (stretches, strips) = (k.div_ceil(DEPTH), Strips::new(w, rows));
        let paces = strips.paces(w);
        let x_at = |stretch| buffers.x[stretch * rows * self.product.row_room()..].as_ptr().cast();
        let mut prefetch = self.prefetch_before(next);

        for (stretch, start) in (0..k).step_by(DEPTH).enumerate() {
            let end = k.min(start + DEPTH);
            // After the last stretch, the next block probably has the same rows.
            let following = if end < k { stretch + 1 } else { 0 };
            if w.values.order == Order::ColumnMajor {
                prefetch = if end < k { self.prefetch(end) } else { self.prefetch_before(next) };
            }
            self.prefetch_edges(next, stretch, stretches);
            for (index, panel) in self.panels.clone().enumerate() {
                prefetch.pace = paces[0];
                let words = (panel, start / per_word..end / per_word);
                let stored = w.values.read(words, w.kernel, buffers.stored, &mut prefetch);
                let table = |table: &[Words]| table.as_ptr().wrapping_add(index * w.scales.columns);
                let is_last = panel + 1 == self.panels.end;
                let strip = Strip {
                    x: x_at(stretch),
                    next_x: x_at(if is_last { following } else { stretch }),
                    x_scales,
                    x_scales_stride,
                    w: stored.as_ptr(),
                    widened: buffers.widened.as_mut_ptr(),
                    scales: if w.scales.columns > 0 { table(buffers.scales) } else { &ONES },
                    zero_points: table(buffers.zero_points),
                    group_shift: w.group_shift,
                    start,
                    end,
                    segment: longest_segment.min(1 << w.group_shift),
                    column: 0,
                    repeats: 1,
                    sums: buffers.sums[index * rows..].as_mut_ptr(),
                };
                prefetch.pace = paces[1];
                // SAFETY: the strip's buffers were cut to the block's sizes above, and the scales of
                // `X` were checked with its rows.
                unsafe { strips.multiply(strip, self.columns(panel).len(), &mut prefetch) };
            }
        }

        for (panel, sums) in self.panels.clone().zip(buffers.sums.chunks(rows)) {
            // SAFETY: these elements lie in the caller's block.
            unsafe { self.product.y.store(self.rows.start, self.columns(panel), w.n(), sums) };
        }
    }

    /// The columns of `Y` that a panel gives.
    fn columns(&self, panel: usize) -> Range<usize> {
        panel * PANEL..self.product.w.n().min((panel + 1) * PANEL)
    }

    /// Sets every sum to its column's bias.
    fn start_sums(&self, sums: &mut [Words]) {
        for (panel, sums) in self.panels.clone().zip(sums.chunks_mut(self.rows.len())) {
            let mut first = Words::zeroed();
            if let Some(bias) = self.product.bias {
                let numbers = &bias.row(0, self.product.w.n())[bias.code.bytes(panel * PANEL)..];
                convert::widen(bias.code, numbers, 1.0, cast_slice_mut(&mut first.0));
            }
            sums.fill(first);
        }
    }

    /// Puts the panels' scales and zero points in the form that kernels read.
    fn load_scales(&self, buffers: &mut Buffers<'_>) {
        let w = &self.product.w;
        let mut load = |plane: &Plane<'_>, tables: &mut [Words]| {
            for (panel, table) in self.panels.clone().zip(tables.chunks_mut(plane.columns)) {
                for (chunk, table) in table.chunks_mut(DEPTH).enumerate() {
                    let first = chunk * DEPTH / plane.code.per_word();
                    let words = (panel, first..first + table.len().div_ceil(plane.code.per_word()));
                    let words = plane.read(words, w.kernel, buffers.stored, &mut Prefetch::idle());
                    convert::spread(plane.code, words, table);
                }
            }
        };
        if w.k() == 0 || w.scales.columns == 0 {
            return;
        }
        load(&w.scales, buffers.scales);
        match w.zero_points.columns {
            0 => buffers.zero_points.fill(Words::splat(u32::from_ne_bytes([MIDDLE; 4]))),
            _ => load(&w.zero_points, buffers.zero_points),
        }
    }

    /// Asks for one of `parts` equal parts of the small things that will be needed when this block
    /// ends: its elements of `Y`, and the scales and zero points of the `next`.
    fn prefetch_edges(&self, next: Option<&Block<'_>>, part: usize, parts: usize) {
        let n = self.product.w.n();
        let row = |part: usize| self.rows.start + self.rows.len() * part / parts;
        let columns = self.panels.start * PANEL..n.min(self.panels.end * PANEL);
        self.product.y.prefetch(row(part)..row(part + 1), columns, n);
        if let Some(Block { product: Product { w, .. }, panels, .. }) = next {
            let tables = [&w.scales, &w.zero_points].into_iter().filter(|table| table.columns > 0);
            tables.for_each(|table| table.prefetch_part(panels, part, parts));
        }
    }

    /// The cursor to tick while the block is computed, or if it is column-major its last stretch.
    fn prefetch_before(&self, next: Option<&Block<'_>>) -> Prefetch {
        if let Some(present) = self.packed() {
            return Prefetch::ahead(present, next.and_then(Block::packed).unwrap_or(present));
        }
        next.map_or(Prefetch::idle(), |next| next.prefetch(0))
    }

    /// The block's weights, if they are packed.
    fn packed(&self) -> Option<&[u8]> {
        let values = &self.product.w.values;
        (values.order == Order::Packed).then(|| values.panels(&self.panels))
    }

    fn prefetch(&self, start: usize) -> Prefetch {
        self.product.w.values.prefetch(&self.panels, start)
    }
}
