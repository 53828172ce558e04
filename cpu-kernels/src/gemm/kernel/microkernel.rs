//! The inner loops, written once over [`Simd`] and inlined into each instruction set's kernel.
//!
//! A *tile* is `HEIGHT` rows by `WIDTH` vectors of sums, in registers. Each lane is one element of
//! `Y`, and adds its products in the order of `k`. At the end of a *segment* of `k`, over which the
//! scales do not change, the tile is scaled and added to the sums in memory. So the order of a sum
//! depends only on the segments: not on the tile's size, nor on when the weights were widened.

use std::hint::black_box;

use bytemuck::Zeroable;

use super::simd::{Simd, Transpose};
use crate::gemm::code::Code;
use crate::gemm::panel::{DEPTH, PANEL, Words};
use crate::gemm::prefetch::{self, Prefetch};
use crate::rows::SCALE_BLOCK;

/// The operands in a turn of the innermost loop, unless a word holds more.
pub(in crate::gemm) const TURN: usize = 4;

/// A few rows of `X` times a panel of `W`, over one stretch of `k`.
#[derive(Clone, Copy)]
pub(in crate::gemm) struct Strip {
    /// The operands of `X`, with room for [`DEPTH`] numbers in each row.
    pub(in crate::gemm) x: *const u32,
    /// The scales of the first row of `X`, one for each [`SCALE_BLOCK`] of `k`. Null if it has none.
    pub(in crate::gemm) x_scales: *const f32,
    /// The scales in a row of `X`.
    pub(in crate::gemm) x_scales_stride: usize,
    /// The panel's words for this stretch.
    pub(in crate::gemm) w: *const Words,
    /// The panel's scales and zero points for all of `k`, one for each `1 << group_shift` of it.
    pub(in crate::gemm) scales: *const Words,
    pub(in crate::gemm) zero_points: *const Words,
    pub(in crate::gemm) group_shift: u32,
    /// Where the stretch lies in `k`, and the length of its segments. All are multiples of 8.
    pub(in crate::gemm) start: usize,
    pub(in crate::gemm) end: usize,
    pub(in crate::gemm) segment: usize,
    /// The first of the panel's columns that the call covers, a tile's width of them.
    pub(in crate::gemm) column: usize,
    /// Where the products are added: a `Words` of `f32` for each row of `X`.
    pub(in crate::gemm) sums: *mut Words,
}

impl Strip {
    /// The part of `table` that applies to the strip's columns at `position` in `k`.
    #[inline(always)]
    fn entry<S: Simd>(&self, table: *const Words, position: usize) -> *const S::Vector {
        let words = table.wrapping_add(position >> self.group_shift);
        words.cast::<u32>().wrapping_add(self.column).cast()
    }

    /// The zero points at `position`, if `code` has any.
    ///
    /// # Safety
    ///
    /// The strip's zero points are valid there.
    #[inline(always)]
    unsafe fn zero_points<S: Simd>(&self, code: Code, position: usize, vector: usize) -> S::Vector {
        match code {
            // SAFETY: the caller's promise.
            Code::U4 => unsafe { *self.entry::<S>(self.zero_points, position).add(vector) },
            _ => Zeroable::zeroed(),
        }
    }
}

/// Adds the products of a strip of `HEIGHT` rows to its sums, widening weights of `code` in
/// registers. If `WIDENED`, `strip.w` is what [`widen`] made of them instead.
///
/// # Safety
///
/// The processor has the instructions of `S`, and the strip's pointers are valid for its sizes.
#[inline(always)]
pub(super) unsafe fn multiply<
    S: Simd,
    const HEIGHT: usize,
    const WIDTH: usize,
    const WIDENED: bool,
>(
    code: Code,
    strip: &Strip,
    cursor: &mut Prefetch,
) {
    let operands = code.per_word() / S::OPERAND.per_word();
    let (words, x_stride) = (TURN.div_ceil(operands), DEPTH / S::OPERAND.per_word());
    let (first, w_stride) = if WIDENED { (0, WIDTH) } else { (strip.column, PANEL / S::LANES) };
    let (mut x, mut position, mut prefetch) = (strip.x, strip.start, *cursor);
    // SAFETY: the caller's promise.
    unsafe {
        let mut w = strip.w.cast::<u32>().add(first).cast::<S::Vector>();
        let mut next_strip = x.addr() + HEIGHT * x_stride * size_of::<u32>();
        while position < strip.end {
            let (start, end) = (position, strip.end.min(position + strip.segment));
            let mut tile = [[S::Vector::zeroed(); WIDTH]; HEIGHT];
            loop {
                if WIDENED {
                    prefetch.tick();
                    let used = HEIGHT * TURN * size_of::<u32>();
                    (0..used.div_ceil(64)).for_each(|line| prefetch::line(next_strip + 64 * line));
                    next_strip += used;
                }
                for _ in 0..words {
                    if !WIDENED {
                        prefetch.tick();
                    }
                    let stored = w.cast::<[S::Vector; WIDTH]>().read();
                    for index in 0..operands {
                        let mut weights = stored;
                        for (vector, weights) in weights.iter_mut().enumerate() {
                            let zero_points = strip.zero_points::<S>(code, start, vector);
                            *weights = S::widen(code, *weights, index, zero_points);
                        }
                        step::<S, HEIGHT, WIDTH>(x.add(index), x_stride, weights, &mut tile);
                    }
                    (x, w) = (x.add(operands), w.wrapping_add(w_stride));
                }
                position += words * code.per_word();
                if position >= end {
                    break;
                }
            }
            add_to_sums::<S, HEIGHT, WIDTH>(strip, start, tile);
        }
    }
    *cursor = prefetch;
}

