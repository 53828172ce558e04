//! Element-wise reductions of byte slices.
//!
//! [`arithmetic`] defines the operations and [`loops`] applies them. [`isa`] compiles the loops for
//! each instruction set, [`table`] assigns them to types and operations, and [`Reducer`] calls
//! them. [`merge`] reduces 16-bit floats in stages, on a [`vector`] at a time, and [`packing`]
//! keeps their partial results small.

mod arithmetic;
mod isa;
mod loops;
mod merge;
mod packing;
mod table;
#[cfg(test)]
mod tests;
mod vector;

use std::fmt;
use std::num::NonZeroUsize;

pub use self::merge::Form;
use self::table::{Fold, Kernels, Table};
use crate::{DType, Op};

/// Bytes of partial results that a fold keeps at a time: few enough to stay in the L1 cache.
const TILE: usize = 4096;
/// The same for short inputs, where clearing a whole tile would cost more than the fold.
const SMALL_TILE: usize = 256;
/// The most operands that a widened fold reads side by side, which the prefetcher can follow.
const STREAMS: usize = 8;

/// One operation on one element type, with the fastest kernels that this processor can run.
///
/// Slices hold elements in native byte order, at any alignment. If their lengths differ, a call
/// works on the whole elements that all of them have, and leaves the rest alone.
///
/// Results depend on neither the processor, the order of two operands, nor an element's place in
/// its slice. To that end every NaN that an operation yields is the positive quiet NaN with no
/// payload. Floats round to nearest, ties to even.
#[derive(Clone, Copy)]
pub struct Reducer {
    kernels: &'static Kernels,
    fold: &'static Fold,
    dtype: DType,
    op: Op,
}

impl Reducer {
    /// Looks up the kernels, which takes a few nanoseconds.
    ///
    /// # Errors
    /// If `op` is bitwise and `dtype` is a float.
    #[inline]
    pub fn new(dtype: DType, op: Op) -> Result<Self, Unsupported> {
        Self::from_table(isa::best(), dtype, op)
    }

    #[inline]
    fn from_table(table: &'static Table, dtype: DType, op: Op) -> Result<Self, Unsupported> {
        let kernels = table.get(dtype, op).ok_or(Unsupported { dtype, op })?;
        Ok(Self { kernels, fold: &kernels.fold, dtype, op })
    }

    /// Makes [`fold`](Self::fold) keep `f16` and `bf16` partial results in `f32` and round once, at
    /// the very end. Other types are unaffected.
    #[inline]
    #[must_use]
    pub fn widened(self) -> Self {
        Self { fold: self.kernels.widened.as_ref().unwrap_or(self.fold), ..self }
    }

    /// Whether only one [`fold`](Self::fold) over all ranks gives the promised result, because
    /// partial results fit neither the element type nor a [`Form`]. That is so for averages of
    /// integers.
    #[inline]
    pub fn needs_fold(&self) -> bool {
        self.fold.growth > 1 && !self.merges()
    }

    /// `into = into op other`. An average only adds here: see [`finish`](Self::finish).
    #[inline]
    pub fn accumulate(&self, into: &mut [u8], other: &[u8]) {
        self.kernels.step.accumulate(self.whole_elements(into, other.len()), other);
    }

    /// `into = left op right`. An average only adds here: see [`finish`](Self::finish).
    #[inline]
    pub fn combine(&self, into: &mut [u8], left: &[u8], right: &[u8]) {
        let into = self.whole_elements(into, left.len().min(right.len()));
        self.kernels.step.combine(into, left, right);
    }

    /// Turns the sum over `ranks` ranks into their average. Does nothing for other operations, or
    /// for no ranks.
    #[inline]
    pub fn finish(&self, data: &mut [u8], ranks: usize) {
        if let (Some(divide), Some(ranks)) = (self.kernels.divide, NonZeroUsize::new(ranks)) {
            divide.run(data, ranks);
        }
    }

