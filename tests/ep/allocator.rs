//! This test program's allocator, which counts, and refuses when it is told to.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The least size of an allocation that may be refused.
const LARGE: usize = 32 << 10;

/// The bytes that the process holds, and the most that it has held.
static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    pub(crate) static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    pub(crate) static LARGEST: Cell<usize> = const { Cell::new(0) };
    /// How many large allocations this thread is granted before one is refused. That resets it.
    pub(crate) static REFUSE_AFTER: Cell<Option<usize>> = const { Cell::new(None) };
    static FREED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

/// Counts an allocation, unless it is to be refused.
fn admit(layout: Layout) -> bool {
    if let Some(left) = REFUSE_AFTER.get().filter(|_| layout.size() >= LARGE) {
        REFUSE_AFTER.set(left.checked_sub(1));
        if left == 0 {
            return false;
        }
    }
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    LARGEST.set(LARGEST.get().max(layout.size()));
    PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed).wrapping_add(layout.size()), Relaxed);
    true
}

// SAFETY: it returns null, or passes the call on to the system's allocator. With no `realloc` of its
// own, a list that grows holds its old and its new memory at once, which is the worst case.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        if admit(layout) { unsafe { System.alloc(layout) } } else { null_mut() }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        if admit(layout) { unsafe { System.alloc_zeroed(layout) } } else { null_mut() }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        FREED.set(FREED.get() + layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs `work`, and returns the most that the whole process held meanwhile beyond what it had.
pub(crate) fn peak_of<R>(work: impl FnOnce() -> R) -> (R, usize) {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    (work(), PEAK.load(Relaxed) - before)
}

/// Drops `value`, and returns the bytes that it held.
pub(crate) fn held_by<V>(value: V) -> usize {
    let before = FREED.get();
    drop(value);
    FREED.get() - before
}
