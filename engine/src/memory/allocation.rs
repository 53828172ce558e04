//! Elements in memory that the library owns.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use tenon_transport_core::{Error, ErrorKind, Memory, Result};

use crate::memory::Registration;

/// Zeroed elements that start on a page and stay where they are. It is a slice to every call, and
/// can be given to a request like a `Vec`. Over RDMA, its world moves it with no copy.
pub struct Allocation<T> {
    memory: Memory,
    len: usize,
    _registrations: Vec<Registration>,
    element: PhantomData<T>,
}

impl<T: Pod> Allocation<T> {
    pub(crate) fn new(
        len: usize,
        register: impl FnOnce(&Memory) -> Result<Vec<Registration>>,
    ) -> Result<Self> {
        let memory = Memory::zeroed(len.saturating_mul(size_of::<T>()))?;
        if !memory.as_ptr().cast::<T>().is_aligned() {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "the element type is aligned to more than a page",
            ));
        }
        Ok(Self { _registrations: register(&memory)?, memory, len, element: PhantomData })
    }
}

impl<T: Pod> Deref for Allocation<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is aligned, and holds `len` elements. A device touches it only for a
        // call, which borrows or owns it until the device has stopped.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Allocation<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> AsRef<[T]> for Allocation<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for Allocation<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> fmt::Debug for Allocation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocation").field("len", &self.len).finish()
    }
}
