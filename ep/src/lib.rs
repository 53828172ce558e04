//! Expert parallelism: dispatch takes tokens to the ranks that hold their experts, and combine
//! brings the results back. Programs use it as `tenon::ep`, whose documentation has an example.
//!
//! An [`Exchange`] checks each call's arguments, and has the back end of its [`Space`] move the
//! data. The back end for the CPU's memory is in this crate. A [`Layer`] runs experts between the
//! two calls.
//!
//! The `tenon` crate re-exports the types at this crate's root. The modules are for Tenon's other
//! crates: [`backend`] and [`layout`] for one that adds a space, and [`ext`] for language bindings.

pub mod backend;
mod error;
mod exchange;
pub mod ext;
mod footprint;
mod halves;
mod host;
mod layer;
pub mod layout;
mod memory;
mod mode;
mod paths;
mod peers;
mod placement;
mod round_trip;
mod settings;
mod space;

pub use exchange::Exchange;
pub use footprint::Footprint;
pub use halves::{Combining, DetachedCombine, DetachedDispatch, Dispatching};
pub use layer::Layer;
pub use mode::Mode;
pub use placement::Placement;
pub use settings::Settings;
pub use space::{Handle, Host, Rows, Space};
#[doc(inline)]
pub use tenon_cpu_kernels::rows::Encoding;
