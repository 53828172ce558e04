//! Owning wrappers of libibverbs' objects.
//!
//! Each keeps alive what it was made from, so they may be dropped in any order. One that is dropped
//! in a forked child destroys nothing, since the object is the parent's. Memory goes back only once
//! the card provably cannot reach it, and is otherwise leaked.

mod completion;
mod context;
mod library;
mod parent;
mod path;
mod queue_pair;
mod region;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub use completion::{CompletionChannel, CompletionQueue};
pub use context::{Context, Event, PortAttributes, ProtectionDomain};
pub use library::Library;
pub use parent::{ParentDomain, ring_pages};
pub use path::{AddressHandle, ConnectAttempts, Endpoint, Path, Route};
pub use queue_pair::{Capacity, Modify, Operation, QueuePair, ReceiveRequest, SendRequest};
pub use region::{MemoryRegion, Segment};
use tenon_transport_core::net::forks;

/// An object of the library, destroyed on drop by the process that made it.
pub struct Handle<T> {
    raw: NonNull<T>,
    /// Taken by the first attempt.
    destroy: Option<unsafe extern "C" fn(*mut T) -> c_int>,
    forks: u64,
}

// SAFETY: libibverbs lets any thread use any object, and locks what needs it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what a call has just returned, and its `errno` if that is null.
    ///
    /// # Safety
    /// `raw` must be null, or a new object that `destroy` destroys.
    pub unsafe fn new(
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy: Some(destroy), forks: forks() })
    }

    /// The C object.
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }

    fn is_inherited(&self) -> bool {
        self.forks != forks()
    }

    /// Destroys the object ahead of the drop, and returns whether it is gone.
    ///
    /// # Safety
    /// The pointer must not be used again.
    unsafe fn destroy(&mut self) -> bool {
        let destroy = self.destroy.take().filter(|_| !self.is_inherited());
        // SAFETY: the object is live, since `destroy` had not been taken.
        destroy.is_some_and(|destroy| unsafe { destroy(self.as_ptr()) } == 0)
    }
}

impl<T> std::fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.raw.fmt(f)
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        unsafe { self.destroy() };
    }
}

/// Reads the result of a call that returns an error number. Some providers negate it, and some
/// return -1 and set `errno`.
#[inline]
pub fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Events are read until none is left, which must not block.
fn never_block(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
    Ok(fcntl_setfl(descriptor, fcntl_getfl(descriptor)? | OFlags::NONBLOCK)?)
}
