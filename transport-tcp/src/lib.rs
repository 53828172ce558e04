//! Tenon's TCP transport, over IPv4 or IPv6.
//!
//! ```
//! use tenon_transport_core::Registry;
//! use tenon_transport_tcp::TcpDevice;
//!
//! let registry = Registry::new().with_rails("tcp", TcpDevice::open);
//! ```

#![forbid(unsafe_code)]

mod device;
mod pair;

pub use device::TcpDevice;
