//! Which kernels serve each element type and operation, worked out at compile time.
//!
//! The function pointers here are private, and are reached only through a table that
//! [`isa`](super::isa) has found this processor able to run, so the methods that call them are
//! safe.

use std::num::NonZeroUsize;

use super::arithmetic::{
    And, Max, Midpoint, Min, Number, Operation, Or, Product, Replace, Sum, Xor,
};
use super::isa::Isa;
use super::merge::{Form, Operand};
use super::packing::{Mean, Packing};
use crate::format::{Bf16, F16, Format, WideInteger};
use crate::{DType, Op};

/// All the kernels of one instruction set.
pub(super) struct Table([[Option<Kernels>; Op::ALL.len()]; DType::ALL.len()]);

impl Table {
    pub(super) const fn new<I: Isa>() -> Self {
        let mut table = [[None; Op::ALL.len()]; DType::ALL.len()];
        let mut cell = 0;
        while cell < DType::ALL.len() * Op::ALL.len() {
            let (dtype, op) = (DType::ALL[cell / Op::ALL.len()], Op::ALL[cell % Op::ALL.len()]);
            table[dtype as usize][op as usize] = match dtype {
                DType::F32 => float::<I, f32>(op),
                DType::F64 => float::<I, f64>(op),
                DType::F16 => half::<I, I::F16, F16>(op),
                DType::Bf16 => half::<I, Bf16, Bf16>(op),
                DType::I8 => Some(integer::<I, i8, u8>(op)),
                DType::I16 => Some(integer::<I, i16, u16>(op)),
                DType::I32 => Some(integer::<I, i32, u32>(op)),
                DType::I64 => Some(integer::<I, i64, u64>(op)),
                DType::U8 => Some(integer::<I, u8, u8>(op)),
                DType::U16 => Some(integer::<I, u16, u16>(op)),
                DType::U32 => Some(integer::<I, u32, u32>(op)),
                DType::U64 => Some(integer::<I, u64, u64>(op)),
            };
            cell += 1;
        }
        Self(table)
    }

    #[inline]
    pub(super) fn get(&self, dtype: DType, op: Op) -> Option<&Kernels> {
        self.0[dtype as usize][op as usize].as_ref()
    }
}

const fn float<I: Isa, F: Format<Value: Number>>(op: Op) -> Option<Kernels> {
    Some(match op {
        Op::Sum => Kernels::of::<I, F, Sum>(),
        Op::Product => Kernels::of::<I, F, Product>(),
        Op::Min => Kernels::of::<I, F, Min>(),
        Op::Max => Kernels::of::<I, F, Max>(),
        Op::Average => {
            let mut kernels = Kernels::of::<I, F, Sum>();
            kernels.divide = Some(Divide(I::divide::<F>));
            kernels.fold.divide = kernels.divide;
            kernels.fold.pair = Some(Step::of::<I, F, F, Midpoint>());
            kernels
        }
        Op::BitAnd | Op::BitOr | Op::BitXor => return None,
    })
}

/// `F` and `P` are the same type, for the loops and for merges.
const fn half<I: Isa, F: Format<Value = f32>, P: Packing>(op: Op) -> Option<Kernels> {
    let Some(mut kernels) = float::<I, F>(op) else { return None };
    let (fold, merge) = match op {
        Op::Sum => (Fold::wide::<I, F, Sum>(), Merge(I::merge::<P, false>)),
        Op::Product => (Fold::wide::<I, F, Product>(), Merge(I::merge::<P, true>)),
        Op::Average => {
            // Unless widened, the sum is rounded before it is divided, which `Midpoint` skips.
            kernels.fold.pair = None;
            (Fold::wide_average::<I, F>(), Merge(I::merge::<Mean<P>, false>))
        }
        _ => return Some(kernels),
    };
    kernels.widened = Some(Fold { merge: Some(merge), ..fold });
    Some(kernels)
}

/// `Unsigned` is as wide as `T`. Wrapping arithmetic ignores signs, so the two share its code.
const fn integer<I: Isa, T, Unsigned>(op: Op) -> Kernels
where
    T: Format<Value: Number>,
    Unsigned: Format<Value: Number>,
    WideInteger<T>: Format<Value: Wide>,
    WideInteger<Unsigned>: Format<Value: Wide>,
{
    match op {
        Op::Sum => Kernels::of::<I, Unsigned, Sum>(),
        Op::Product => Kernels::of::<I, Unsigned, Product>(),
        Op::Min => Kernels::of::<I, T, Min>(),
        Op::Max => Kernels::of::<I, T, Max>(),
        Op::Average => Kernels {
            divide: Some(Divide(I::divide::<WideInteger<T>>)),
            fold: Fold {
                // Truncation ignores signs too.
                narrow: Fold::wide::<I, WideInteger<Unsigned>, Sum>().narrow,
                ..Fold::wide_average::<I, WideInteger<T>>()
            },
            ..Kernels::of::<I, Unsigned, Sum>()
        },
        Op::BitAnd => Kernels::of::<I, u8, And>(),
        Op::BitOr => Kernels::of::<I, u8, Or>(),
        Op::BitXor => Kernels::of::<I, u8, Xor>(),
    }
}

