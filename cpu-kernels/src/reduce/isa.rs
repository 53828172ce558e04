//! The loops, compiled once for each of the [instruction sets](crate::isa).

use std::num::NonZeroUsize;

use super::arithmetic::{Number, Operation};
use super::loops;
use super::merge::{Form, Operand, merge};
use super::packing::Packing;
use super::table::Table;
use crate::format::Format;
use crate::isa::instruction_sets;

/// An instruction set. Calling a method is sound on a processor that supports it.
pub(super) trait Isa {
    /// The fastest way to convert `f16` here.
    type F16: Format<Value = f32>;

    unsafe fn accumulate<Out, In, O>(into: &mut [u8], other: &[u8])
    where
        Out: Format,
        In: Format<Value = Out::Value>,
        O: Operation<Out::Value>;

    unsafe fn combine<Out, In, O>(into: &mut [u8], left: &[u8], right: &[u8])
    where
        Out: Format,
        In: Format<Value = Out::Value>,
        O: Operation<Out::Value>;

    unsafe fn divide<F: Format<Value: Number>>(data: &mut [u8], ranks: NonZeroUsize);

    unsafe fn merge<P: Packing, const MULTIPLIES: bool>(
        into: &mut [u8],
        form: Form,
        operands: &[Operand<'_>],
        ranks: u32,
    );
}

/// The [`Vector`](super::vector::Vector) of the instruction set with these features.
macro_rules! vector {
    () => {
        [f32; crate::format::BLOCK]
    };
    ("avx2" $($other:tt)*) => {
        super::vector::x86::Avx2
    };
    ("avx512f" $($other:tt)*) => {
        super::vector::x86::Avx512
    };
}

/// Defines an [`Isa`], and evaluates to its table.
macro_rules! compile {
    (f16: $f16:ty, features: [$($feature:tt),*]) => {{
        struct Compiled;

        impl Isa for Compiled {
            type F16 = $f16;

            $(#[target_feature(enable = $feature)])*
            unsafe fn accumulate<Out, In, O>(into: &mut [u8], other: &[u8])
            where
                Out: Format,
                In: Format<Value = Out::Value>,
                O: Operation<Out::Value>,
            {
                loops::accumulate::<Out, In, O>(into, other);
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn combine<Out, In, O>(into: &mut [u8], left: &[u8], right: &[u8])
            where
                Out: Format,
                In: Format<Value = Out::Value>,
                O: Operation<Out::Value>,
            {
                loops::combine::<Out, In, O>(into, left, right);
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn divide<F: Format<Value: Number>>(data: &mut [u8], ranks: NonZeroUsize) {
                loops::divide::<F>(data, ranks);
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn merge<P: Packing, const MULTIPLIES: bool>(
                into: &mut [u8],
                form: Form,
                operands: &[Operand<'_>],
                ranks: u32,
            ) {
                merge::<vector!($($feature)*), P, MULTIPLIES>(into, form, operands, ranks);
            }
        }

        Table::new::<Compiled>()
    }};
}

instruction_sets!(compile -> Table);
