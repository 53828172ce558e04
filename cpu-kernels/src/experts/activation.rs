//! What an expert does between its two projections.
//!
//! The loops are plain arithmetic for the compiler to vectorise. No multiplication is fused with an
//! addition, so they give the same bits in every [instruction set](crate::isa).

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};
use std::str::FromStr;

use tenon_transport_core::{Error, Result};

use crate::gemm::code::Code;
use crate::gemm::convert;
use crate::isa::instruction_sets;
use crate::name::{self, UnknownName};

/// Where an expert's `up` weights keep the gate's projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// In the first half of their rows, as most models have it. An expert computes
    /// `activation(gate) × up`.
    Halves,
    /// In their even rows, as gpt-oss has it.
    Interleaved,
    /// Nowhere. An expert computes `activation(up)`.
    None,
}

/// The function that an expert applies to its gate, or with no gate to its `up` projection.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `silu`: `x × sigmoid(x)`.
    Silu,
    /// `gelu`: `x × Φ(x)`, where `Φ` is the normal distribution.
    Gelu,
    /// `gelu-tanh`: GELU's approximation by `tanh`.
    GeluTanh,
    /// `relu2`: `max(x, 0)²`.
    Relu2,
    /// `clamped-swiglu`: `gate × sigmoid(alpha × gate) × (up + 1)`, after `gate` has been kept below
    /// `limit`, and `up` within ±`limit`. The name alone has gpt-oss's parameters.
    ClampedSwiglu {
        /// 1.702 in gpt-oss.
        alpha: f32,
        /// 7 in gpt-oss.
        limit: f32,
    },
}

impl FromStr for Gate {
    type Err = UnknownName;

    fn from_str(typed: &str) -> Result<Self, UnknownName> {
        let all = [Self::Halves, Self::Interleaved, Self::None];
        name::find("gate", typed, &all, |gate| match gate {
            Self::Halves => "halves",
            Self::Interleaved => "interleaved",
            Self::None => "none",
        })
    }
}

impl FromStr for Activation {
    type Err = UnknownName;

    fn from_str(typed: &str) -> Result<Self, UnknownName> {
        let gpt_oss = Self::ClampedSwiglu { alpha: 1.702, limit: 7.0 };
        let all = [Self::Silu, Self::Gelu, Self::GeluTanh, Self::Relu2, gpt_oss];
        name::find("activation", typed, &all, |activation| match activation {
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu-tanh",
            Self::Relu2 => "relu2",
            Self::ClampedSwiglu { .. } => "clamped-swiglu",
        })
    }
}

impl Activation {
    pub(super) fn check(self, gate: Gate) -> Result<()> {
        let Self::ClampedSwiglu { alpha, limit } = self else { return Ok(()) };
        let problem = if gate == Gate::None {
            "needs a gate, but `gate` is none; choose another".into()
        } else if !alpha.is_finite() || limit.is_nan() || limit < 0.0 {
            format!("needs a finite `alpha` and a `limit` from 0, but has {alpha} and {limit}")
        } else {
            return Ok(());
        };
        Err(Error::invalid_argument(format!("the `activation` clamped-swiglu {problem}")))
    }

    /// Activates a row of `up`'s sums, and rounds the results to `code`.
    pub(super) fn apply(self, gate: Gate, sums: &[f32], code: Code, out: &mut [u8]) {
        /// The results that are kept in `f32` at a time.
        const CHUNK: usize = 256;
        let (inner, mut results) = (out.len() / code.bytes(1), [0.0; CHUNK]);
        let mut split = [[0.0; CHUNK]; 2];
        for (start, out) in (0..inner).step_by(CHUNK).zip(out.chunks_mut(code.bytes(CHUNK))) {
            let results = &mut results[..CHUNK.min(inner - start)];
            let (gates, ups): (&[f32], &[f32]) = match gate {
                Gate::Halves => (&sums[start..], &sums[inner + start..]),
                Gate::None => (&sums[start..], &[1.0; CHUNK]),
                Gate::Interleaved => {
                    let [gates, ups] = &mut split;
                    let pairs = sums[2 * start..].as_chunks().0;
                    for ((gate, up), &[first, second]) in gates.iter_mut().zip(&mut *ups).zip(pairs)
                    {
                        (*gate, *up) = (first, second);
                    }
                    (gates, ups)
                }
            };
            // SAFETY: a table is handed out only if the processor can run it.
            unsafe { (best().0)(self, gates, ups, results) };
            convert::narrow(results, code, out);
        }
    }
}

