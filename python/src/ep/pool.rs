//! The memory of the rows that a dispatch returns to Python as arrays.
//!
//! It goes back to its exchange's pool when the last of those arrays has gone, since the page
//! faults of new memory would cost more than a dispatch.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::Pod;
use pyo3::prelude::*;
use tenon::Result;
use tenon::ep::Rows;

use crate::mutex::lock;

/// An address, and a number of bytes.
type Span = (usize, usize);

/// Keeps the memory of some rows alive, and out of any other dispatch.
#[pyclass(frozen, module = "tenon._tenon")]
pub(crate) struct RowsMemory {
    /// The values, offsets, counts, weights and scales.
    #[pyo3(get)]
    spans: [Span; 5],
    _rows: Box<dyn Any + Send + Sync>,
}

/// The rows that no Python array refers to, which later dispatches reuse.
pub(super) struct RowsPool<R: Pod>(Arc<Mutex<Vec<Rows<R>>>>);

/// Rows that return to their pool when they are dropped.
struct PooledRows<R: Pod> {
    rows: Rows<R>,
    pool: Weak<Mutex<Vec<Rows<R>>>>,
}

impl<R: Pod + Send + Sync> RowsPool<R> {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// Takes rows from the pool, or new ones, and has `dispatch` fill them.
    pub(super) fn fill<V>(
        &self,
        dispatch: impl FnOnce(&mut Rows<R>) -> Result<V>,
    ) -> Result<(RowsMemory, V)> {
        fn span<E>(part: *const [E]) -> Span {
            (part.expose_provenance(), part.len() * size_of::<E>())
        }
        let rows = lock(&self.0).pop().unwrap_or_default();
        let mut pooled = Box::new(PooledRows { rows, pool: Arc::downgrade(&self.0) });
        let rows = &mut pooled.rows;
        let filled = dispatch(rows)?;
        let spans = [
            span(std::ptr::from_mut(rows.values_mut())),
            span(rows.offsets()),
            span(rows.counts()),
            span(rows.weights()),
            span(rows.scales()),
        ];
        Ok((RowsMemory { spans, _rows: pooled }, filled))
    }
}

impl<R: Pod> Drop for PooledRows<R> {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever.
        if let Some(pool) = self.pool.upgrade()
            && let Ok(mut idle) = pool.try_lock()
        {
            idle.push(std::mem::take(&mut self.rows));
        }
    }
}