/// Adds the products of one operand of each row of `X` with `weights`.
///
/// # Safety
///
/// The processor has the instructions of `S`, and `x` has `HEIGHT` rows.
#[inline(always)]
unsafe fn step<S: Simd, const HEIGHT: usize, const WIDTH: usize>(
    x: *const u32,
    x_stride: usize,
    weights: [S::Vector; WIDTH],
    tile: &mut [[S::Vector; WIDTH]; HEIGHT],
) {
    for (row, sums) in tile.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            let x = S::splat(*x.add(row * x_stride));
            for (sum, weights) in sums.iter_mut().zip(weights) {
                *sum = S::dot(x, weights, *sum);
            }
        }
    }
}

/// Scales the `tile` of the segment at `position`, and adds it to the strip's sums.
///
/// # Safety
///
/// As for [`multiply`].
#[inline(always)]
unsafe fn add_to_sums<S: Simd, const HEIGHT: usize, const WIDTH: usize>(
    strip: &Strip,
    position: usize,
    mut tile: [[S::Vector; WIDTH]; HEIGHT],
) {
    // SAFETY: the caller's promise.
    unsafe {
        if !strip.x_scales.is_null() {
            let mut scale = strip.x_scales.add(position / SCALE_BLOCK);
            for products in &mut tile {
                let (factor, zero) = (S::splat((*scale).to_bits()), S::splat((-0f32).to_bits()));
                for product in products {
                    *product = S::multiply_add(*product, factor, zero);
                }
                scale = scale.wrapping_add(strip.x_scales_stride);
            }
        }
        let scales = strip.entry::<S>(strip.scales, position).cast::<[S::Vector; WIDTH]>().read();
        let sums = strip.sums.cast::<u32>().add(strip.column);
        for (row, products) in tile.into_iter().enumerate() {
            for vector in 0..WIDTH {
                let sum = sums.add(row * PANEL).cast::<S::Vector>().add(vector);
                *sum = S::multiply_add(products[vector], scales[vector], *sum);
            }
        }
    }
}

/// Widens the weights of a strip's columns once, for the many strips that will multiply them.
///
/// # Safety
///
/// As for [`multiply`], and `widened` has room for `WIDTH` vectors of each operand of the stretch.
#[inline(always)]
pub(super) unsafe fn widen<S: Simd, const WIDTH: usize>(
    code: Code,
    strip: &Strip,
    widened: *mut Words,
    cursor: &mut Prefetch,
) {
    let operands = code.per_word() / S::OPERAND.per_word();
    let (strip, mut prefetch) = (*strip, *cursor);
    let (mut w, mut widened) = (strip.w, widened.cast::<S::Vector>());
    // SAFETY: the caller's promise.
    unsafe {
        for position in (strip.start..strip.end).step_by(code.per_word()) {
            prefetch.tick();
            for vector in 0..WIDTH {
                let words = *w.cast::<u32>().add(strip.column).cast::<S::Vector>().add(vector);
                let zero_points = strip.zero_points::<S>(code, position, vector);
                for index in 0..operands {
                    *widened.add(index * WIDTH + vector) =
                        S::widen(code, words, index, zero_points);
                }
            }
            (w, widened) = (w.add(1), widened.add(operands * WIDTH));
        }
    }
    *cursor = prefetch;
}

/// Fills `panel`, whose length is a multiple of four, with words from [`PANEL`] rows.
///
/// # Safety
///
/// The processor has the instructions of `S`, and so many words can be read from each row.
#[inline(always)]
pub(super) unsafe fn transpose<S: Transpose>(
    rows: *const u8,
    stride: usize,
    panel: &mut [Words],
    cursor: &mut Prefetch,
) {
    let mut prefetch = *cursor;
    // Only a vector's rows are read at a time. With a stride that is a large power of two, more
    // would evict each other from the first-level cache.
    for vector in 0..PANEL / S::LANES {
        for (index, four) in panel.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            if S::LANES >= 8 || index % 2 == 0 {
                prefetch.tick();
            }
            // SAFETY: the caller's promise. `Words` is aligned for any vector.
            unsafe {
                let rows = rows.add(vector * S::LANES * stride + index * size_of::<[u32; 4]>());
                for (words, transposed) in four.iter_mut().zip(S::transpose(rows, stride)) {
                    *words.0.as_mut_ptr().cast::<S::Vector>().add(vector) = transposed;
                }
            }
        }
    }
    *cursor = prefetch;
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
            *sum = unsafe { S::dot(*sum, x, *sum) };
        }
    }
    // One at a time, since an array that escapes whole is kept in memory.
    for sum in sums {
        black_box(sum);
    }
    u64::from(rounds) * (2 * S::LANES * S::OPERAND.per_word() * CHAINS) as u64
}
