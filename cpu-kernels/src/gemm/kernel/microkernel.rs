//! The inner loops, written once over [`Simd`] and inlined into each instruction set's kernel.
//!
//! A *tile* is `HEIGHT` rows by `WIDTH` vectors of sums, in registers. Each lane is one element of
//! `Y`, and adds its products in the order of `k`. At the end of a *segment* of `k`, over which the
//! scales do not change, the tile is scaled and added to the sums in memory. So the order of a sum
//! depends only on the segments: not on the tile's size, nor on when the weights were widened.

use std::hint::black_box;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::{Zeroable, bytes_of, cast_slice};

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
    /// The same for the strip that comes next. They are prefetched, since they are seldom in the
    /// first-level cache.
    pub(in crate::gemm) next_x: *const u32,
    /// The scales of the first row of `X`, one for each [`SCALE_BLOCK`] of `k`.
    pub(in crate::gemm) x_scales: *const f32,
    /// The scales in a row of `X`, which may be none.
    pub(in crate::gemm) x_scales_stride: usize,
    /// The panel's words for this stretch.
    pub(in crate::gemm) w: *const Words,
    /// The same as operands, for [`WIDTH`] vectors of columns.
    pub(in crate::gemm) widened: *mut Words,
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
    /// How many such strips follow one another. Only widened weights take more than one at a call.
    pub(in crate::gemm) repeats: usize,
    /// Where the products are added: a `Words` of `f32` for each row of `X`.
    pub(in crate::gemm) sums: *mut Words,
}

impl Strip {
    /// The same strip, `rows` further down, where `X` has operands of the code `operand`.
    #[inline(always)]
    pub(in crate::gemm) fn below(&self, rows: usize, operand: Code) -> Self {
        Self {
            x: self.x.wrapping_add(rows * DEPTH / operand.per_word()),
            x_scales: self.x_scales.wrapping_add(rows * self.x_scales_stride),
            sums: self.sums.wrapping_add(rows),
            ..*self
        }
    }

    /// The part of `table` that applies to the strip's columns at `position` in `k`.
    #[inline(always)]
    fn entry<S: Simd>(&self, table: *const Words, position: usize) -> *const [S::Vector; WIDTH] {
        let words = table.wrapping_add(position >> self.group_shift);
        words.cast::<u32>().wrapping_add(self.column).cast()
    }
}

/// The vectors across a tile, unless it has only one or two rows.
pub(super) const WIDTH: usize = 2;

/// Where a strip's weights come from. It is a type, so that each loop is compiled without the others.
pub(super) trait Source {
    /// The code of the panel's words, which the strip widens in registers. `None` if it reads the
    /// operands that an earlier strip has kept.
    const STORED: Option<Code>;
    /// Whether the strip keeps what it has widened in `Strip::widened`, for the strips that follow.
    const KEEPS: bool;
}

/// `CODE` is an index into [`Code::OF_WEIGHTS`].
pub(super) struct Stored<const CODE: usize, const KEEPS: bool>;

impl<const CODE: usize, const KEEPS: bool> Source for Stored<CODE, KEEPS> {
    const STORED: Option<Code> = Some(Code::OF_WEIGHTS[CODE]);
    const KEEPS: bool = KEEPS;
}

struct Widened;

impl Source for Widened {
    const STORED: Option<Code> = None;
    const KEEPS: bool = false;
}

/// The code of the words that a strip reads.
const fn code<S: Simd, W: Source>() -> Code {
    if let Some(code) = W::STORED { code } else { S::OPERAND }
}

/// The operands in each of those words.
const fn operands<S: Simd, W: Source>() -> usize {
    code::<S, W>().per_word() / S::OPERAND.per_word()
}

/// Whether a strip of widened weights ticks the cursor for each word, and not only for each turn.
/// A tile as wide as a panel may be the only strip to read it, and then has all of it to prefetch.
pub(super) const fn ticks_each_word<S: Simd>() -> bool {
    WIDTH * S::LANES == PANEL
}

