//! How a kernel tells the host of a bad argument that only the GPU ever sees, such as a wrong offset
//! in device memory.
//!
//! Whoever launches such kernels owns a [`FaultRecord`], in mapped host memory. A kernel fills it only
//! while it is empty, and the host empties it only after reading it. Each stream that the owner has
//! used also checks the record whenever it is waited for. A stream holds none of the record's memory,
//! so starting to watch one allocates nothing on the GPU, and dropping the stream waits for nothing.

use std::io::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tenon_transport_core::{Error, Result};

use super::Pinned;
use super::layout::Layout;
use super::release::Deferred;
use crate::Gpu;

/// Turns the details that a kernel has recorded into an error.
pub(crate) type Explain = fn([u64; 5]) -> Error;

/// `FaultRecord` of `kernels/fault.cuh`.
#[repr(C)]
struct Words {
    found: AtomicU64,
    details: [AtomicU64; 5],
}

pub(crate) const LAYOUT: Layout = layout!(Words as "tenon::FaultRecord" { found, details });

/// Holds the first fault that its owner's kernels have found, until it has been reported.
pub(crate) struct FaultRecord {
    slot: Arc<Slot>,
    address: u64,
    _closer: Deferred<Closer>,
}

impl FaultRecord {
    pub(crate) fn new(gpu: &Gpu, explain: Explain) -> Result<Self> {
        let words = Pinned::new(gpu, size_of::<Words>())?;
        let address = words.address();
        let slot = Arc::new(Slot(Mutex::new(State::Open(words, explain))));
        Ok(Self { address, _closer: Deferred::new(Closer(gpu.clone(), slot.clone())), slot })
    }

    /// The address at which kernels see the record.
    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

/// The records that one stream checks.
#[derive(Debug, Default)]
pub(crate) struct Watched(Mutex<Vec<Arc<Slot>>>);

impl Watched {
    pub(crate) fn add(&self, record: &FaultRecord) {
        let mut slots = self.slots();
        slots.retain(|slot| {
            !Arc::ptr_eq(slot, &record.slot) && !matches!(*slot.lock(), State::Closed(None))
        });
        slots.push(record.slot.clone());
    }

    /// Fails once for each fault that a kernel has recorded. It does not wait.
    pub(crate) fn check(&self) -> Result<()> {
        self.slots().iter().find_map(|slot| slot.lock().take()).map_or(Ok(()), Err)
    }

    fn slots(&self) -> MutexGuard<'_, Vec<Arc<Slot>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a record's owner shares with streams. The last to drop it prints a fault that nobody took.
#[derive(Debug)]
struct Slot(Mutex<State>);

#[derive(Debug)]
enum State {
    Open(Pinned, Explain),
    /// The owner has been dropped, and its kernels have finished.
    Closed(Option<Error>),
}

impl Slot {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn take(&mut self) -> Option<Error> {
        let (words, explain) = match self {
            Self::Open(words, explain) => (words, explain),
            Self::Closed(error) => return error.take(),
        };
        // SAFETY: the bytes are aligned and initialised, and the host touches them only as atomics.
        let words = unsafe { &*words.memory().as_ptr().cast::<Words>() };
        (words.found.load(Acquire) != 0).then(|| {
            let details = words.details.each_ref().map(|word| word.load(Relaxed));
            words.found.store(0, Release);
            explain(details)
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(error) = self.lock().take() {
            // Unlike `eprintln!`, this cannot panic in a destructor.
            let _ = writeln!(std::io::stderr(), "tenon: on a stream that was dropped: {error}");
        }
    }
}

/// When dropped, waits for the kernels that may still fill a record, and frees its memory.
struct Closer(Gpu, Arc<Slot>);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.quiesce();
        let mut state = self.1.lock();
        let closed = State::Closed(state.take());
        let words = std::mem::replace(&mut *state, closed);
        // A free may wait, so it must not hold up a stream's check.
        drop(state);
        drop(words);
    }
}
