//! The few operations that the GEMM needs of an instruction set.

use bytemuck::Pod;

use crate::gemm::code::Code;

/// The vectors of an instruction set, whose lanes have 32 bits. Its methods may be called only on a
/// processor that has the instructions which they use.
pub(super) trait Simd {
    /// A register: of stored words, of operands, or of `f32` sums.
    type Vector: Pod;

    const LANES: usize = size_of::<Self::Vector>() / size_of::<u32>();

    /// What a lane of an operand holds: one `f32`, or a pair of `bf16`.
    const OPERAND: Code = Code::F32;

    unsafe fn splat(word: u32) -> Self::Vector;

    /// The operand numbered `index` of those that each lane's word holds. It is exact, but for the
    /// factor that [`gain`](Self::gain) makes up for. Each byte of a lane of `zero_points` is that
    /// lane's zero point, which only [`Code::U4`] has.
    unsafe fn widen(
        code: Code,
        words: Self::Vector,
        index: usize,
        zero_points: Self::Vector,
    ) -> Self::Vector;

    /// The power of two by which `X` must be multiplied, where [`widen`](Self::widen) saves
    /// instructions by giving weights that are too large or too small.
    fn gain(_: Code) -> f32 {
        1.0
    }

    /// `a × b + c` in `f32`.
    unsafe fn multiply_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// Adds the products of the operands `x` and `w` to `sums`.
    #[inline(always)]
    unsafe fn dot(x: Self::Vector, w: Self::Vector, sums: Self::Vector) -> Self::Vector {
        // SAFETY: the caller's promise.
        unsafe { Self::multiply_add(x, w, sums) }
    }

    /// Has the compiler finish `sums` here, in a register. Left to itself it does a whole turn's loads
    /// first, and spills them to make room.
    #[inline(always)]
    unsafe fn settle(sums: Self::Vector) -> Self::Vector {
        sums
    }
}

/// Vectors in which words are transposed. As for [`Simd`], the processor must have them.
pub(super) trait Transpose {
    /// An array of some rows' first words, then their second words, and so on.
    type Tile: Pod;

    /// The rows in a tile.
    const ROWS: usize;

    /// The words that a tile has of each row.
    const WORDS: usize = size_of::<Self::Tile>() / size_of::<u32>() / Self::ROWS;

    /// Reads a tile from rows that are `stride` bytes apart, and need not be aligned.
    unsafe fn transpose(rows: *const u8, stride: usize) -> Self::Tile;
}

/// The second `bf16` of a word is an `f32` once the first is masked off. The first takes a shift.
pub(super) const HIGH_HALF: i32 = -1 << 16;

/// A constant array with `$value` for each `$index`, for an instruction that looks values up.
#[cfg(target_arch = "x86_64")]
macro_rules! table {
    ($length:literal, $index:ident => $value:expr) => {{
        let (mut table, mut $index) = ([0; $length], 0);
        while $index < $length {
            table[$index] = $value;
            $index += 1;
        }
        table
    }};
}

#[cfg(target_arch = "x86_64")]
pub(super) use table;
