//! Tenon's TCP transport, over IPv4 or IPv6.
//!
//! ```
//! use tenon::Registry;
//! use tenon::transport::tcp::TcpDevice;
//!
//! let registry = Registry::new().with_rails("tcp", TcpDevice::open);
//! ```

#![forbid(unsafe_code)]

mod device;
mod pair;

pub use device::TcpDevice;
