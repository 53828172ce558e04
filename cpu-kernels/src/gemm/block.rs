//! One thread's work on a *block* of `Y`: some rows by a few [panels](super::panel) of `W`.
//!
//! The rows of `X` are first converted to the kernel's operands, and serve all blocks beside this
//! one. Then `k` is taken a *stretch* at a time, and for each panel:
//!
//! 1. The stretch is transposed into the first-level cache, unless the weights are packed.
//! 2. A few rows multiply it *directly*, widening the weights in registers. For more rows it is
//!    widened once, still within that cache, and each *strip* of rows multiplies that.
//!
//! Meanwhile the next block's weights are [prefetched](super::prefetch), so `W` leaves memory once.

use std::ops::Range;
use std::ptr;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::code::{Code, MIDDLE};
use super::convert;
use super::kernel::{Strip, TURN};
use super::panel::{DEPTH, PADDING, PANEL, Words};
use super::prefetch::Prefetch;
use super::product::Product;
use super::weights::{Order, Plane};
use crate::rows::SCALE_BLOCK;

/// The most panels in a block.
pub(super) const MOST_PANELS: usize = 8;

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
        let x_scales_stride = w.k().div_ceil(SCALE_BLOCK);
        let (x_scales, longest_segment) = match x.code {
            Code::E4m3 => (x.scales[self.rows.start * x_scales_stride..].as_ptr(), SCALE_BLOCK),
            _ => (ptr::null(), DEPTH),
        };
        let (stretches, paces) = (k.div_ceil(DEPTH), self.paces());
        let upcoming = || next.map_or(Prefetch::idle(), |next| next.prefetch(0));
        let mut prefetch = upcoming();

        for (stretch, start) in (0..k).step_by(DEPTH).enumerate() {
            let end = k.min(start + DEPTH);
            if w.values.order == Order::ColumnMajor {
                prefetch = if end < k { self.prefetch(end) } else { upcoming() };
            }
            if let Some(Block { product: Product { w, .. }, panels, .. }) = next {
                let tables = [&w.scales, &w.zero_points].into_iter().filter(|t| t.columns > 0);
                tables.for_each(|table| table.prefetch_part(panels, stretch, stretches));
            }
            for (index, panel) in self.panels.clone().enumerate() {
                prefetch.pace = paces[0];
                let words = (panel, start / per_word..end / per_word);
                let stored = w.values.read(words, w.kernel, buffers.stored, &mut prefetch);
                let table = |table: &[Words]| table.as_ptr().wrapping_add(index * w.scales.columns);
                let strip = Strip {
                    x: buffers.x[stretch * rows * self.product.row_room()..].as_ptr().cast(),
                    x_scales,
                    x_scales_stride,
                    w: stored.as_ptr(),
                    scales: if w.scales.columns > 0 { table(buffers.scales) } else { &ONES },
                    zero_points: table(buffers.zero_points),
                    group_shift: w.group_shift,
                    start,
                    end,
                    segment: longest_segment.min(1 << w.group_shift),
                    column: 0,
                    sums: buffers.sums[index * rows..].as_mut_ptr(),
                };
                prefetch.pace = paces[1];
                // SAFETY: the strip's buffers were cut to the block's sizes above, and the scales of
                // `X` were checked with its rows.
                unsafe {
                    self.multiply(strip, self.columns(panel).len(), buffers.widened, &mut prefetch)
                };
            }
        }

        for (panel, sums) in self.panels.clone().zip(buffers.sums.chunks(rows)) {
            let columns = self.columns(panel);
            for (row, sums) in self.rows.clone().zip(sums) {
                let sums = &cast_slice(&sums.0)[..columns.len()];
                // SAFETY: these elements lie in the caller's block.
                unsafe { self.product.y.store(row * w.n() + columns.start, sums) };
            }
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

    fn prefetch(&self, start: usize) -> Prefetch {
        self.product.w.values.prefetch(&self.panels, start)
    }

    /// Whether there are so few rows that widening the weights beforehand would not pay.
    fn is_direct(&self) -> bool {
        self.rows.len() <= 4
    }

    /// The paces of prefetching while a stretch is transposed, and while it is multiplied. Between
    /// them they fetch as many bytes as the stretch has, at about one rate.
    fn paces(&self) -> [usize; 2] {
        /// What each of the cursor's two streams has to fetch for one `Words` of weights.
        const DUE: usize = size_of::<Words>() / 2;
        let (w, rows) = (&self.product.w, self.rows.len());
        let operands = w.values.code.per_word() / w.kernel.operand.per_word();
        let passes = PANEL / w.kernel.columns;
        // Transposing a word takes about as long as four multiply-adds across a tile.
        let transposing = match w.values.order {
            Order::Packed => 0,
            _ => DUE * 4 / (4 + operands * passes * rows),
        };
        // The ticks for a turn's worth of words.
        let ticks = match self.is_direct() {
            true => TURN * PANEL / w.kernel.decoder(w.values.code).direct[rows - 1].1,
            false => passes * (TURN + operands * rows.div_ceil(w.kernel.widened.len())),
        };
        [transposing, ((DUE - transposing) * TURN).div_ceil(ticks)]
    }

    /// Multiplies all the block's rows by the first `columns` of the strip's panel.
    ///
    /// # Safety
    ///
    /// The strip's pointers are valid for those rows.
    unsafe fn multiply(
        &self,
        mut strip: Strip,
        columns: usize,
        widened: &mut [Words; DEPTH],
        prefetch: &mut Prefetch,
    ) {
        let (w, rows) = (&self.product.w, self.rows.len());
        let (kernel, decoder) = (w.kernel, w.kernel.decoder(w.values.code));
        if self.is_direct() {
            let (multiply, width) = decoder.direct[rows - 1];
            while strip.column < columns {
                // SAFETY: the processor has the kernel's instructions, and the caller vouches for
                // the strip.
                unsafe { multiply(&strip, prefetch) };
                strip.column += width;
            }
            return;
        }
        // The strips' heights differ by one at most, since a short one leaves the processor idle.
        let strips = rows.div_ceil(kernel.widened.len());
        let (height, taller) = (rows / strips, rows % strips);
        let is_widened = w.values.code == kernel.operand && kernel.columns == PANEL;
        while strip.column < columns {
            let mut next = strip;
            if !is_widened {
                // SAFETY: as above, and a tile is no wider than a panel, so its operands fit.
                unsafe { (decoder.widen)(&strip, widened.as_mut_ptr(), prefetch) };
                next.w = widened.as_ptr();
            }
            for height in (0..strips).map(|index| height + usize::from(index < taller)) {
                // SAFETY: as above. The heights add up to the block's rows.
                unsafe { kernel.widened[height - 1](&next, prefetch) };
                next.x = next.x.wrapping_add(height * self.product.row_room() * PANEL);
                next.sums = next.sums.wrapping_add(height);
                if !next.x_scales.is_null() {
                    next.x_scales = next.x_scales.wrapping_add(height * next.x_scales_stride);
                }
            }
            strip.column += kernel.columns;
        }
    }
}
