//! Tenon's transport for puts that GPU kernels start by themselves.
//!
//! [`IbgdaDevice`] wraps the ibverbs device, which carries its connections and messages. What it
//! adds is the [`RmaChannel`](tenon_transport_core::rma::RmaChannel), in one of two modes. In
//! `proxy`, kernels or threads describe their writes in a FIFO, and a host thread posts them, on
//! any card. In `direct`, kernels drive the card's own queues. **Direct mode is experimental, and
//! has not run on hardware.**
//!
//! ```
//! use tenon::Registry;
//! use tenon::transport::ibgda::IbgdaDevice;
//!
//! let registry = Registry::new().with_rails("ibgda", IbgdaDevice::open);
//! ```

#![cfg(target_os = "linux")]

mod device;
mod direct;
pub mod keys;
mod proxy;
mod setup;

pub use device::IbgdaDevice;
pub use direct::provider as direct_provider;
