//! The memory that a thread multiplies in, and what happens when there is none.
//!
//! A thread reserves all that it could need before it claims any work, so it either does nothing or
//! finishes what it claims. [`batch`](super::batch) cannot return an error, but `Problem::new`
//! can. So that reserves one *fallback* scratch for the process, to be used if no thread has
//! memory.

use std::cell::RefCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::error::{Error, zeros};
use super::panel::{PANEL, Words};
use crate::threads::lock;

thread_local! {
    static OWN: RefCell<Scratch> = const { RefCell::new(Scratch::EMPTY) };
}

static FALLBACK: Mutex<Scratch> = Mutex::new(Scratch::EMPTY);
/// The room in the fallback, which can be read without its lock.
static FALLBACK_LENGTH: AtomicUsize = AtomicUsize::new(0);

/// Room for some [`Words`]. It is allocated unaligned, because only then does the allocator leave
/// zeroed pages untouched, so that those which no call needs cost only address space.
struct Scratch(Vec<u32>);

impl Scratch {
    const EMPTY: Self = Self(Vec::new());

    /// At least `length`. After an error it has all the room that it had.
    fn reserve(&mut self, length: usize) -> Result<&mut [Words], Error> {
        if self.words().len() < length {
            self.0 = zeros(length.saturating_add(1).saturating_mul(PANEL), "working space")?;
        }
        Ok(self.words())
    }

    fn words(&mut self) -> &mut [Words] {
        bytemuck::pod_align_to_mut(&mut self.0).1
    }
}

/// Calls `work` with this thread's scratch, if that can be given `length`.
pub(super) fn with_own(length: usize, work: impl Fn(&mut [Words])) -> Result<(), Error> {
    let work = |scratch: &mut Scratch| scratch.reserve(length).map(&work);
    // On a thread that is exiting, the thread-local may already have been destroyed.
    OWN.try_with(|own| work(&mut own.borrow_mut()))
        .unwrap_or_else(|_| work(&mut { Scratch::EMPTY }))
}

/// Gives the fallback room for `length`, for as long as the process lives.
pub(super) fn reserve_fallback(length: usize) -> Result<(), Error> {
    if FALLBACK_LENGTH.load(Ordering::Acquire) < length {
        lock(&FALLBACK).reserve(length)?;
        FALLBACK_LENGTH.fetch_max(length, Ordering::Release);
    }
    Ok(())
}

/// Calls `work` with the fallback, once no other thread is using it.
pub(super) fn with_fallback(work: impl FnOnce(&mut [Words])) {
    work(lock(&FALLBACK).words());
}
