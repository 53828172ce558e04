//! The memory that a thread multiplies in, and what happens when there is none.
//!
//! A thread reserves all that it could need before it claims any work, so it either does nothing or
//! finishes what it claims. [`batch`](super::batch) cannot return an error, but `Problem::new`
//! can. So that reserves one *fallback* scratch for the process, to be used if no thread has
//! memory.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::Error;
use super::microkernel::BLOCK_WIDTH;
use super::simd::{LINE, Line};

/// The most rows that are packed at once. With this many, reading `W` again costs next to nothing.
pub(super) const ROWS: usize = 256;

thread_local! {
    static OWN: RefCell<Scratch> = const { RefCell::new(Scratch::new()) };
}

/// The fallback's pages are untouched, and so cost only address space, until it is first used.
static FALLBACK: Mutex<Scratch> = Mutex::new(Scratch::new());
/// The lines that the fallback has room for, which can be read without its lock.
static FALLBACK_LINES: AtomicUsize = AtomicUsize::new(0);

/// Packed rows of `X`, and their sums for one block of `W`.
pub(super) struct Scratch {
    pub(super) x: Vec<Line>,
    pub(super) sums: Vec<[f32; BLOCK_WIDTH]>,
}

impl Scratch {
    const fn new() -> Self {
        Self { x: Vec::new(), sums: Vec::new() }
    }

    /// Makes room for `lines` of packed rows. After an error it has all the room that it had.
    fn reserve(&mut self, lines: usize) -> Result<(), Error> {
        let exhausted = |_| {
            Error::new(format!(
                "no memory for {} bytes of packed rows: free some, or raise the process's limit",
                lines.saturating_mul(LINE)
            ))
        };
        self.sums.try_reserve_exact(ROWS - self.sums.len()).map_err(exhausted)?;
        if self.x.capacity() < lines {
            let mut larger = Vec::new();
            larger.try_reserve_exact(lines).map_err(exhausted)?;
            self.x = larger;
        }
        Ok(())
    }
}

/// Calls `work` with this thread's scratch, if that can be given room for `lines`.
pub(super) fn with_own(lines: usize, work: impl Fn(&mut Scratch)) -> Result<(), Error> {
    let work = |scratch: &mut Scratch| scratch.reserve(lines).map(|()| work(scratch));
    // On a thread that is exiting, the thread-local may already have been destroyed.
    OWN.try_with(|own| work(&mut own.borrow_mut())).unwrap_or_else(|_| work(&mut Scratch::new()))
}

/// Gives the fallback room for `lines`, for as long as the process lives.
pub(super) fn reserve_fallback(lines: usize) -> Result<(), Error> {
    if FALLBACK_LINES.load(Ordering::Acquire) < lines.max(1) {
        with_fallback(|fallback| fallback.reserve(lines))?;
        FALLBACK_LINES.fetch_max(lines.max(1), Ordering::Release);
    }
    Ok(())
}

/// Calls `work` with the fallback, once no other thread is using it.
pub(super) fn with_fallback<R>(work: impl FnOnce(&mut Scratch) -> R) -> R {
    work(&mut FALLBACK.lock().unwrap_or_else(PoisonError::into_inner))
}
