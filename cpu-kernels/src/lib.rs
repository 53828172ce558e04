//! Element types, and reductions over them with SIMD chosen at run time.
//!
//! ```
//! use bytemuck::{cast_slice, cast_slice_mut};
//! use tenon_cpu_kernels::{DType, Op, Reducer};
//!
//! let mut total = [1.0f32, 2.0];
//! let sum = Reducer::new(DType::F32, Op::Sum)?;
//! sum.accumulate(cast_slice_mut(&mut total), cast_slice(&[10.0f32, 20.0]));
//! assert_eq!(total, [11.0, 22.0]);
//! # Ok::<(), tenon_cpu_kernels::Unsupported>(())
//! ```

mod copy;
mod dtype;
mod e4m3;
mod format;
pub mod gemm;
mod isa;
mod name;
mod op;
mod reduce;
pub mod rows;

pub use copy::copy;
pub use dtype::{DType, Element, Float};
pub use e4m3::E4m3;
pub use half::{bf16, f16};
pub use name::UnknownName;
pub use op::Op;
pub use reduce::{Reducer, Unsupported};