/// A value that can be stored as it is, to hold partial results without loss.
trait Wide: Number + Format<Value = Self> {}

impl<T: Number + Format<Value = T>> Wide for T {}

/// The kernels for one element type and operation.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    pub(super) step: Step,
    pub(super) divide: Option<Divide>,
    pub(super) fold: Fold,
    /// A more exact fold that callers may ask for.
    pub(super) widened: Option<Fold>,
}

impl Kernels {
    const fn of<I: Isa, F: Format, O: Operation<F::Value>>() -> Self {
        let step = Step::of::<I, F, F, O>();
        let fold =
            Fold { pair: Some(step), growth: 1, step, divide: None, narrow: None, merge: None };
        Self { step, divide: None, fold, widened: None }
    }
}

/// The stages by which many operands become one.
#[derive(Clone, Copy)]
pub(super) struct Fold {
    /// All the stages at once, for two operands.
    pub(super) pair: Option<Step>,
    /// How many times larger than an element a partial result is.
    pub(super) growth: usize,
    /// From elements to partial results.
    pub(super) step: Step,
    /// On partial results.
    pub(super) divide: Option<Divide>,
    /// From partial results back to elements, where they differ.
    pub(super) narrow: Option<Convert>,
    /// All the stages at once, for 16-bit floats in any form.
    pub(super) merge: Option<Merge>,
}

impl Fold {
    const fn wide<I: Isa, F: Format<Value: Wide>, O: Operation<F::Value>>() -> Self {
        Self {
            pair: Some(Step::of::<I, F, F, O>()),
            growth: size_of::<F::Value>() / size_of::<F::Stored>(),
            step: Step::of::<I, F::Value, F, O>(),
            divide: None,
            narrow: Some(Convert(I::accumulate::<F, F::Value, Replace>)),
            merge: None,
        }
    }

    const fn wide_average<I: Isa, F: Format<Value: Wide>>() -> Self {
        Self {
            pair: Some(Step::of::<I, F, F, Midpoint>()),
            divide: Some(Divide(I::divide::<F::Value>)),
            ..Self::wide::<I, F, Sum>()
        }
    }
}

/// The kernel of [`Reducer::merge`](super::Reducer::merge).
#[derive(Clone, Copy)]
pub(super) struct Merge(unsafe fn(&mut [u8], Form, &[Operand<'_>], u32));

impl Merge {
    #[inline]
    pub(super) fn run(self, into: &mut [u8], form: Form, operands: &[Operand<'_>], ranks: u32) {
        // SAFETY: the processor supports the instruction set of the table this came from.
        unsafe { self.0(into, form, operands, ranks) }
    }
}

/// One operation, in place and out of place.
#[derive(Clone, Copy)]
pub(super) struct Step {
    accumulate: unsafe fn(&mut [u8], &[u8]),
    combine: unsafe fn(&mut [u8], &[u8], &[u8]),
}

impl Step {
    const fn of<I: Isa, Out, In, O>() -> Self
    where
        Out: Format,
        In: Format<Value = Out::Value>,
        O: Operation<Out::Value>,
    {
        Self { accumulate: I::accumulate::<Out, In, O>, combine: I::combine::<Out, In, O> }
    }

    #[inline]
    pub(super) fn accumulate(self, into: &mut [u8], other: &[u8]) {
        // SAFETY: the processor supports the instruction set of the table this came from.
        unsafe { (self.accumulate)(into, other) }
    }

    #[inline]
    pub(super) fn combine(self, into: &mut [u8], left: &[u8], right: &[u8]) {
        // SAFETY: the processor supports the instruction set of the table this came from.
        unsafe { (self.combine)(into, left, right) }
    }
}

/// Divides sums by the number of ranks, in place.
#[derive(Clone, Copy)]
pub(super) struct Divide(unsafe fn(&mut [u8], NonZeroUsize));

impl Divide {
    #[inline]
    pub(super) fn run(self, data: &mut [u8], ranks: NonZeroUsize) {
        // SAFETY: the processor supports the instruction set of the table this came from.
        unsafe { self.0(data, ranks) }
    }
}

/// Converts partial results to the element type.
#[derive(Clone, Copy)]
pub(super) struct Convert(unsafe fn(&mut [u8], &[u8]));

impl Convert {
    #[inline]
    pub(super) fn run(self, into: &mut [u8], from: &[u8]) {
        // SAFETY: the processor supports the instruction set of the table this came from.
        unsafe { self.0(into, from) }
    }
}
