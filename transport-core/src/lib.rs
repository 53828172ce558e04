//! The base of Tenon: what a transport implements, and the engine that runs on top of it.

mod auth;
mod config;
mod control;
mod error;
pub mod net;
mod rendezvous;
mod store;

pub use config::{Config, Settings, parse_size};
pub use error::{Error, ErrorKind, Result};
pub use store::{MemoryStore, Store, TcpStore};

/// The version of everything that ranks send each other. Ranks of one job must agree on it.
pub const WIRE_VERSION: u8 = 1;
