//! Tenon's element types, and SIMD kernels over them that are chosen at run time. Programs use them
//! through the `tenon` crate.

mod copy;
mod dtype;
mod e4m3;
mod format;
pub mod gemm;
mod isa;
mod name;
mod op;
mod reduce;
#[doc(hidden)]
pub mod rows;

#[doc(hidden)]
pub use copy::copy;
pub use dtype::{DType, Element, Float};
pub use e4m3::E4m3;
pub use half::{bf16, f16};
pub use name::UnknownName;
pub use op::Op;
#[doc(hidden)]
pub use reduce::{Form, Reducer, Unsupported};
