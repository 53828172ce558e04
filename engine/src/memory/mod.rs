//! Memory that the engine owns: allocated for users, registered with devices, or mapped from peers.

mod allocation;
pub(crate) mod heap;
mod mapping;
mod regions;

pub use allocation::Allocation;
pub(crate) use mapping::{CACHE_LINE_PAIR, Mapping};
pub use regions::Registration;
pub(crate) use regions::{Part, Regions};
