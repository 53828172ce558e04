//! Memory whose lifetime is enforced by something other than the borrow checker.

use std::ptr::NonNull;

use bytemuck::Pod;

/// The address and length of some bytes, with no lifetime. Whoever holds one must keep them valid.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is only an address. Using it is unsafe, and any thread may read or write `Pod`.
unsafe impl Send for Span {}

impl Default for Span {
    fn default() -> Self {
        Self::new(NonNull::dangling().as_ptr(), 0)
    }
}

impl Span {
    /// The `len` bytes at `start`. Nothing is read or checked.
    #[inline]
    pub fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// A span that may only be read.
    pub(crate) fn of<T: Pod>(elements: &[T]) -> Self {
        Self::new(elements.as_ptr().cast_mut().cast(), size_of_val(elements))
    }

    pub(crate) fn of_mut<T: Pod>(elements: &mut [T]) -> Self {
        let len = size_of_val(elements);
        Self::new(elements.as_mut_ptr().cast(), len)
    }

    /// A span of an accelerator's memory, which may be neither read nor written from here.
    pub(crate) fn at(address: u64, len: usize) -> Self {
        Self::new(std::ptr::without_provenance_mut(address as usize), len)
    }

    pub(crate) fn start(self) -> *mut u8 {
        self.start
    }

    pub(crate) fn address(self) -> u64 {
        self.start.addr() as u64
    }

    /// The number of bytes.
    #[inline]
    #[allow(clippy::len_without_is_empty, reason = "a span is an address range, not a collection")]
    pub fn len(self) -> usize {
        self.len
    }

    /// The `len` bytes from `offset` on.
    ///
    /// # Panics
    /// If they do not lie within this span.
    #[inline]
    #[must_use]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a plan went out of bounds");
        Self::new(self.start.wrapping_add(offset), len)
    }

    /// The bytes, for reading.
    ///
    /// # Safety
    /// The memory must stay valid, and nothing may write to it, while the result is in use.
    #[inline]
    pub unsafe fn read<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// The bytes, for writing.
    ///
    /// # Safety
    /// The memory must be writable and stay valid, and nothing else may touch it, while the result
    /// is in use.
    #[inline]
    pub unsafe fn write<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

/// A box that, unlike `Box`, may be moved while spans point into its value.
pub(crate) struct Pinned<B>(NonNull<B>);

// SAFETY: it owns its value as a `Box` would, and gives no shared access to it.
unsafe impl<B: Send> Send for Pinned<B> {}
// SAFETY: a shared reference to it allows nothing.
unsafe impl<B> Sync for Pinned<B> {}

impl<B> Pinned<B> {
    /// Pins `value`, and returns what `look` makes of it in its final place.
    pub(crate) fn new<T>(value: B, look: impl FnOnce(&mut B) -> T) -> (Self, T) {
        let mut pinned = Self(NonNull::from(Box::leak(Box::new(value))));
        // SAFETY: the value is live, and nothing else points to it yet.
        let seen = look(unsafe { pinned.0.as_mut() });
        (pinned, seen)
    }

    pub(crate) fn into_inner(self) -> B {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: the pointer came from a box, and `drop` will not free it again.
        *unsafe { Box::from_raw(this.0.as_ptr()) }
    }
}

impl<B> Drop for Pinned<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box that has not been freed.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
