//! One grouped multiplication, as Tenon's kernels take it.

use tenon_cpu_kernels::{Fp8, Fp8Format};

use super::Weights;
use super::layout::OnDevice;
use super::parameters::{Activation, Gate};
use super::weights::bytes_of;
use crate::GpuSlice;

pub(crate) struct Product<'a, T> {
    pub(crate) x: Input<'a, T>,
    pub(crate) weights: Weights<'a, T>,
    pub(crate) layout: OnDevice<'a>,
    /// The rows of `X` and `Y`, used or not.
    pub(crate) rows: usize,
    pub(crate) epilogue: Epilogue<'a, T>,
    /// It has `n` elements in a row, or half as many with a gate.
    pub(crate) y: &'a mut GpuSlice<T>,
}

/// The rows of `X`.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a, T> {
    Plain(&'a GpuSlice<T>),
    /// Row `i` is the token `sources[i]`.
    Gathered {
        tokens: &'a GpuSlice<T>,
        sources: &'a GpuSlice<u32>,
    },
    /// Each 128 values of a row, or fewer at its end, have one of `scales`.
    Fp8 {
        values: &'a GpuSlice<u8>,
        scales: &'a GpuSlice<f32>,
        format: Fp8Format,
    },
}

impl<'a, T> Input<'a, T> {
    pub(super) fn fp8<F: Fp8>(values: &'a GpuSlice<F>, scales: &'a GpuSlice<f32>) -> Self {
        Self::Fp8 { values: bytes_of(values), scales, format: F::FORMAT }
    }

    pub(super) fn fp8_format(&self) -> Option<Fp8Format> {
        match self {
            Self::Fp8 { format, .. } => Some(*format),
            _ => None,
        }
    }
}

/// What is done to the sums before they are rounded. The default is nothing.
#[derive(Clone, Copy)]
pub(crate) struct Epilogue<'a, T> {
    /// One for each row of each group's weights.
    pub(crate) bias: Option<&'a GpuSlice<T>>,
    /// A gate needs an activation.
    pub(crate) gate: Gate,
    pub(crate) activation: Activation,
    /// The parameters of [`Activation::ClampedSwiglu`].
    pub(crate) alpha: f32,
    pub(crate) limit: f32,
}

impl<T> Default for Epilogue<'_, T> {
    fn default() -> Self {
        let (bias, gate, activation, alpha, limit) = Default::default();
        Self { bias, gate, activation, alpha, limit }
    }
}
