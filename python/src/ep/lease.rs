//! Rows that Python's arrays lie in. They go back to their exchange when the last array has gone,
//! since the page faults of new memory would cost more than a dispatch.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::Pod;
use pyo3::prelude::*;
use tenon::Result;
use tenon::ep::Rows;

use crate::wait::lock;

/// An address, and a number of bytes.
type Span = (usize, usize);

/// Keeps the memory of some rows in being, and out of any other dispatch.
#[pyclass(frozen, module = "tenon._tenon")]
pub(crate) struct Lease {
    /// The values, offsets, counts, weights and scales.
    #[pyo3(get)]
    spans: [Span; 5],
    _loan: Box<dyn Any + Send + Sync>,
}

/// The rows that nothing refers to.
pub(super) struct Spares<R: Pod>(Arc<Mutex<Vec<Rows<R>>>>);

struct Loan<R: Pod> {
    rows: Rows<R>,
    home: Weak<Mutex<Vec<Rows<R>>>>,
}

impl<R: Pod + Send + Sync> Spares<R> {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// Lends out rows, once `fill` has filled them.
    pub(super) fn lend<V>(
        &self,
        fill: impl FnOnce(&mut Rows<R>) -> Result<V>,
    ) -> Result<(Lease, V)> {
        fn span<E>(part: *const [E]) -> Span {
            (part.expose_provenance(), part.len() * size_of::<E>())
        }
        let rows = lock(&self.0).pop().unwrap_or_default();
        let mut loan = Box::new(Loan { rows, home: Arc::downgrade(&self.0) });
        let rows = &mut loan.rows;
        let filled = fill(rows)?;
        let spans = [
            span(std::ptr::from_mut(rows.values_mut())),
            span(rows.offsets()),
            span(rows.counts()),
            span(rows.weights()),
            span(rows.scales()),
        ];
        Ok((Lease { spans, _loan: loan }, filled))
    }
}

impl<R: Pod> Drop for Loan<R> {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever.
        if let Some(home) = self.home.upgrade()
            && let Ok(mut spares) = home.try_lock()
        {
            spares.push(std::mem::take(&mut self.rows));
        }
    }
}
