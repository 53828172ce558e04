//! The few operations that the GEMM needs of an instruction set, and their portable implementation.
//!
//! Vectors run along `k`, the direction in which both `X` and `W` lie in memory, so nothing is
//! ever transposed. The unit of work is a [`Line`] of either, whatever its element type.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast};
use wide::{f32x4, i32x4};

use crate::{DType, Float};

/// The bytes in a [`Line`].
pub(super) const LINE: usize = 64;

/// A cache line's worth of consecutive elements of a row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line(pub(super) [u8; LINE]);

impl Line {
    /// The first line of `bytes`, filled up with zeros.
    #[inline(always)]
    pub(super) fn padded(bytes: &[u8]) -> Self {
        if let Some(whole) = bytes.first_chunk() {
            return Self(*whole);
        }
        let mut line = Self::zeroed();
        line.0[..bytes.len()].copy_from_slice(bytes);
        line
    }
}

/// A way to multiply rows of one element type. Its methods may be called only on a processor that
/// has the instructions which they use.
pub(super) trait Simd {
    type Element: Float;
    /// A register, of operands or of `f32` sums.
    type Vector: Pod;
    /// Four sums for each of the [`Self::ROWS`].
    type Totals: Pod;

    /// The rows of `X` that share a vector, each in its own run of lanes.
    const ROWS: usize = size_of::<Self::Totals>() / size_of::<[f32; 4]>();

    /// The vectors that a line becomes.
    const PARTS: usize;

    /// One of the parts of the line at `line`, which need not be aligned, in every row's lanes.
    /// Elements may be dealt to parts and lanes in any order, since both operands are loaded alike.
    unsafe fn load(line: *const u8, part: usize) -> Self::Vector;

    /// Adds the products of `x` and `w` to `sums`.
    unsafe fn multiply_add(x: Self::Vector, w: Self::Vector, sums: Self::Vector) -> Self::Vector;

    /// For each row, the total of its lanes in each vector. All are added in the same order.
    unsafe fn totals(sums: [Self::Vector; 4]) -> Self::Totals;
}

/// The odd `bf16` of a pair is an `f32` once the even one is masked off. The even one takes a
/// shift.
pub(super) const ODD: i32 = -1 << 16;

/// The vectors that every processor of the target has: SSE2, NEON, or none.
pub(super) struct Portable<T>(PhantomData<T>);

impl<T: Float> Simd for Portable<T> {
    type Element = T;
    type Vector = f32x4;
    type Totals = [f32; 4];

    const PARTS: usize = LINE / size_of::<[T; 4]>();

    #[inline(always)]
    unsafe fn load(line: *const u8, part: usize) -> f32x4 {
        // SAFETY: the caller gives a whole line, and each part is within it.
        unsafe {
            if T::DTYPE == DType::Bf16 {
                let pairs = line.cast::<i32x4>().add(part / 2).read_unaligned();
                return cast(match part % 2 {
                    0 => pairs << 16i32,
                    _ => pairs & i32x4::splat(ODD),
                });
            }
            line.cast::<[T; 4]>().add(part).read_unaligned().map(T::to_f32).into()
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(x: f32x4, w: f32x4, sums: f32x4) -> f32x4 {
        x.mul_add(w, sums)
    }

    #[inline(always)]
    unsafe fn totals(sums: [f32x4; 4]) -> [f32; 4] {
        let [a, b, c, d] = f32x4::transpose(sums);
        ((a + c) + (b + d)).into()
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
