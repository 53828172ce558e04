//! The loops, compiled once for each of the [instruction sets](crate::isa).
//!
//! They are reached through pointers in a static. That has them compiled with this crate's
//! optimisation level, whereas a generic function is compiled with its caller's.

use std::any::Any;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{Term, loops};
use crate::format::{Bf16, Format};
use crate::isa::instruction_sets;
use crate::{DType, E4m3, E4m3Fnuz, Float, Fp8, Fp8Format, bf16, f16};

/// All the kernels of one instruction set.
pub(super) struct Table(Kernels<f32>, Kernels<f16>, Kernels<bf16>);

/// The kernels that take rows of `T`.
struct Kernels<T> {
    quantise: unsafe fn(&[T], Fp8Format, &mut [u8], &mut [f32], bool),
    dequantise: unsafe fn(Fp8Format, &[u8], &[f32], &mut [T]),
    weighted_sum: Sum<T, T>,
    partial_sum: Sum<T, f32>,
}

type Sum<T, O> = unsafe fn(&[Term<'_, T>], &mut [O]);

impl Table {
    pub(super) fn quantise<T: Float, X: Fp8>(
        &self,
        row: &[T],
        values: &mut [X],
        scales: &mut [f32],
        power_of_two: bool,
    ) {
        let values = cast_slice_mut(values);
        // SAFETY: a table is handed out only if the processor can run it.
        unsafe { (self.kernels().quantise)(row, X::FORMAT, values, scales, power_of_two) }
    }

    pub(super) fn dequantise<T: Float, X: Fp8>(&self, values: &[X], scales: &[f32], row: &mut [T]) {
        // SAFETY: a table is handed out only if the processor can run it.
        unsafe { (self.kernels().dequantise)(X::FORMAT, cast_slice(values), scales, row) }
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
            format: Fp8Format,
            values: &mut [u8],
            scales: &mut [f32],
            power_of_two: bool,
        ) {
            let row = cast_slice(row);
            match format {
                Fp8Format::E4m3 => {
                    loops::quantise::<F, E4m3>(row, cast_slice_mut(values), scales, power_of_two);
                }
                Fp8Format::E4m3Fnuz => {
                    let values = cast_slice_mut(values);
                    loops::quantise::<F, E4m3Fnuz>(row, values, scales, power_of_two);
                }
            }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn dequantise<T: Pod, F: Format<Value = f32>>(
            format: Fp8Format,
            values: &[u8],
            scales: &[f32],
            row: &mut [T],
        ) {
            let row = cast_slice_mut(row);
            match format {
                Fp8Format::E4m3 => loops::dequantise::<F, E4m3>(cast_slice(values), scales, row),
                Fp8Format::E4m3Fnuz => {
                    loops::dequantise::<F, E4m3Fnuz>(cast_slice(values), scales, row);
                }
            }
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
