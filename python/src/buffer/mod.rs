//! The memory of a Python object, seen with no copy.
//!
//! Python has no borrow checker, so as with any extension it is the program that must keep other
//! threads from writing, or resizing, a buffer that is in use.

mod dlpack;
mod protocol;
mod tensor;

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use pyo3::prelude::*;
use tenon::{DType, E4m3, Result};
use tenon_collectives::ext::Scalar;

use crate::error::{invalid, type_name};

/// Contiguous, aligned elements in the host's memory. It may be sent to and dropped on any thread.
pub(crate) struct Buffer {
    name: &'static str,
    start: *mut u8,
    len: usize,
    scalar: Scalar,
    writable: bool,
    owner: Option<Owner>,
}

/// What keeps a buffer's memory alive.
pub(crate) enum Owner {
    /// The object, and its storage or export, since the object itself may replace its storage.
    Python {
        _object: Py<PyAny>,
        _storage: Py<PyAny>,
    },
    Copy {
        _words: Vec<u64>,
    },
}

// SAFETY: the memory belongs to no thread, and the owner can be sent.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only reads.
unsafe impl Sync for Buffer {}

/// How an object describes its memory.
struct Described<'py> {
    start: *mut u8,
    len: usize,
    scalar: Scalar,
    writable: bool,
    storage: Bound<'py, PyAny>,
}

impl Buffer {
    /// The memory of the argument `name`, to be read.
    #[inline]
    pub(crate) fn input(name: &'static str, object: &Bound<'_, PyAny>) -> Result<Self> {
        let found = protocol::find(object).or_else(|| tensor::find(object)).unwrap_or_else(|| {
            let kind = type_name(object);
            Err(format!("is a {kind}; pass a NumPy array, a PyTorch tensor or another buffer"))
        });
        let Described { start, len, scalar, writable, storage } =
            found.map_err(|problem| invalid(format!("`{name}` {problem}")))?;
        let start = if len == 0 { dangling() } else { start };
        if !start.addr().is_multiple_of(scalar.alignment()) {
            return Err(invalid(format!("`{name}` is not aligned for {scalar}; pass a copy")));
        }
        let owner =
            Some(Owner::Python { _object: object.clone().unbind(), _storage: storage.unbind() });
        Ok(Self { name, start, len, scalar, writable, owner })
    }

    /// Like [`input`](Self::input), for an argument that may be `None`.
    pub(crate) fn optional(
        name: &'static str,
        object: Option<&Bound<'_, PyAny>>,
    ) -> Result<Option<Self>> {
        object.map(|object| Self::input(name, object)).transpose()
    }

    /// The memory of the argument `name`, to be written. No other buffer of the call may
    /// [overlap](Self::overlaps) it.
    #[inline]
    pub(crate) fn output(name: &'static str, object: &Bound<'_, PyAny>) -> Result<Self> {
        let buffer = Self::input(name, object)?;
        if !buffer.writable {
            return Err(invalid(format!("`{name}` is read-only, but this call writes to it")));
        }
        Ok(buffer)
    }

    pub(crate) fn empty(scalar: Scalar) -> Self {
        Self { name: "buffer", start: dangling(), len: 0, scalar, writable: true, owner: None }
    }

    /// The name of the argument.
    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    pub(crate) fn scalar(&self) -> Scalar {
        self.scalar
    }

    /// The number of elements.
    pub(crate) fn count(&self) -> usize {
        self.len / self.scalar.size()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (a, b) = (self.addresses(), other.addresses());
        a.start.max(b.start) < a.end.min(b.end)
    }

    /// Which of the elements of `whole` this is, if it is a part of it.
    pub(crate) fn place_in(&self, whole: &Self) -> Option<Range<usize>> {
        let (offset, size) =
            (self.start.addr().checked_sub(whole.start.addr())?, self.scalar.size());
        let inside = offset.is_multiple_of(size) && offset + self.len <= whole.len;
        inside.then(|| offset / size..(offset + self.len) / size)
    }

    /// A copy, for an input that cannot be used where it is.
    pub(crate) fn copy(&self) -> Result<Self> {
        let (mut words, count) = (Vec::<u64>::new(), self.len.div_ceil(size_of::<u64>()));
        words.try_reserve_exact(count).map_err(|_| {
            invalid(format!("`{}` must be copied, and there is no memory for that", self.name))
        })?;
        words.resize(count, 0);
        bytemuck::cast_slice_mut(&mut words)[..self.len].copy_from_slice(self.as_ref());
        let start = words.as_mut_ptr().cast();
        Ok(Self { start, writable: true, owner: Some(Owner::Copy { _words: words }), ..*self })
    }

    /// Takes the owner, so that it can be dropped with the GIL, which is cheaper.
    ///
    /// # Safety
    /// The buffer must not be used once the result has been dropped.
    pub(crate) unsafe fn take_owner(&mut self) -> Option<Owner> {
        self.owner.take()
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }
}

/// Typed views.
impl Buffer {
    /// The element type, if it is one of Rust's.
    pub(crate) fn dtype(&self) -> Option<DType> {
        if let Scalar::Real(dtype) = self.scalar { Some(dtype) } else { None }
    }

    /// The elements, if they are of type `T`.
    pub(crate) fn slice<T: tenon::Element>(&self) -> Result<&[T]> {
        self.expect(Scalar::Real(T::DTYPE))?;
        Ok(bytemuck::cast_slice(self.as_ref()))
    }

    /// The elements of an [output](Self::output), if they are of type `T`.
    pub(crate) fn slice_mut<T: tenon::Element>(&mut self) -> Result<&mut [T]> {
        self.expect(Scalar::Real(T::DTYPE))?;
        Ok(bytemuck::cast_slice_mut(self.as_mut()))
    }

    /// The elements, if they are of the one-byte type that PyTorch calls `name`, or are `uint8`,
    /// which stands for that type in NumPy and in many checkpoints.
    pub(crate) fn bytes_of(&self, name: &str) -> Result<&[u8]> {
        if self.dtype() == Some(DType::U8) || self.scalar.name() == name {
            return Ok(self.as_ref());
        }
        let (argument, scalar) = (self.name, self.scalar);
        Err(invalid(format!("`{argument}` holds {scalar}, but must hold {name} or uint8")))
    }

    /// The elements, if they are in FP8.
    pub(crate) fn e4m3(&self) -> Result<&[E4m3]> {
        self.bytes_of("float8_e4m3fn").map(bytemuck::cast_slice)
    }

    /// Fails unless the elements are of type `scalar`.
    pub(crate) fn expect(&self, scalar: Scalar) -> Result<()> {
        if self.scalar == scalar {
            return Ok(());
        }
        Err(invalid(format!("`{}` holds {}, but must hold {scalar}", self.name, self.scalar)))
    }
}

/// An address for an empty buffer, aligned for every element type.
fn dangling() -> *mut u8 {
    NonNull::<u64>::dangling().as_ptr().cast()
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner keeps these bytes alive, and no output of the call overlaps them.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(self.writable, "an input was used as an output");
        // SAFETY: the owner keeps these bytes alive, and no other buffer of the call overlaps.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}
