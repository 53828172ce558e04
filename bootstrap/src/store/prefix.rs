//! A namespace within another store.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use tenon_transport_core::Result;

use super::Store;

/// The keys of another store that start with a prefix and a slash, as in PyTorch's `PrefixStore`.
///
/// ```
/// use std::sync::Arc;
/// use tenon::store::{MemoryStore, PrefixStore};
///
/// let shared = Arc::new(MemoryStore::new());
/// let [actors, learners] = ["actors", "learners"].map(|job| PrefixStore::new(job, shared.clone()));
/// ```
#[derive(Clone)]
pub struct PrefixStore {
    prefix: String,
    inner: Arc<dyn Store>,
}

impl PrefixStore {
    /// A store whose `key` is `prefix/key` in `inner`.
    pub fn new(prefix: impl Into<String>, inner: Arc<dyn Store>) -> Self {
        Self { prefix: prefix.into(), inner }
    }

    fn key(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }
}

#[async_trait]
impl Store for PrefixStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.inner.set(&self.key(key), value).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.inner.get(&self.key(key)).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.inner.add(&self.key(key), delta).await
    }

    fn is_local(&self) -> bool {
        self.inner.is_local()
    }

    fn server(&self) -> Option<(String, u16)> {
        self.inner.server()
    }
}

impl fmt::Debug for PrefixStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrefixStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