    /// `into = operand(0) op operand(1) op … op operand(count - 1)`, from left to right, then
    /// [finished](Self::finish), in one pass over memory. An operand of `None` stands for what
    /// `into` holds on entry. With no operands nothing happens.
    ///
    /// An average of integers is summed in a wider type, so it is exact before it is rounded toward
    /// zero. `operand` is called many times with each index, and should be cheap.
    #[inline]
    pub fn fold<'a>(
        &self,
        into: &mut [u8],
        count: usize,
        operand: impl Fn(usize) -> Option<&'a [u8]>,
    ) {
        let Some(count) = NonZeroUsize::new(count) else { return };
        let lengths = (0..count.get()).filter_map(&operand).map(<[u8]>::len);
        let into = self.whole_elements(into, lengths.fold(usize::MAX, usize::min));

        if count.get() == 1 {
            if let Some(only) = operand(0).and_then(|only| only.get(..into.len())) {
                into.copy_from_slice(only);
            }
            return self.finish(into, 1);
        }
        if let (2, Some(pair)) = (count.get(), self.fold.pair) {
            match (operand(0), operand(1)) {
                (Some(left), Some(right)) => return pair.combine(into, left, right),
                (Some(other), None) | (None, Some(other)) => return pair.accumulate(into, other),
                (None, None) => {}
            }
        }
        if into.len() <= SMALL_TILE / self.fold.growth {
            self.fold_in_tiles::<SMALL_TILE>(into, count, operand);
        } else if self.merges() && count.get() <= STREAMS {
            let operands: [_; STREAMS] =
                std::array::from_fn(|i| (operand(i.min(count.get() - 1)), Form::Element));
            self.merge((into, Form::Element), &operands[..count.get()], count.get());
        } else {
            self.fold_in_tiles::<TILE>(into, count, operand);
        }
    }

    /// Folds two or more operands. A tile of `into` is written last, so any operand may be `into`.
    // Not inlined, so that only the calls that need a large stack frame pay for one.
    #[inline(never)]
    fn fold_in_tiles<'a, const BYTES: usize>(
        &self,
        into: &mut [u8],
        count: NonZeroUsize,
        operand: impl Fn(usize) -> Option<&'a [u8]>,
    ) {
        #[repr(align(64))]
        struct CacheAligned<T>(T);

        let Fold { growth, step, divide, narrow, .. } = *self.fold;
        let mut scratch = CacheAligned([0; BYTES]);
        let stride = BYTES / growth;
        for (index, tile) in into.chunks_mut(stride).enumerate() {
            let partial = &mut scratch.0[..tile.len() * growth];
            let input = |i| match operand(i) {
                Some(bytes) => bytes.get(index * stride..).unwrap_or_default(),
                None => &*tile,
            };
            step.combine(partial, input(0), input(1));
            for i in 2..count.get() {
                step.accumulate(partial, input(i));
            }
            if let Some(divide) = divide {
                divide.run(partial, count);
            }
            match narrow {
                Some(narrow) => narrow.run(tile, partial),
                None => tile.copy_from_slice(partial),
            }
        }
    }

    /// The whole elements in the first `limit` bytes of `data`.
    #[inline]
    fn whole_elements<'a>(&self, data: &'a mut [u8], limit: usize) -> &'a mut [u8] {
        // Sizes are powers of two, and a mask is much cheaper than a division.
        let length = data.len().min(limit) & !(self.dtype.size() - 1);
        &mut data[..length]
    }
}

impl fmt::Debug for Reducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reducer")
            .field("dtype", &self.dtype)
            .field("op", &self.op)
            .field("needs_fold", &self.needs_fold())
            .finish()
    }
}

/// An operation that has no meaning for an element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unsupported {
    dtype: DType,
    op: Op,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, op } = *self;
        let fitting = Op::ALL.iter().filter(|&&op| Reducer::new(dtype, op).is_ok());
        let fitting = fitting.map(Op::to_string).collect::<Vec<_>>().join(", ");
        write!(f, "{op} is not defined on {dtype}; use an integer type, or one of {fitting}")
    }
}

impl std::error::Error for Unsupported {}
