//! Tenon's shared-memory transport, for ranks on one Linux host.
//!
//! Each pair has a lock-free ring in each direction, and a Unix socket that carries descriptors
//! and wakes sleepers. Memory is anonymous (`memfd`) and sockets are abstract, so nothing outlives
//! the processes, however they end, and the size of `/dev/shm` does not matter.
//!
//! ```
//! use tenon::Registry;
//! use tenon::transport::shm::ShmDevice;
//!
//! let registry = Registry::new().with("shm", ShmDevice::open);
//! ```

#![cfg(target_os = "linux")]

mod buffer;
mod device;
mod pair;
mod ring;
mod socket;

// The ring takes its atomics from here, so that its models can supply others.
use std::sync::atomic;

pub use device::ShmDevice;
