//! Tenon's transport for puts that GPU kernels start by themselves.
//!
//! Connections and messages are those of the ibverbs transport. What this adds is a
//! [`RmaChannel`](tenon_transport_core::rma::RmaChannel), in one of two modes. In `proxy`, kernels or threads
//! describe their writes in a ring, and a thread posts them, on any card. In `direct`, kernels drive
//! the card's own queues. **Direct mode is experimental, and has not run on hardware.**

#![cfg(target_os = "linux")]

mod device;
mod direct;
pub mod keys;
mod lanes;
mod proxy;

pub use device::IbgdaDevice;
pub use direct::provider as direct_provider;