/// Adds the products of a strip of `HEIGHT` rows to its sums. Its tile is `PARTS` times [`WIDTH`]
/// vectors wide.
///
/// # Safety
///
/// The processor has the instructions of `S`, and the strip's pointers are valid for its sizes.
#[inline(always)]
pub(super) unsafe fn multiply<S: Simd, W: Source, const HEIGHT: usize, const PARTS: usize>(
    strip: &Strip,
    cursor: &mut Prefetch,
) {
    let (mut w, w_stride) = match W::STORED {
        Some(_) => {
            (strip.w.cast::<u32>().wrapping_add(strip.column).cast(), PANEL / S::LANES / WIDTH)
        }
        None => (strip.widened.cast_const().cast::<[S::Vector; WIDTH]>(), 1),
    };
    let (code, operands) = const { (code::<S, W>(), operands::<S, W>()) };
    let words = TURN.div_ceil(operands);
    // The strip that follows one which keeps its weights is usually half as tall again.
    let ahead =
        words * operands * size_of::<u32>() * if W::KEEPS { HEIGHT * 3 / 2 } else { HEIGHT };
    let (mut x, mut next_x, mut kept) = (strip.x, strip.next_x.addr(), strip.widened.cast());
    let (mut position, mut prefetch) = (strip.start, *cursor);

    while position < strip.end {
        let (start, end) = (position, strip.end.min(position + strip.segment));
        let zero_points = strip.entry::<S>(strip.zero_points, start);
        let mut tile = [[[S::Vector::zeroed(); WIDTH]; HEIGHT]; PARTS];
        loop {
            (0..ahead.div_ceil(64)).for_each(|line| prefetch::line(next_x.wrapping_add(64 * line)));
            for word in 0..words {
                if word == 0 || W::STORED.is_some() || ticks_each_word::<S>() {
                    prefetch.tick();
                }
                // SAFETY: the caller vouches for the instructions, and for the stretch of each
                // operand. A turn of the loop takes at most 8 numbers, so it stays within that.
                unsafe {
                    add_word::<S, W, HEIGHT>(x, w, zero_points, kept, &mut tile[0]);
                    if let [_, second] = &mut tile[..] {
                        add_word::<S, W, HEIGHT>(
                            x,
                            w.add(1),
                            zero_points.wrapping_add(1),
                            kept,
                            second,
                        );
                    }
                }
                (x, kept) = (x.wrapping_add(operands), kept.wrapping_add(operands));
                w = w.wrapping_add(w_stride);
            }
            (position, next_x) = (position + words * code.per_word(), next_x.wrapping_add(ahead));
            if position >= end {
                break;
            }
        }
        for (part, tile) in tile.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { add_to_sums::<S, HEIGHT>(strip, start, part, tile) };
        }
    }
    *cursor = prefetch;
}

/// Like [`multiply`] by widened weights, for each of the strip's repeats.
///
/// # Safety
///
/// As for [`multiply`].
#[inline(always)]
pub(super) unsafe fn repeat<S: Simd, const HEIGHT: usize>(first: &Strip, cursor: &mut Prefetch) {
    let mut strip = *first;
    for left in (0..first.repeats).rev() {
        let below = strip.below(HEIGHT, S::OPERAND);
        strip.next_x = if left > 0 { below.x } else { first.next_x };
        // SAFETY: the caller's promise.
        unsafe { multiply::<S, Widened, HEIGHT, 1>(&strip, cursor) };
        strip = below;
    }
}

