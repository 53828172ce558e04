//! What Tenon's other crates need of the GEMM, beyond what a user can call: the GPU's GEMM checks
//! its arguments in the same way, and the benchmark times each kernel.

pub use super::error::check_length;
pub use super::kernel::Kernel;
pub use super::layout::LayoutExt;
pub use super::weights::WeightsExt;
