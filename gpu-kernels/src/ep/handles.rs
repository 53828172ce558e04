//! The device memory of a handle, and when another dispatch may have it.
//!
//! A graph writes and reads a handle's memory at every replay, long after the handle has been
//! dropped. So memory that a capture has used stays in the exchange's pool for good. The one
//! exception is within that capture, whose calls are always replayed together and in order: the
//! layers of a model can then share one handle's memory, as they do outside a graph.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::GpuBuffer;

/// The routing tables of a handle.
#[derive(Debug, Default)]
pub struct HandleMemory {
    pub(super) tables: Option<GpuBuffer<u8>>,
    graphs: Mutex<Graphs>,
}

/// Which graphs refer to the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Graphs {
    #[default]
    None,
    /// Only the one from the capture with this id, which fills the tables before it reads them.
    Only(u64),
    /// One that reads what was dispatched outside it.
    Others,
}

impl HandleMemory {
    /// Whether a dispatch may take the memory over, in the `capture` with that id or in none.
    pub(super) fn is_free_for(&self, capture: Option<u64>) -> bool {
        match *self.graphs() {
            Graphs::None => true,
            Graphs::Only(id) => capture == Some(id),
            Graphs::Others => false,
        }
    }

    /// Notes that a dispatch, for which the memory is free, fills the tables.
    pub(super) fn note_dispatch(&self, capture: Option<u64>) {
        *self.graphs() = capture.map_or(Graphs::None, Graphs::Only);
    }

    /// Notes that a later call uses the tables.
    pub(super) fn note_use(&self, capture: Option<u64>) {
        let mut graphs = self.graphs();
        if capture.is_some_and(|id| *graphs != Graphs::Only(id)) {
            *graphs = Graphs::Others;
        }
    }

    fn graphs(&self) -> MutexGuard<'_, Graphs> {
        self.graphs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
