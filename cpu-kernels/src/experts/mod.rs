//! The experts of a mixture-of-experts block, and the router that picks among them.
//!
//! Programs use this as `tenon::moe`, through a `Layer`, which wraps a [`Workspace`].

mod activation;
pub mod checks;
mod router;
#[cfg(test)]
mod tests;
mod waves;
mod workspace;

use std::fmt;

use bytemuck::Zeroable;
use tenon_transport_core::Result;

pub use self::activation::{Activation, Gate};
pub use self::router::Router;
pub use self::workspace::Workspace;
use crate::Float;
use crate::gemm::Weights;
use crate::gemm::error::zeros;

/// A view of the weights of some experts. Each computes `down(activate(up(token)))`.
///
/// The weights may have any format, and may be packed. `up`'s sums stay in `f32` until they have been
/// activated. That result, and then `down`'s, is rounded to `T`.
#[derive(Clone, Copy)]
pub struct Experts<'a, T> {
    up: Weights<'a, T>,
    down: Weights<'a, T>,
    up_bias: Option<&'a [T]>,
    down_bias: Option<&'a [T]>,
    gate: Gate,
    activation: Activation,
}

impl<'a, T: Float> Experts<'a, T> {
    /// Describes experts with one group of each of `up` and `down`. A matrix of `down` is
    /// `hidden × inner`. One of `up` is `2 inner × hidden`, since it holds the gate's projection too,
    /// or `inner × hidden` with [`Gate::None`].
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the shapes do not fit together, `hidden` or `inner` is zero, or `activation` needs a
    /// gate that there is not, or has a parameter out of range.
    pub fn new(
        up: Weights<'a, T>,
        down: Weights<'a, T>,
        gate: Gate,
        activation: Activation,
    ) -> Result<Self> {
        let shape = |weights: Weights<'_, T>| [weights.groups(), weights.n(), weights.k()];
        checks::experts(shape(up), shape(down), gate, activation)?;
        Ok(Self { up, down, up_bias: None, down_bias: None, gate, activation })
    }

    /// Adds a bias to each row of `up` and of `down`, for all experts end to end.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if one has the wrong length.
    pub fn with_biases(self, up: Option<&'a [T]>, down: Option<&'a [T]>) -> Result<Self> {
        for (name, bias, weights) in [("up", up, self.up), ("down", down, self.down)] {
            checks::bias(name, bias.map(<[T]>::len), weights.groups(), weights.n())?;
        }
        Ok(Self { up_bias: up, down_bias: down, ..self })
    }

    /// The number of experts.
    pub fn count(&self) -> usize {
        self.up.groups()
    }

    /// The values in a token.
    pub fn hidden(&self) -> usize {
        self.up.k()
    }
}

/// The first `length` elements of `buffer`. If it has to grow, it loses what it held.
fn first<T: Zeroable>(buffer: &mut Vec<T>, length: usize) -> Result<&mut [T]> {
    if buffer.len() < length {
        *buffer = Vec::new();
        // The next call may bring a little more, and pages that are never touched cost nothing.
        *buffer = zeros(length.saturating_add(length / 8), "the experts' rows")?;
    }
    Ok(&mut buffer[..length])
}

impl<T> fmt::Debug for Experts<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Experts")
            .field("up", &self.up)
            .field("down", &self.down)
            .field("gate", &self.gate)
            .field("activation", &self.activation)
            .finish_non_exhaustive()
    }
}
