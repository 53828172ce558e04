//! Allocations on the host whose size follows from the caller's settings. They fail with an error
//! where `vec!` and `push` would abort the process.

use std::cell::Cell;

use bytemuck::Zeroable;
use tenon_transport_core::{Error, Result};

use crate::error::invalid;

/// `len` zeros. Pages that are never touched cost nothing.
///
/// # Errors
/// `InvalidArgument`, naming the size, if the memory cannot be allocated.
pub fn zeros<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| exhausted::<T>(len))
}

/// Collects `items` into a list whose capacity is exactly its length.
pub(crate) fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut list = Vec::new();
    reserve(&mut list, items.len(), 0)?;
    list.extend(items);
    Ok(list)
}

/// Makes room for `more` elements in `list`. Its capacity doubles, but passes `most` only by as
/// much as it must.
///
/// # Errors
/// As for [`zeros`].
#[inline]
pub fn reserve<T>(list: &mut Vec<T>, more: usize, most: usize) -> Result<()> {
    let needed = list.len().saturating_add(more);
    if needed <= list.capacity() {
        return Ok(());
    }
    let capacity = needed.max(most.min(list.capacity().saturating_mul(2)));
    list.try_reserve_exact(capacity - list.len()).map_err(|_| exhausted::<T>(capacity))
}

/// The memory of a list whose elements borrow from one call, kept for the next. `T` is such an
/// element with its lifetime erased.
pub(crate) struct Spare<T>(Cell<Vec<T>>);

impl<T> Spare<T> {
    pub(crate) fn new() -> Self {
        Self(Cell::default())
    }

    /// An empty list, in the memory that was last kept.
    pub(crate) fn take<U>(&self) -> Vec<U> {
        emptied(self.0.take())
    }

    pub(crate) fn keep<U>(&self, list: Vec<U>) {
        self.0.set(emptied(list));
    }
}

/// The standard library collects in place, if the two types have one layout.
fn emptied<T, U>(list: Vec<T>) -> Vec<U> {
    const { assert!(size_of::<T>() == size_of::<U>() && align_of::<T>() == align_of::<U>()) };
    list.into_iter().filter_map(|_| None).collect()
}

#[cold]
fn exhausted<T>(len: usize) -> Error {
    let bytes = len.saturating_mul(size_of::<T>());
    invalid(format!(
        "cannot allocate {bytes} bytes; send fewer tokens, or give the process more memory \
         (`Settings::footprint` says how much an exchange needs)"
    ))
}
