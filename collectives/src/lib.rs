//! Tenon's groups and collectives. Programs use them through the `tenon` crate.
//!
//! An [`Operation`] says what to do, and a [`Group`] carries it out: it checks the arguments,
//! chooses an [`Algorithm`], and has the executor run that algorithm's plan.

mod algorithms;
mod buffers;
mod descriptor;
#[doc(hidden)]
pub mod device;
pub mod ep;
mod executor;
mod group;
mod operation;
#[doc(hidden)]
pub mod plan;
mod reduction;
mod request;
mod scalar;
mod scope;

pub use buffers::{Input, On, Output};
#[doc(inline)]
pub use device::DevicePath;
pub use executor::Received;
pub use group::Group;
pub use operation::{Operation, Source, Split};
#[doc(inline)]
pub use plan::Algorithm;
pub use reduction::Reduction;
pub use request::Request;
#[doc(hidden)]
pub use scalar::Scalar;
pub use scope::{Scope, ScopedRequest};
