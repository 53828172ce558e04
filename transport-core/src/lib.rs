//! The base of Tenon: what a transport implements, and the engine that runs on top of it.

mod allocation;
mod auth;
mod clock;
mod config;
mod control;
mod cpus;
#[doc(hidden)]
pub mod engine;
mod error;
#[cfg(test)]
mod golden;
#[doc(hidden)]
pub mod interrupt;
#[cfg(feature = "log")]
mod log;
#[doc(hidden)]
pub mod net;
mod rails;
mod registry;
mod rendezvous;
mod store;
#[cfg(feature = "testkit")]
pub mod testkit;
mod topology;
mod transport;

pub use allocation::Allocation;
pub use config::{Config, IbgdaMode, Settings};
#[doc(hidden)]
pub use config::{LONGEST, parse_duration, parse_size};
#[doc(inline)]
pub use engine::{Payload, Traffic, Window};
pub use error::{Error, ErrorKind, Result};
pub use registry::Registry;
#[cfg(feature = "redis")]
pub use store::RedisStore;
pub use store::{FileStore, MemoryStore, PrefixStore, Store, TcpStore};
pub use transport::{
    Accelerator, Allocate, Buffer, Conduit, Device, DeviceInfo, DeviceSide, Feed, Initiate, Lend,
    Mapped, Memory, Pair, PairId, Put, Register, Share, Sleep,
};

/// The entry points of the targets in `fuzz/`.
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::config::trial::settings;
    pub use crate::engine::trial::{frames, notice};
    pub use crate::store::trial::requests;
}

/// The version of everything that ranks send each other. Ranks of one job must agree on it.
// The tests named `…_keep_their_…` pin it, and docs/configuration.md states it.
pub const WIRE_VERSION: u8 = 2;

/// Makes a property test try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), cases, failure_persistence: None, ..Config::default() }
}
