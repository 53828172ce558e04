//! Resizes the caller's vector for a message whose length was not known in advance.

use bytemuck::Pod;

use super::Span;

/// [`resize_vec`] for some element type.
pub(crate) type Resize = unsafe fn(Span, usize) -> Option<Span>;

/// Resizes a vector to hold `bytes` bytes, and returns its elements, whose values are unspecified.
/// If there is no memory it returns `None`, and leaves the vector as it was.
///
/// # Safety
/// `vector` must start at a `Vec<T>` that is valid for writing, and that nothing else is using.
pub(crate) unsafe fn resize_vec<T: Pod>(vector: Span, bytes: usize) -> Option<Span> {
    // SAFETY: the caller's promise.
    let vector = unsafe { &mut *vector.start().cast::<Vec<T>>() };
    let len = bytes.div_ceil(size_of::<T>().max(1));
    if len <= vector.capacity() {
        vector.resize(len, T::zeroed());
    } else {
        // Unlike growing the vector, this copies nothing and touches no page. That matters because
        // it runs under the engine's lock.
        *vector = bytemuck::allocation::try_zeroed_vec(len).ok()?;
    }
    Some(Span::of_mut(vector))
}
