//! The loops, compiled once for each of the [instruction sets](crate::isa).
//!
//! They are reached through pointers in a static. That has them compiled with this crate's
//! optimisation level, whereas a generic function is compiled with its caller's.

use std::any::Any;

use bytemuck::{Pod, cast_slice_mut};

use super::{Term, loops};
use crate::format::{Bf16, Format};
use crate::isa::instruction_sets;
use crate::{DType, E4m3, Float, bf16, f16};

/// All the kernels of one instruction set.
pub(super) struct Table(Kernels<f32>, Kernels<f16>, Kernels<bf16>);

/// The kernels that take rows of `T`.
struct Kernels<T> {
    quantise: unsafe fn(&[T], &mut [E4m3], &mut [f32], bool),
    dequantise: unsafe fn(&[E4m3], &[f32], &mut [T]),
    weighted_sum: Sum<T, T>,
    partial_sum: Sum<T, f32>,
}

type Sum<T, O> = unsafe fn(&[Term<'_, T>], &mut [O]);

impl Table {
    pub(super) fn quantise<T: Float>(
        &self,
        row: &[T],
        values: &mut [E4m3],
        scales: &mut [f32],
        power_of_two: bool,
    ) {
        // SAFETY: a table is handed out only if the processor can run it.
        unsafe { (self.kernels().quantise)(row, values, scales, power_of_two) }
    }

    pub(super) fn dequantise<T: Float>(&self, values: &[E4m3], scales: &[f32], row: &mut [T]) {
        // SAFETY: a table is handed out only if the processor can run it.
        unsafe { (self.kernels().dequantise)(values, scales, row) }
    }

    pub(super) fn weighted_sum<T: Float>(&self, terms: &[Term<'_, T>], out: &mut [T]) {
        // SAFETY: a table is handed out only if the processor can run it.
        unsafe { (self.kernels().weighted_sum)(terms, out) }
    }

    pub(super) fn partial_sum<T: Float>(&self, terms: &[Term<'_, T>], out: &mut [f32]) {
        // SAFETY: a table is handed out only if the processor can run it.
        unsafe { (self.kernels().partial_sum)(terms, out) }
    }

    fn kernels<T: Float>(&self) -> &Kernels<T> {
        let all: [&dyn Any; 3] = [&self.0, &self.1, &self.2];
        all[place::<T>()].downcast_ref().expect("`Float` is sealed to these three types")
    }
}

/// The position of the kernels for `T` in a [`Table`].
fn place<T: Float>() -> usize {
    match T::DTYPE {
        DType::F32 => 0,
        DType::F16 => 1,
        _ => 2,
    }
}

/// Evaluates to the table of an instruction set.
macro_rules! compile {
    (f16: $f16:ty, features: [$($feature:tt),*]) => {{
        $(#[target_feature(enable = $feature)])*
        unsafe fn quantise<T: Pod, F: Format<Value = f32>>(
            row: &[T],
            values: &mut [E4m3],
            scales: &mut [f32],
            power_of_two: bool,
        ) {
            loops::quantise::<F>(bytemuck::cast_slice(row), values, scales, power_of_two);
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn dequantise<T: Pod, F: Format<Value = f32>>(
            values: &[E4m3],
            scales: &[f32],
            row: &mut [T],
        ) {
            loops::dequantise::<F>(values, scales, cast_slice_mut(row));
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn sum<T: Pod, F: Format<Value = f32>, O: Pod, Out: Format<Value = f32>>(
            terms: &[Term<'_, T>],
            out: &mut [O],
        ) {
            loops::weighted_sum::<T, F, Out>(terms, cast_slice_mut(out));
        }

        const fn kernels<T: Pod, F: Format<Value = f32>>() -> Kernels<T> {
            Kernels {
                quantise: quantise::<T, F>,
                dequantise: dequantise::<T, F>,
                weighted_sum: sum::<T, F, T, F>,
                partial_sum: sum::<T, F, f32, f32>,
            }
        }

        Table(kernels::<_, f32>(), kernels::<_, $f16>(), kernels::<_, Bf16>())
    }};
}

instruction_sets!(compile -> Table);
