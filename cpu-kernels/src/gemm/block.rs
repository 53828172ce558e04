//! One thread's work on a rectangle of `Y`, cut to fit the caches.
//!
//! The rectangle's rows of `X` are packed into *strips* as tall as a tile. `W` is taken a *block*
//! at a time: some panels, over a stretch of `k`. Each strip in turn multiplies the block, which
//! stays in the second-level cache, and meanwhile the next block is prefetched at an even pace.
//! So `W` leaves memory once, and one strip is simply the case of streaming it.
//!
//! Stretches depend only on `k` and the kernel, so the order of a sum depends on nothing else.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Zeroable, cast_slice};

use super::Kernel;
use super::microkernel::{BLOCK_WIDTH, Strides, Strip};
use super::scratch::Scratch;
use super::simd::{LINE, Line};
use super::weights::{Format, Matrix};
use crate::Float;

/// A checked multiplication `Y = X · Wᵀ`, with its types erased so that the loops are compiled
/// once, in this crate.
pub(super) struct Product<'a> {
    pub(super) m: usize,
    x: &'a [u8],
    w: Matrix<'a>,
    y: *mut (),
    /// Rounds sums to the type of `Y`, and writes them from an index on.
    store: unsafe fn(&[f32], *mut (), usize),
    output: PhantomData<&'a mut [u8]>,
}

// SAFETY: `y` stands for a `&mut [impl Float]`.
unsafe impl Send for Product<'_> {}
// SAFETY: only `compute` touches `y`, and its callers keep to rectangles of their own.
unsafe impl Sync for Product<'_> {}

impl fmt::Debug for Product<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Product").field("m", &self.m).field("w", self.format()).finish()
    }
}

impl<'a> Product<'a> {
    pub(super) fn new<T: Float, Y: Float>(
        m: usize,
        x: &'a [T],
        w: Matrix<'a>,
        y: &'a mut [Y],
    ) -> Self {
        unsafe fn store<Y: Float>(sums: &[f32], y: *mut (), index: usize) {
            for (i, &sum) in sums.iter().enumerate() {
                // SAFETY: the caller owns these elements.
                unsafe { y.cast::<Y>().add(index + i).write(Y::from_f32(sum)) };
            }
        }
        assert!(x.len() == m * w.format.k && y.len() == m * w.format.n, "lengths were checked");
        let (x, y) = (cast_slice(x), y.as_mut_ptr().cast());
        Self { m, x, w, y, store: store::<Y>, output: PhantomData }
    }

    pub(super) fn format(&self) -> &Format {
        &self.w.format
    }

    /// The lines in a packed row of `X`.
    pub(super) fn packed_lines(&self) -> usize {
        self.format().lines() * self.format().kernel.growth
    }

    /// Cuts `rows` rows into strips of whole vectors, whose heights differ by one at most. So the
    /// last may reach past the rows.
    fn strips(&self, rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        let Kernel { rows: tallest, vector_rows, .. } = *self.format().kernel;
        let (strips, vectors) = (rows.div_ceil(tallest), rows.div_ceil(vector_rows));
        let (height, taller) = (vectors / strips, vectors % strips);
        let start = move |strip: usize| (strip * height + strip.min(taller)) * vector_rows;
        (0..strips).map(move |strip| start(strip)..start(strip + 1))
    }

    /// Packs some rows of `X`, at least one, into `scratch`, which has room for them.
    pub(super) fn pack(&self, rows: Range<usize>, scratch: &mut Scratch) {
        let (row_bytes, lines) = (self.format().row_bytes(), self.packed_lines());
        let room = rows.len().next_multiple_of(self.format().kernel.vector_rows);
        if scratch.x.len() < room * lines {
            scratch.x.resize(room * lines, Line::zeroed());
        }
        scratch.sums.resize(room, [0.0; BLOCK_WIDTH]);
        for strip in self.strips(rows.len()) {
            let height = strip.end.min(rows.len()) - strip.start;
            let x = &self.x[(rows.start + strip.start) * row_bytes..][..height * row_bytes];
            let packed = &mut scratch.x[strip.start * lines..strip.end * lines];
            self.format().kernel.pack_rows(x, height, packed);
        }
    }

    /// Computes a rectangle of `Y`.
    ///
    /// # Safety
    ///
    /// The rectangle lies within `Y`, starts at a panel, and is computed by no other thread.
    /// `scratch` was last packed with these rows.
    pub(super) unsafe fn compute(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        scratch: &mut Scratch,
    ) {
        let Format { n, packed, kernel, .. } = *self.format();
        let (lines, row_bytes) = (self.format().lines(), self.format().row_bytes());
        let (strides, readable) = if packed {
            let line = kernel.columns * LINE;
            (Strides { panel: lines * line, row: LINE, line }, lines * LINE)
        } else {
            (Strides { panel: kernel.columns * row_bytes, row: row_bytes, line: LINE }, row_bytes)
        };
        let offset = |column, line| column / kernel.columns * strides.panel + line * strides.line;

        let strips = self.strips(rows.len());
        let stretches = self.packed_lines().div_ceil(kernel.stretch);
        let stretch = lines.div_ceil(stretches.max(1));

        for column in columns.clone().step_by(BLOCK_WIDTH) {
            let columns = BLOCK_WIDTH.min(columns.end - column);
            scratch.sums.iter_mut().for_each(|sums| sums.fill(0.0));
            for line in (0..lines).step_by(stretch.max(1)) {
                let bytes = (stretch * LINE).min(readable - line * LINE);
                let here = offset(column, line);
                let is_last = line + stretch >= lines;
                let next = if is_last {
                    offset(column + BLOCK_WIDTH, 0)
                } else {
                    here + stretch * strides.line
                };
                // Each strip prefetches its share of the next block.
                let share = (stretch * strides.line).div_ceil(strips.len());
                let pace = share.div_ceil((bytes / LINE).max(1));
                for (index, strip) in strips.clone().enumerate() {
                    let x = strip.start * lines + line * strip.len();
                    let strip = Strip {
                        x: scratch.x[x * kernel.growth..].as_ptr(),
                        rows: strip.len(),
                        w: self.w.bytes[here..].as_ptr(),
                        strides,
                        columns,
                        lines: bytes / LINE,
                        tail: bytes % LINE,
                        ahead: next - here + index * share,
                        pace,
                        sums: scratch.sums[strip].as_mut_ptr(),
                    };
                    // SAFETY: the block lies within `W`, and the strip within the packed rows.
                    unsafe { kernel.multiply(&strip) };
                }
            }
            for (row, sums) in rows.clone().zip(&scratch.sums) {
                // SAFETY: these elements lie in the caller's rectangle.
                unsafe { (self.store)(&sums[..columns], self.y, row * n + column) };
            }
        }
    }
}
