//! A mixture-of-experts block on the CPU: a [`Router`] picks each token's [`Experts`], and a [`Layer`]
//! runs them, in this process or over an [exchange](crate::ep::Exchange). `tenon::gpu::moe` has
//! the same experts and layer for a GPU.
//!
//! ```
//! use tenon::gemm::Weights;
//! use tenon::moe::{Activation, Experts, Gate, Layer};
//!
//! // Two experts for tokens of two values, with one value inside.
//! let up = Weights::new(&[1.0f32, 0.0, 0.0, 1.0], 2, 1, 2)?;
//! let down = Weights::new(&[1.0f32, 1.0, 1.0, -1.0], 2, 2, 1)?;
//! let experts = Experts::new(up, down, Gate::None, Activation::Relu2)?;
//!
//! // One token picks both. They give [4, 4] and [9, -9].
//! let mut output = [0.0; 2];
//! Layer::new().forward(&experts, &[2.0, 3.0], &[0, 1], &[0.5, 1.0], &mut output)?;
//! assert_eq!(output, [11.0, -7.0]);
//! # Ok::<(), tenon::Error>(())
//! ```

pub use tenon_cpu_kernels::experts::{Activation, Experts, Gate, Router};
pub use tenon_ep::Layer;
