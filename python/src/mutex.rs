//! Locks for the state that Python's threads share.
//!
//! State that is held only briefly is behind a standard mutex, which [`lock`] takes. State that is
//! held while a call waits for peers is behind an [`InterruptibleMutex`].

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tenon::Result;
use tenon_bootstrap::interrupt;
use tenon_transport_core::net::forks;
use tenon_transport_core::parse::LONGEST;

use crate::error::invalid;

/// Locks `mutex`, even if a panic has poisoned it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An id that differs among the threads that are alive.
#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// A mutex to be locked inside [`blocking`](crate::wait::blocking), whose wait a signal can end.
///
/// It returns an error where a standard mutex would hang: in a forked child, and in a signal
/// handler that runs on the thread which holds the lock.
pub(crate) struct InterruptibleMutex<T> {
    slot: Mutex<Slot<T>>,
    returned: Condvar,
    /// The count of forks when it was made. A child process has a higher one.
    forks: u64,
}

struct Slot<T> {
    /// `None` while a guard has it.
    value: Option<Box<T>>,
    holder: usize,
    waiting: usize,
}

impl<T> InterruptibleMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        let slot = Mutex::new(Slot { value: Some(Box::new(value)), holder: 0, waiting: 0 });
        Self { slot, returned: Condvar::new(), forks: forks() }
    }

    /// Waits for the lock with no timeout of its own, since the holder's call has one.
    #[inline]
    pub(crate) fn lock(&self) -> Result<Guard<'_, T>> {
        self.lock_within(LONGEST)?.ok_or_else(|| invalid("another thread is still using this"))
    }

    /// Waits for the lock for at most `limit`, and returns `None` if the time runs out.
    pub(crate) fn lock_within(&self, limit: Duration) -> Result<Option<Guard<'_, T>>> {
        self.check_process()?;
        let mut since = None;
        loop {
            let mut slot = lock(&self.slot);
            if let Some(value) = slot.value.take() {
                slot.holder = this_thread();
                return Ok(Some(Guard { mutex: self, value: Some(value) }));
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

pub(crate) struct Guard<'a, T> {
    mutex: &'a InterruptibleMutex<T>,
    value: Option<Box<T>>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only the destructor takes it")
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only the destructor takes it")
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        let mut slot = lock(&self.mutex.slot);
        slot.value = self.value.take();
        if slot.waiting > 0 {
            self.mutex.returned.notify_all();
        }
    }
}
