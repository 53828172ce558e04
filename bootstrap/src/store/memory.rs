//! A store for ranks that are threads of one process.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use tenon_transport_core::Result;

use super::{Store, no_counter, sum};

/// A store for ranks that are threads of one process. Clones share their contents.
///
/// ```
/// use std::sync::Arc;
/// use tenon::Config;
/// use tenon::store::MemoryStore;
///
/// let store = Arc::new(MemoryStore::new());
/// let configs = [0, 1].map(|rank| Config::new().rank(rank).size(2).with_store(store.clone()));
/// ```
#[derive(Clone, Debug, Default)]
pub struct MemoryStore(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<String, Vec<u8>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.entries().insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.entries().get(key).cloned())
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let mut entries = self.entries();
        let total = sum(entries.get(key).map(Vec::as_slice), delta)
            .ok_or_else(|| no_counter(key, delta))?;
        entries.insert(key.to_owned(), total.to_string().into_bytes());
        Ok(total)
    }

    fn is_local(&self) -> bool {
        true
    }
}
