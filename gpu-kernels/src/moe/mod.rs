//! A mixture-of-experts block on a GPU, with the calls of [the CPU's](tenon_ep::Layer): a [`Layer`]
//! runs the [`Experts`] that tokens have picked, on this GPU or over an
//! [exchange](tenon_ep::Exchange).
//!
//! ```no_run
//! use tenon::bf16;
//! use tenon::gpu::Gpu;
//! use tenon::gpu::gemm::Weights;
//! use tenon::gpu::moe::{Experts, Layer};
//! use tenon::moe::{Activation, Gate};
//!
//! let stream = Gpu::open(0)?.stream()?;
//! // Four experts for tokens of 8 values, with 16 values inside.
//! let up = stream.upload(&[bf16::ONE; 4 * 32 * 8])?;
//! let down = stream.upload(&[bf16::ONE; 4 * 8 * 16])?;
//! let (up, down) = (Weights::new(&up, 4, 32, 8)?, Weights::new(&down, 4, 8, 16)?);
//! let experts = Experts::new(up, down, Gate::Halves, Activation::Relu2)?;
//!
//! let (token, mut output) = (stream.upload(&[bf16::ONE; 8])?, stream.zeros(8)?);
//! let (ids, weights) = (stream.upload(&[1, 3])?, stream.upload(&[0.5, 0.5])?);
//! Layer::new(&stream)?.forward(&experts, &token, &ids, &weights, &mut output)?;
//! assert_eq!(stream.download(&output)?, [bf16::from_f32(8192.0); 8]);
//! # Ok::<(), tenon::Error>(())
//! ```

mod experts;
mod layer;
mod picks;
mod projections;
mod scratch;

pub use self::experts::Experts;
pub use self::layer::Layer;
