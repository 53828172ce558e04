//! Inputs that depend on rank and index, and whose reductions are exact in every type and order.

use tenon::{Element, Op, bf16, f16};

/// An element type that the benchmark can fill and check.
pub(super) trait Number: Element + PartialEq {
    /// Rounds a float to the nearest, and an integer towards zero.
    fn from_f64(value: f64) -> Self;
}

macro_rules! numbers {
    ($($cast:ty)*; $($half:ty)*) => {
        $(impl Number for $cast {
            fn from_f64(value: f64) -> Self {
                value as Self
            }
        })*
        $(impl Number for $half {
            fn from_f64(value: f64) -> Self {
                Self::from_f64(value)
            }
        })*
    };
}

numbers!(f32 f64 i8 i16 i32 i64 u8 u16 u32 u64; f16 bf16);

/// A pseudo-random number from 1 to 127, which every element type holds exactly.
pub(super) fn noise(rank: usize, index: usize) -> u32 {
    let mixed =
        (index as u64 ^ (rank as u64) << 40).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    1 + (mixed >> 40) as u32 % 127
}

/// One rank's operand. In a sum or a product, all but a few ranks give the identity, so the result
/// is below 128 for any number of ranks. Which ranks those are changes with the index.
pub(super) fn operand(op: Op, ranks: usize, rank: usize, index: usize) -> u32 {
    let (noise, turn) = (noise(rank, index), (rank + index) % ranks);
    match op {
        Op::Sum | Op::Average if turn < 8 => 1 + noise % 15,
        Op::Sum | Op::Average => 0,
        Op::Product if turn < 4 => 1 + noise % 3,
        Op::Product => 1,
        _ => noise,
    }
}

/// The reduction of all ranks' operands.
pub(super) fn reduction(op: Op, ranks: usize, index: usize) -> f64 {
    let combine = |a: u32, b: u32| match op {
        Op::Product => a * b,
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::BitAnd => a & b,
        Op::BitOr => a | b,
        Op::BitXor => a ^ b,
        _ => a + b,
    };
    let total = (0..ranks).map(|rank| operand(op, ranks, rank, index)).reduce(combine);
    f64::from(total.unwrap_or(0)) / if op == Op::Average { ranks as f64 } else { 1.0 }
}
