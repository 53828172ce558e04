//! How a call blocks: without the GIL, and with an ear for signals.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tenon::Result;
use tenon_bootstrap::interrupt;
use tenon_transport_core::net::forks;
use tenon_transport_core::parse::LONGEST;

use crate::error::{invalid, raise};
use crate::exit;

/// Runs `body` without the GIL. Signal handlers run during its waits, and one that raises breaks
/// them off.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    body: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let (result, raised) = unless(py, || false, body);
    raised.map_or_else(|| result.map_err(|error| raise(py, error)), Err)
}

/// Like [`blocking`], and breaks the waits off if `stop` too. Returns what a handler raised.
#[inline]
pub(crate) fn unless<T: Send>(
    py: Python<'_>,
    stop: impl Fn() -> bool + Send,
    body: impl FnOnce() -> T + Send,
) -> (T, Option<PyErr>) {
    py.detach(move || {
        let raised = Cell::new(None);
        let signalled = || {
            let exception = exit::attach(|py| py.check_signals().err()).flatten();
            exception.map(|exception| raised.set(Some(exception))).is_some()
        };
        let result = interrupt::interruptible(&|| signalled() || stop(), body);
        (result, raised.take())
    })
}

/// Drops, without the GIL, what may be the last handle on a job: leaving waits for the peers.
pub(crate) fn dispose(handle: impl Send) {
    Python::try_attach(|py| py.detach(|| drop(handle)));
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Differs among the threads that are alive.
#[inline]
pub(crate) fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// A value that threads use in turn, inside [`blocking`]. Unlike a mutex it can be interrupted, and
/// it refuses a forked child, or a signal handler of the thread that has it, which would hang.
pub(crate) struct Turn<T> {
    slot: Mutex<Slot<T>>,
    returned: Condvar,
    forks: u64,
}

struct Slot<T> {
    value: Option<Box<T>>,
    holder: usize,
    waiting: usize,
}

impl<T> Turn<T> {
    pub(crate) fn new(value: T) -> Self {
        let slot = Mutex::new(Slot { value: Some(Box::new(value)), holder: 0, waiting: 0 });
        Self { slot, returned: Condvar::new(), forks: forks() }
    }

    /// Waits for as long as the holder's own timeout allows.
    #[inline]
    pub(crate) fn take(&self) -> Result<Held<'_, T>> {
        self.take_within(LONGEST)?.ok_or_else(|| invalid("another thread is still using this"))
    }

    pub(crate) fn take_within(&self, limit: Duration) -> Result<Option<Held<'_, T>>> {
        self.check_process()?;
        let mut since = None;
        loop {
            let mut slot = lock(&self.slot);
            if let Some(value) = slot.value.take() {
                slot.holder = this_thread();
                return Ok(Some(Held { turn: self, value: Some(value) }));
            }
            let left = limit.saturating_sub(since.get_or_insert_with(Instant::now).elapsed());
            if left.is_zero() {
                return Ok(None);
            }
            if slot.holder == this_thread() {
                return Err(invalid("a signal handler may not use what its thread is waiting on"));
            }
            slot.waiting += 1;
            let woken = self.returned.wait_timeout(slot, interrupt::bound(left));
            woken.unwrap_or_else(PoisonError::into_inner).0.waiting -= 1;
            interrupt::check()?;
        }
    }

    /// Fails in a forked child.
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.forks != forks() {
            return Err(invalid("this world belongs to the parent process; connect after forking"));
        }
        Ok(())
    }

    /// The value, unless a thread had it when this process was forked.
    pub(crate) fn get_mut(&mut self) -> Option<&mut T> {
        self.slot.get_mut().ok()?.value.as_deref_mut()
    }
}

pub(crate) struct Held<'a, T> {
    turn: &'a Turn<T>,
    value: Option<Box<T>>,
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only the destructor takes it")
    }
}

impl<T> DerefMut for Held<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only the destructor takes it")
    }
}

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        let mut slot = lock(&self.turn.slot);
        slot.value = self.value.take();
        if slot.waiting > 0 {
            self.turn.returned.notify_all();
        }
    }
}
