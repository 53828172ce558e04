//! The weights of experts in device memory, and the checks of their shapes.

use std::fmt;

use tenon_cpu_kernels::Float;
use tenon_cpu_kernels::experts::{Activation, Gate, checks};
use tenon_transport_core::Result;

use crate::gemm::{ALIGNMENT, Epilogue, Weights, parameters};
use crate::{Gpu, GpuSlice, invalid};

/// A view of the weights of some experts. Each computes `down(activate(up(token)))`.
///
/// The weights may be plain or in FP8. `up`'s sums stay in `f32` until they have been activated.
/// That result, and then `down`'s, is rounded to `T`.
#[derive(Clone, Copy)]
pub struct Experts<'a, T> {
    pub(super) up: Weights<'a, T>,
    pub(super) down: Weights<'a, T>,
    pub(super) after_up: Epilogue<'a, T>,
    pub(super) after_down: Epilogue<'a, T>,
}

impl<'a, T: Float> Experts<'a, T> {
    /// Describes experts with one group of each of `up` and `down`. A matrix of `down` is
    /// `hidden × inner`. One of `up` is `2 inner × hidden`, since it holds the gate's projection too,
    /// or `inner × hidden` with [`Gate::None`].
    ///
    /// # Errors
    ///
    /// `InvalidArgument` as [on the CPU](tenon_cpu_kernels::experts::Experts::new). Also unless
    /// `hidden` and `inner` are multiples of 8, and the rows of weights in FP8 are multiples of 16.
    pub fn new(
        up: Weights<'a, T>,
        down: Weights<'a, T>,
        gate: Gate,
        activation: Activation,
    ) -> Result<Self> {
        let shape = |weights: Weights<'_, T>| [weights.groups(), weights.n(), weights.k()];
        checks::experts(shape(up), shape(down), gate, activation)?;
        for (name, weights) in [("hidden", up), ("inner", down)] {
            check_width(name, weights.k(), weights.is_fp8())?;
        }
        Ok(Self {
            up,
            down,
            after_up: epilogue(gate, activation)?,
            after_down: Epilogue::default(),
        })
    }

    /// Adds a bias to each row of `up` and of `down`, for all experts end to end.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if one has the wrong length.
    pub fn with_biases(
        mut self,
        up: Option<&'a GpuSlice<T>>,
        down: Option<&'a GpuSlice<T>>,
    ) -> Result<Self> {
        for (name, bias, weights) in [("up", up, self.up), ("down", down, self.down)] {
            checks::bias(name, bias.map(GpuSlice::len), weights.groups(), weights.n())?;
        }
        (self.after_up.bias, self.after_down.bias) = (up, down);
        Ok(self)
    }

    /// The number of experts.
    pub fn count(&self) -> usize {
        self.up.groups()
    }

    /// The values in a token.
    pub fn hidden(&self) -> usize {
        self.up.k()
    }

    /// The values in a row between the two projections.
    pub(super) fn inner(&self) -> usize {
        self.down.k()
    }

    /// Fails unless all the weights and biases lie on `gpu`, aligned for the kernels.
    pub(super) fn check(&self, gpu: &Gpu) -> Result<()> {
        self.up.check(gpu, "up", ALIGNMENT)?;
        self.down.check(gpu, "down", ALIGNMENT)?;
        for (name, bias) in [("up_bias", self.after_up.bias), ("down_bias", self.after_down.bias)] {
            bias.map_or(Ok(()), |bias| gpu.check(name, bias, size_of::<T>()))?;
        }
        Ok(())
    }
}

/// Fails unless a row of `width` values is a whole number of the kernels' loads.
pub(super) fn check_width(name: &str, width: usize, is_fp8: bool) -> Result<()> {
    let (multiple, format) = if is_fp8 { (16, " in FP8") } else { (8, "") };
    if width.is_multiple_of(multiple) {
        return Ok(());
    }
    Err(invalid(format!(
        "the experts' `{name}` is {width}, but a GPU takes a multiple of {multiple}{format}; pad the \
         weights with zeros"
    )))
}

fn epilogue<'a, T>(gate: Gate, activation: Activation) -> Result<Epilogue<'a, T>> {
    let gate = match gate {
        Gate::Halves => parameters::Gate::Halves,
        Gate::Interleaved => parameters::Gate::Interleaved,
        Gate::None => parameters::Gate::None,
    };
    let of = |activation| Epilogue { gate, activation, ..Epilogue::default() };
    Ok(match activation {
        Activation::Silu => of(parameters::Activation::Silu),
        Activation::Gelu => of(parameters::Activation::Gelu),
        Activation::GeluTanh => of(parameters::Activation::GeluTanh),
        Activation::Relu2 => of(parameters::Activation::Relu2),
        Activation::ClampedSwiglu { alpha, limit } => {
            Epilogue { alpha, limit, ..of(parameters::Activation::ClampedSwiglu) }
        }
        other => return Err(invalid(format!("a GPU lacks the activation {other:?}; use the CPU"))),
    })
}

impl<T: fmt::Debug> fmt::Debug for Experts<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Experts")
            .field("up", &self.up)
            .field("down", &self.down)
            .finish_non_exhaustive()
    }
}
