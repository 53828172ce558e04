//! The base of Tenon: what a transport implements, and the engine that runs on top of it.

mod error;

pub use error::{Error, ErrorKind, Result};

/// The version of everything that ranks send each other. Ranks of one job must agree on it.
pub const WIRE_VERSION: u8 = 1;
