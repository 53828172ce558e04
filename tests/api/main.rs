//! The public API, over shm, tcp and both, with ranks as threads or as real processes.
//!
//! These suites share one binary, so that their common code is compiled once and the tests that
//! mostly wait overlap with those that compute. `cargo test --test api shrink::` runs one of them.

#[path = "../common/mod.rs"]
mod common;

mod bad_input;
mod closing;
mod collectives;
#[cfg(all(feature = "shm", feature = "tcp"))]
mod connecting;
mod delivery;
mod faults;
mod groups;
mod grow;
mod interrupts;
mod merge;
mod messages;
mod mismatches;
mod numerics;
mod overlap;
mod point_to_point;
mod security;
mod shrink;
mod soundness;
mod transport_keys;
