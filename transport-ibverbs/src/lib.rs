//! Tenon's RDMA transport, for InfiniBand and RoCE cards of any vendor.
//!
//! A pair is a reliable queue pair that writes into a ring on the other side, under credits.
//! Registered buffers are sent from, and put into, with no copy. libibverbs is loaded on first use,
//! so a program that has this transport built in also starts on a host without it.
//!
//! ```
//! use tenon::Registry;
//! use tenon::transport::ibverbs::IbverbsDevice;
//!
//! let registry = Registry::new().with_rails("ibverbs", IbverbsDevice::open);
//! ```

#![cfg(target_os = "linux")]

mod address;
mod buffer;
mod connection;
mod counters;
mod device;
mod door;
mod flow;
mod hub;
pub mod keys;
mod pair;

pub use counters::{Counter, Counters};
pub use device::IbverbsDevice;