/// Adds the products of one word of each of a tile's columns.
///
/// # Safety
///
/// The processor has the instructions of `S`, and the pointers that `W` uses are valid for that word.
#[inline(always)]
unsafe fn add_word<S: Simd, W: Source, const HEIGHT: usize>(
    x: *const u32,
    w: *const [S::Vector; WIDTH],
    zero_points: *const [S::Vector; WIDTH],
    kept: *mut [S::Vector; WIDTH],
    tile: &mut [[S::Vector; WIDTH]; HEIGHT],
) {
    let code = const { code::<S, W>() };
    // SAFETY: the caller's promise.
    unsafe {
        let stored = w.read();
        let zero_points = if code == Code::U4 { zero_points.read() } else { stored };
        // It is unrolled by hand, because the widening is cheap only where `index` is a constant.
        macro_rules! add_operands {
            ($($index:literal)*) => {$(if const { $index < operands::<S, W>() } {
                let weights = [
                    S::widen(code, stored[0], $index, zero_points[0]),
                    S::widen(code, stored[1], $index, zero_points[1]),
                ];
                if W::KEEPS {
                    kept.add($index).write(weights);
                }
                add_operand::<S, HEIGHT>(x.add($index), weights, tile);
            })*};
        }
        add_operands!(0 1 2 3 4 5 6 7);
    }
}

/// Adds the products of one operand of each row of `X` with `weights`.
///
/// # Safety
///
/// The processor has the instructions of `S`, and `x` has `HEIGHT` rows.
#[inline(always)]
unsafe fn add_operand<S: Simd, const HEIGHT: usize>(
    x: *const u32,
    weights: [S::Vector; WIDTH],
    tile: &mut [[S::Vector; WIDTH]; HEIGHT],
) {
    for (row, sums) in tile.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            let x = S::splat(*x.add(row * DEPTH / S::OPERAND.per_word()));
            let added = [S::dot(x, weights[0], sums[0]), S::dot(x, weights[1], sums[1])];
            *sums = [S::settle(added[0]), S::settle(added[1])];
        }
    }
}

/// Scales one `part` of the tile of the segment at `position`, and adds it to the strip's sums.
///
/// # Safety
///
/// As for [`multiply`].
#[inline(always)]
unsafe fn add_to_sums<S: Simd, const HEIGHT: usize>(
    strip: &Strip,
    position: usize,
    part: usize,
    mut tile: [[S::Vector; WIDTH]; HEIGHT],
) {
    // SAFETY: the caller's promise.
    unsafe {
        if strip.x_scales_stride > 0 {
            let mut scale = strip.x_scales.add(position / SCALE_BLOCK);
            for products in &mut tile {
                let (factor, zero) = (S::splat((*scale).to_bits()), S::splat((-0f32).to_bits()));
                for product in products {
                    *product = S::multiply_add(*product, factor, zero);
                }
                scale = scale.wrapping_add(strip.x_scales_stride);
            }
        }
        // Without the fence, the compiler keeps the sums in registers from segment to segment, and
        // spills them to make room.
        compiler_fence(Ordering::SeqCst);
        let scales = strip.entry::<S>(strip.scales, position).add(part).read();
        let sums = strip.sums.cast::<u32>().add(strip.column + part * WIDTH * S::LANES);
        for (row, products) in tile.into_iter().enumerate() {
            for vector in 0..WIDTH {
                let sum = sums.add(row * PANEL).cast::<S::Vector>().add(vector);
                *sum = S::multiply_add(products[vector], scales[vector], *sum);
            }
        }
    }
}

/// Fills `panel`, whose length is a multiple of [`Transpose::WORDS`], with words from [`PANEL`]
/// rows. It ticks the cursor once for each of its `Words`.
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
    let (mut prefetch, passes) = (*cursor, PANEL / S::ROWS);
    // Only a tile's rows are read at a time. With a stride that is a large power of two, more
    // would evict each other from the first-level cache.
    for first in (0..PANEL).step_by(S::ROWS) {
        for (index, part) in panel.chunks_exact_mut(S::WORDS).enumerate() {
            if index % passes.div_ceil(S::WORDS) == 0 {
                (0..S::WORDS.div_ceil(passes)).for_each(|_| prefetch.tick());
            }
            let offset = first * stride + index * S::WORDS * size_of::<u32>();
            // SAFETY: the caller's promise.
            let tile = unsafe { S::transpose(rows.add(offset), stride) };
            let transposed = cast_slice(bytes_of(&tile)).chunks_exact(S::ROWS);
            for (words, transposed) in part.iter_mut().zip(transposed) {
                words.0[first..][..S::ROWS].copy_from_slice(transposed);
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
