//! Expert parallelism: takes tokens to the ranks that hold their experts, and the results home.
//!
//! ```
//! use tenon_collectives::ep::{Exchange, Rows, Settings};
//!
//! # fn experts(rows: &mut Rows<f32>) {}
//! # fn example(world: &mut tenon_collectives::Group) -> tenon_transport_core::Result<()> {
//! let (hidden, top_k) = (64, 2);
//! let mut exchange = Exchange::<f32>::new(world, Settings::new(hidden, 8, top_k, 128))?;
//! let mut rows = Rows::<f32>::new();
//!
//! // One token, for experts 3 and 5.
//! let (token, mut output) = (vec![1.0; hidden], vec![0.0; hidden]);
//! let handle = exchange.dispatch(&token, &[3, 5], &[0.75, 0.25], &mut rows)?;
//! experts(&mut rows);
//! exchange.combine(&handle, rows.values(), &mut output)?;
//! # Ok(()) }
//! ```
//!
//! [`Exchange::on`] makes one for another [`Space`], such as a GPU's stream, with the same calls.

mod exchange;
mod footprint;
mod halves;
mod host;
#[doc(hidden)]
pub mod layout;
mod memory;
mod paths;
mod placement;
mod routing;
mod rows;
mod settings;
mod space;
mod team;

pub use exchange::{Exchange, refuse};
pub use footprint::Footprint;
pub use halves::{Combining, Dispatching};
pub use host::Host;
pub use placement::Placement;
pub use routing::Handle;
pub use rows::Rows;
pub use settings::{Mode, Settings};
pub use space::Space;
#[doc(inline)]
pub use tenon_cpu_kernels::rows::Encoding;

/// What another of Tenon's crates needs to add a [`Space`].
#[doc(hidden)]
pub mod backend {
    pub use super::footprint::Usage;
    pub use super::memory::{reserve, zeros};
    pub use super::paths::{Paths, pipeline};
    pub use super::placement::Replicas;
    pub use super::routing::Routing;
    pub use super::settings::{Budget, Plan};
    pub use super::space::{Courier, Sealed};
    pub use super::team::{Blame, Team, Violation, unknown_expert};
}
