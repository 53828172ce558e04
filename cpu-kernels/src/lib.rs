//! Tenon's element types, and SIMD kernels over them that are chosen at run time. Programs use them
//! through the `tenon` crate.
//!
//! That re-exports the element types, [`Op`], the items at the root of [`gemm`] and most of
//! [`experts`]. The rest is for Tenon's other crates, and may change in any release: [`Reducer`] and
//! [`copy()`] for collectives, [`rows`] for dispatch and combine, [`threads`] for bindings, and
//! [`gemm::ext`] for the GPU's GEMM and the benchmark.

mod copy;
mod dtype;
pub mod experts;
mod format;
mod fp8;
pub mod gemm;
mod isa;
mod name;
mod op;
mod reduce;
pub mod rows;
pub mod threads;

pub use copy::copy;
pub use dtype::{DType, Element, Float};
pub use fp8::{E4m3, E4m3Fnuz, Fp8, Fp8Format};
pub use half::{bf16, f16};
pub use name::UnknownName;
pub use op::Op;
pub use reduce::{Form, Reducer, Unsupported};
