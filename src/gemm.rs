//! Grouped matrix multiplication: `Y_g = X_g · W_gᵀ` for every group `g`, summed in `f32`.
//!
//! All matrices are row-major and dense. `X_g` is `m_g × k`, `W_g` is `n × k`, as a linear layer
//! stores it, and `Y_g` is `m_g × n`. The weights may be quantised: see
//! [`Weights`] and [`QuantisedWeights`].
//!
//! A call inside a rayon pool's `install` runs on that pool. Any other runs on Tenon's own threads:
//! `RAYON_NUM_THREADS` of them, or else this rank's share of the host's CPUs.
//!
//! On one kind of processor, an element of `Y` depends only on its row of `X` and its row of `W`:
//! not on the threads, the layout, the other rows, or whether the weights were packed.
//!
//! ```
//! use tenon::gemm::{self, Layout, Weights};
//!
//! // Two experts of 1 × 2. The first has two rows, and the second has one.
//! let weights = Weights::new(&[1.0f32, 1.0, 10.0, 0.0], 2, 1, 2)?;
//! let x = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
//! let mut y = [0.0f32; 3];
//! gemm::grouped(&x, weights, Layout::contiguous(&[0, 2, 3]), &mut y)?;
//! assert_eq!(y, [3.0, 7.0, 50.0]);
//! # Ok::<(), tenon::Error>(())
//! ```

pub use tenon_cpu_kernels::gemm::{
    Error, Format, Int4Layout, Layout, PackedWeights, Problem, QuantisedWeights, Weights, batch,
    grouped, grouped_fp8,
};
