//! Tenon moves tensors between processes. A library is written once, and its user picks the wire
//! with a string.
//!
//! ```
//! # fn main() -> tenon::Result<()> {
//! let config: tenon::Config = r#"transport="tcp" interface="127.0.0.1""#.parse()?;
//! let mut world = tenon::connect(config)?; // rank, size and store come from the launcher
//!
//! let mut gradients = vec![1.0f32; 1024];
//! world.all_reduce(&mut gradients, tenon::Op::Sum)?;
//! assert_eq!(gradients[0], world.size() as f32);
//! # Ok(()) }
//! ```
//!
//! [`Group`] has the collectives, and [`Config`] the settings. To add a wire of your own, see
//! [`transport`].
//!
//! # Stability
//!
//! What this crate documents keeps working in later releases. That leaves out the crates beneath
//! it, and `transport::verbs`, which follows libibverbs. Traits grow only by methods with defaults.
//! [`Pod`] is bytemuck 1's, `f16` and `bf16` are half 2's, `transport::net::Socket` is
//! socket2 0.6's, and stores use async-trait 0.1. The ranks of a job must all run one release.

#![forbid(unsafe_code)]

pub use bytemuck::Pod;
pub use tenon_bootstrap::{Config, IbgdaMode};
pub use tenon_collectives::{
    DevicePath, Group, Input, On, Operation, Output, Received, Reduction, Request, Scope,
    ScopedRequest, Source, Split,
};
pub use tenon_cpu_kernels::{
    DType, E4m3, E4m3Fnuz, Element, Float, Fp8, Fp8Format, Op, UnknownName, bf16, f16,
};
pub use tenon_engine::{Allocation, Payload, Traffic, Window};
pub use tenon_plans::Algorithm;
#[cfg(feature = "testkit")]
pub use tenon_testkit as testkit;
#[cfg(feature = "testkit")]
pub use tenon_testkit::conformance;
pub use tenon_transport_core::{Error, ErrorKind, Registry, Result};

/// Where ranks find each other.
///
/// The `store` setting picks a built-in store. To meet through anything else, implement
/// [`Store`](store::Store) and pass it to [`Config::with_store`]:
///
/// ```
/// use std::sync::Arc;
/// use tenon::store::{MemoryStore, Store, async_trait};
///
/// struct Logged(MemoryStore);
///
/// #[async_trait]
/// impl Store for Logged {
///     async fn set(&self, key: &str, value: &[u8]) -> tenon::Result<()> {
///         eprintln!("set {key}");
///         self.0.set(key, value).await
///     }
///     async fn get(&self, key: &str) -> tenon::Result<Option<Vec<u8>>> {
///         self.0.get(key).await
///     }
///     async fn add(&self, key: &str, delta: i64) -> tenon::Result<i64> {
///         self.0.add(key, delta).await
///     }
/// }
///
/// let store = Arc::new(Logged(MemoryStore::new()));
/// let config = tenon::Config::new().rank(0).size(2).with_store(store);
/// ```
pub mod store {
    pub use async_trait::async_trait;
    #[cfg(feature = "redis")]
    pub use tenon_bootstrap::store::RedisStore;
    pub use tenon_bootstrap::store::{FileStore, MemoryStore, PrefixStore, Store, TcpStore};
}

pub mod ep;
pub mod gemm;
#[cfg(feature = "gpu")]
pub mod gpu;
pub mod moe;
pub mod transport;

/// Joins the job that `config` and the environment describe, and returns the group of all its
/// ranks. With no rank or size in either, that is a world of one.
///
/// # Errors
/// As for [`Group::connect`]: a setting is wrong, no transport can be used, or the ranks do not meet.
pub fn connect(config: Config) -> Result<Group> {
    Group::connect(config, &registry())
}

/// The transports that are built in.
pub fn registry() -> Registry {
    let registry = Registry::new();
    #[cfg(feature = "tcp")]
    let registry = registry.with_rails("tcp", tenon_transport_tcp::TcpDevice::open);
    #[cfg(feature = "tls")]
    let registry = registry
        .with("tls", tenon_transport_tls::TlsDevice::open)
        .with_encryption("tls", tenon_transport_tls::TlsEncryption::open);
    #[cfg(all(feature = "shm", target_os = "linux"))]
    let registry = registry.with("shm", tenon_transport_shm::ShmDevice::open);
    #[cfg(all(feature = "ibverbs", target_os = "linux"))]
    let registry = registry.with_rails("ibverbs", tenon_transport_ibverbs::IbverbsDevice::open);
    #[cfg(all(feature = "ibgda", target_os = "linux"))]
    let registry = registry.with_rails("ibgda", tenon_transport_ibgda::IbgdaDevice::open);
    registry
}
