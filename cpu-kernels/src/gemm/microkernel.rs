//! The inner loops, written once over [`Simd`] and inlined into each instruction set's kernel.
//!
//! A *tile* is `HEIGHT × COLUMNS` vectors of partial sums, each for [`Simd::ROWS`] elements of a
//! column of `Y`. Every element is summed in the same order wherever it lies in a tile, and
//! whatever the tile's size.

use std::array;
use std::hint::black_box;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::{Zeroable, bytes_of, cast_slice, cast_slice_mut};

use super::simd::{LINE, Line, Simd, prefetch};

/// The most columns that a strip multiplies at once. Two such blocks of `W` fit within a
/// second-level cache of 512 KiB.
pub(super) const BLOCK_WIDTH: usize = 48;

/// A few rows of `X` times some panels of `W`, over part of `k`.
pub(super) struct Strip {
    /// Rows of `X` from [`pack_rows`], at the first line to multiply.
    pub(super) x: *const Line,
    /// A multiple of [`Simd::ROWS`].
    pub(super) rows: usize,
    /// The first line to multiply of the first row of `W`.
    pub(super) w: *const u8,
    pub(super) strides: Strides,
    /// The rows of `W`.
    pub(super) columns: usize,
    /// The whole lines in each row, and the bytes that follow them.
    pub(super) lines: usize,
    pub(super) tail: usize,
    /// While a panel is multiplied, memory is prefetched from this far past it...
    pub(super) ahead: usize,
    /// ...advancing by this many bytes a line.
    pub(super) pace: usize,
    /// Where the products are added: a row for each row of `X`.
    pub(super) sums: *mut [f32; BLOCK_WIDTH],
}

/// Distances in `W`, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Strides {
    pub(super) panel: usize,
    /// Between rows of one panel.
    pub(super) row: usize,
    /// Between lines of one row.
    pub(super) line: usize,
}

/// Converts rows of `X` to vectors, in the order in which [`multiply`] reads them. Where the
/// rows do not fill the last vector its other lanes stay as they were, for sums that nobody reads.
///
/// # Safety
///
/// The processor has the instructions of `S`.
#[inline(always)]
pub(super) unsafe fn pack_rows<S: Simd>(x: &[u8], rows: usize, packed: &mut [Line]) {
    let row_bytes = x.len() / rows;
    let (piece, room) = (size_of::<S::Vector>() / S::ROWS, rows.next_multiple_of(S::ROWS));
    let steps = cast_slice_mut::<_, u8>(packed).chunks_exact_mut(S::PARTS * room * piece);
    for (step, start) in steps.zip((0..row_bytes).step_by(LINE)) {
        for row in 0..rows {
            let line = Line::padded(&x[row * row_bytes..][start..row_bytes]);
            for part in 0..S::PARTS {
                // SAFETY: the line is whole, and the caller vouches for the instructions.
                let vector = unsafe { S::load(line.0.as_ptr(), part) };
                step[(part * room + row) * piece..][..piece]
                    .copy_from_slice(&bytes_of(&vector)[..piece]);
            }
        }
    }
}

/// Adds the products of a strip of `HEIGHT` vectors to its sums.
///
/// # Safety
///
/// The processor has the instructions of `S`, the strip's pointers are valid for its sizes, and
/// its columns, in whole panels, fit in [`BLOCK_WIDTH`].
#[inline(always)]
pub(super) unsafe fn multiply<S: Simd, const HEIGHT: usize, const COLUMNS: usize>(strip: &Strip) {
    const { assert!(BLOCK_WIDTH.is_multiple_of(COLUMNS)) };
    let Strip { strides, columns, lines, tail, ahead, pace, .. } = *strip;
    for panel in 0..columns.div_ceil(COLUMNS) {
        let first = panel * COLUMNS;
        let mut w = [strip.w.wrapping_add(panel * strides.panel); COLUMNS];
        for (column, w) in w.iter_mut().enumerate() {
            // A short panel repeats its last row, into sums that nobody reads.
            *w = w.wrapping_add(column.min(columns - first - 1) * strides.row);
        }
        let mut tile = [[S::Vector::zeroed(); COLUMNS]; HEIGHT];
        let mut x = strip.x.cast::<S::Vector>();
        // SAFETY: the caller vouches for the instructions, and for `lines` lines and `tail` bytes
        // of each row. Packed rows of `X` end in a whole line.
        unsafe {
            for line in 0..lines {
                // Computed afresh, or the compiler keeps two running pointers for each row, and
                // spills them.
                let ahead = ahead + line * pace;
                for w in w {
                    prefetch(w.wrapping_add(ahead));
                }
                step::<S, HEIGHT, COLUMNS>(x, w, line * strides.line, &mut tile);
                x = x.add(S::PARTS * HEIGHT);
            }
            if tail > 0 {
                let mut padded = [Line::zeroed(); COLUMNS];
                for (w, padded) in w.iter_mut().zip(&mut padded) {
                    copy_tail(w.add(lines * strides.line), tail, padded);
                    *w = padded.0.as_ptr();
                }
                step::<S, HEIGHT, COLUMNS>(x, w, 0, &mut tile);
            }
            for (index, vectors) in tile.into_iter().enumerate() {
                add_totals::<S, COLUMNS>(vectors, strip.sums.add(index * S::ROWS), first);
            }
        }
    }
}

