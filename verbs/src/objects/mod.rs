//! Owning wrappers of libibverbs' objects, all built on [`Handle`].
//!
//! Each wrapper keeps alive the objects that it was made from, so wrappers may be dropped in any
//! order. One that is dropped in a forked child destroys nothing, since the object belongs to the
//! parent. Registered memory is freed only once the card provably cannot reach it.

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

/// Owns one C object of libibverbs or of a vendor's library. Dropping the handle destroys the
/// object, except in a forked child.
pub struct Handle<T> {
    raw: NonNull<T>,
    /// The object's destructor. `None` once it has been called, whether or not it succeeded.
    destroy: Option<unsafe extern "C" fn(*mut T) -> c_int>,
    /// The process's count of forks when the object was made. A child has another.
    forks: u64,
}

// SAFETY: libibverbs lets any thread use any object, and locks what needs it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes ownership of the object that a C call has just returned.
    ///
    /// # Safety
    /// `raw` must be null, or a new object that `destroy` destroys, on any thread.
    ///
    /// # Errors
    /// The call's `errno`, if `raw` is null.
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

    /// Whether this process is a forked child of the one that made the object.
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

/// Converts the status of a verbs call, which is zero or an error number. Some providers negate the
/// number, and some return -1 and set `errno`.
///
/// # Errors
/// The error that a nonzero `code` stands for.
#[inline]
pub fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Makes an event descriptor non-blocking, so that its events can be read until none is left.
fn set_nonblocking(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
    Ok(fcntl_setfl(descriptor, fcntl_getfl(descriptor)? | OFlags::NONBLOCK)?)
}