/// The loop of one instruction set. It fills its last slice from gates and from what they gate.
pub(super) struct Table(unsafe fn(Activation, &[f32], &[f32], &mut [f32]));

/// Evaluates to the table of an instruction set.
macro_rules! compile {
    (f16: $f16:ty, features: [$($feature:tt),*]) => {{
        $(#[target_feature(enable = $feature)])*
        unsafe fn compiled(activation: Activation, gates: &[f32], ups: &[f32], out: &mut [f32]) {
            activate(activation, gates, ups, out);
        }
        Table(compiled)
    }};
}

instruction_sets!(compile -> Table);

#[inline(always)]
fn activate(activation: Activation, gates: &[f32], ups: &[f32], out: &mut [f32]) {
    macro_rules! each {
        (|$gate:ident, $up:ident| $result:expr) => {
            for (out, (&$gate, &$up)) in out.iter_mut().zip(gates.iter().zip(ups)) {
                *out = $result;
            }
        };
    }
    match activation {
        Activation::Silu => each!(|x, up| swish(x, x) * up),
        Activation::Gelu => each!(|x, up| x * normal_distribution(x) * up),
        Activation::GeluTanh => each!(|x, up| {
            // (1 + tanh(y)) / 2 is sigmoid(2y).
            let twice = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            swish(x, twice * (x + 0.044715 * x * x * x)) * up
        }),
        Activation::Relu2 => each!(|x, up| at_least(x, 0.0) * at_least(x, 0.0) * up),
        Activation::ClampedSwiglu { alpha, limit } => each!(|x, up| {
            let x = at_most(x, limit);
            swish(x, alpha * x) * (at_least(at_most(up, limit), -limit) + 1.0)
        }),
    }
}

/// Unlike [`f32::max`], it keeps a NaN.
#[inline(always)]
fn at_least(x: f32, least: f32) -> f32 {
    if x < least { least } else { x }
}

#[inline(always)]
fn at_most(x: f32, most: f32) -> f32 {
    if x > most { most } else { x }
}

/// `x × sigmoid(y)`.
#[inline(always)]
fn swish(x: f32, y: f32) -> f32 {
    x / (1.0 + exp(-y))
}

/// `eˣ` to about two units in the last place. It is zero below e⁻⁸⁷·⁶, and infinite above e⁸⁸·⁴.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// The last bit of this `f32` is worth one, so adding it leaves an integer in the mantissa. It
    /// includes the bias of an exponent.
    const ANCHOR: f32 = 12_582_912.0 + 127.0;
    /// The logarithm of 2 in two parts, of which the first has an exact product with any exponent.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let x = at_least(at_most(x, 88.7), -88.0);
    let anchored = x * LOG2_E + ANCHOR;
    let exponent = anchored - ANCHOR;
    let rest = x - exponent * LN_2[0] - exponent * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    series * f32::from_bits(anchored.to_bits() << 23)
}

/// `Φ(x)` to within 2 × 10⁻⁷, by formula 7.1.26 of Abramowitz and Stegun's handbook.
#[inline(always)]
fn normal_distribution(x: f32) -> f32 {
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let mut series = 0.0;
    for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = (series + coefficient) * t;
    }
    let tail = 0.5 * series * exp(-z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}