/// Adds the totals of one row of a tile to `sums`, from the column `first` on.
///
/// # Safety
///
/// The processor has the instructions of `S`, and `sums` has [`Simd::ROWS`] rows of those columns.
#[inline(always)]
unsafe fn add_totals<S: Simd, const COLUMNS: usize>(
    vectors: [S::Vector; COLUMNS],
    sums: *mut [f32; BLOCK_WIDTH],
    first: usize,
) {
    for start in (0..COLUMNS.div_ceil(4)).map(|index| 4 * index) {
        let four = array::from_fn(|index| vectors[(start + index).min(COLUMNS - 1)]);
        // SAFETY: the caller's promise.
        unsafe {
            let totals = [S::totals(four)];
            for (row, totals) in cast_slice::<_, [f32; 4]>(&totals).iter().enumerate() {
                let sums = sums.add(row).cast::<f32>().add(first + start);
                for (index, total) in totals.iter().enumerate().take(COLUMNS - start) {
                    *sums.add(index) += total;
                }
            }
        }
    }
}

/// Copies fewer bytes than a line, without the call to `memcpy` that would spill the tile.
///
/// # Safety
///
/// `length` is even and less than a line, and so many bytes can be read at `from`.
#[inline(always)]
unsafe fn copy_tail(from: *const u8, length: usize, to: &mut Line) {
    for size in [32, 16, 8, 4, 2] {
        if length & size != 0 {
            let done = length & !(2 * size - 1);
            // SAFETY: `done + size` is at most `length`.
            unsafe { from.add(done).copy_to_nonoverlapping(to.0.as_mut_ptr().add(done), size) };
        }
    }
}

/// Multiplies one line of each row of `X` by one line, at `offset`, of each row of `W`.
///
/// # Safety
///
/// The processor has the instructions of `S`, and all those lines can be read.
#[inline(always)]
unsafe fn step<S: Simd, const HEIGHT: usize, const COLUMNS: usize>(
    x: *const S::Vector,
    w: [*const u8; COLUMNS],
    offset: usize,
    tile: &mut [[S::Vector; COLUMNS]; HEIGHT],
) {
    // SAFETY: the caller's promise.
    unsafe {
        for part in 0..S::PARTS {
            // Without the fences, the compiler keeps one part's loads for the next, and spills sums
            // to make room.
            compiler_fence(Ordering::SeqCst);
            let mut weights = [S::Vector::zeroed(); COLUMNS];
            for (vector, w) in weights.iter_mut().zip(w) {
                *vector = S::load(w.add(offset), part);
            }
            for (row, sums) in tile.iter_mut().enumerate() {
                compiler_fence(Ordering::SeqCst);
                let x = x.add(part * HEIGHT + row).read();
                for (sum, w) in sums.iter_mut().zip(weights) {
                    *sum = S::multiply_add(x, w, *sum);
                }
            }
        }
    }
}

/// Does nothing but multiply and add in registers, and returns the operations done.
///
/// # Safety
///
/// The processor has the instructions of `S`.
#[inline(always)]
pub(super) unsafe fn spin<S: Simd, const CHAINS: usize>(rounds: u32) -> u64 {
    let x = black_box(S::Vector::zeroed());
    let mut sums = black_box([x; CHAINS]);
    // A chain runs through the sum, so that it needs one register, and through a factor, or a
    // product that is not fused would be hoisted.
    for _ in 0..rounds {
        for sum in &mut sums {
            // SAFETY: the caller's promise.
            *sum = unsafe { S::multiply_add(*sum, x, *sum) };
        }
    }
    // One at a time, since an array that escapes whole is kept in memory.
    for sum in sums {
        black_box(sum);
    }
    let products = S::ROWS * LINE / size_of::<S::Element>() / S::PARTS;
    u64::from(rounds) * (2 * products * CHAINS) as u64
}
