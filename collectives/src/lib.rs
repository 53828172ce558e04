//! Tenon's groups and collectives. Programs use them through the `tenon` crate.
//!
//! An [`Operation`] says what to do, and a [`Group`] carries it out: it checks the arguments,
//! chooses an [`Algorithm`](tenon_plans::Algorithm), and has the executor run that algorithm's plan.
//!
//! The `tenon` crate re-exports the types at this crate's root. The modules [`ext`] and [`device`]
//! are for Tenon's other crates.

mod buffers;
mod descriptor;
pub mod device;
mod device_slot;
mod error;
mod executor;
pub mod ext;
mod group;
mod operation;
mod reduction;
mod request;
mod scalar;

pub use buffers::{Input, On, Output};
#[doc(inline)]
pub use device::DevicePath;
pub use executor::Received;
pub use group::{Group, Scope, ScopedRequest};
pub use operation::{Operation, Source, Split};
pub use reduction::Reduction;
pub use request::Request;
