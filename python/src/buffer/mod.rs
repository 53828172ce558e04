//! The memory of a Python object, seen with no copy.
//!
//! Python has no borrow checker, so as with any extension it is the program that must keep other
//! threads from writing, or resizing, a buffer that is in use.

pub(crate) mod capsule;
mod dlpack;
pub(crate) mod interface;
mod protocol;
mod tensor;

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use pyo3::prelude::*;
use tenon::gpu::{GpuSlice, Resident, ResidentMut};
use tenon::{DType, E4m3, E4m3Fnuz, Element, Result};
use tenon_collectives::ext::Scalar;

pub(crate) use self::tensor::record_stream;
use crate::error::{invalid, type_name};

/// Contiguous, aligned elements. It may be sent to and dropped on any thread.
pub(crate) struct Buffer {
    name: &'static str,
    start: *mut u8,
    len: usize,
    scalar: Scalar,
    writable: bool,
    /// `None` if the elements are in the host's memory.
    device: Option<Device>,
    owner: Option<Owner>,
}

/// What an array on a GPU says of its place.
#[derive(Clone, Copy)]
pub(crate) struct Device {
    /// The GPU's number. An empty array may not give it.
    pub(crate) ordinal: Option<usize>,
    /// The handle of the stream on which the array's library works, if it names one.
    pub(crate) stream: Option<usize>,
    /// Whether it is a tensor of PyTorch's, so that `stream` is PyTorch's current one.
    pub(crate) is_tensor: bool,
}

/// Given a GPU's number, the `stream` argument to pass to the `__dlpack__` of an array on it.
pub(crate) type Consumer<'a> = &'a dyn Fn(usize) -> isize;

/// A way to get the memory of an argument from its name and its object, such as [`Buffer::input`].
pub(crate) trait Take: FnMut(&'static str, &Bound<'_, PyAny>) -> Result<Buffer> {}

impl<F: FnMut(&'static str, &Bound<'_, PyAny>) -> Result<Buffer>> Take for F {}

/// The [`Consumer`] that asks for no order between streams.
const UNORDERED: Consumer<'static> = &|_| -1;

/// What keeps a buffer's memory alive.
pub(crate) enum Owner {
    /// The object, and its storage or export, since the object itself may replace its storage.
    Python {
        object: Py<PyAny>,
        storage: Py<PyAny>,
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
    device: Option<Device>,
    storage: Bound<'py, PyAny>,
}

/// An array that is known through DLPack or `__cuda_array_interface__`.
struct Foreign<'py> {
    memory: Described<'py>,
    shape: Vec<usize>,
}

/// The shape that `object` gives by DLPack or `__cuda_array_interface__`.
pub(crate) fn foreign_shape(object: &Bound<'_, PyAny>) -> Option<Vec<usize>> {
    Some(find_foreign(object, UNORDERED)?.ok()?.shape)
}

/// The memory of `object`, or the reason why it cannot be used; `None` if it has neither protocol.
///
/// `__cuda_array_interface__` comes first, since it names the array's stream. But it has no names
/// for types such as bfloat16, which DLPack has.
fn find_foreign<'py>(
    object: &Bound<'py, PyAny>,
    consumer: Consumer<'_>,
) -> Option<Result<Foreign<'py>, String>> {
    let (named, refusal) = match interface::find(object) {
        Some(Ok(found)) => return Some(Ok(found)),
        Some(Err(refusal)) => (interface::stream_of(object), Some(Err(refusal))),
        None => (None, None),
    };
    let consumer = if named.is_some() { UNORDERED } else { consumer };
    let mut found = capsule::find(object, consumer).or(refusal)?;
    if let Ok(Foreign { memory: Described { device: Some(device), .. }, .. }) = &mut found {
        device.stream = named;
    }
    Some(found)
}

/// The memory of an `object` that is no tensor, and whose buffer protocol gave `refusal`, if it has
/// one. A GPU's arrays may have that protocol, and refuse it.
#[inline(never)]
fn find_other<'py>(
    object: &Bound<'py, PyAny>,
    refusal: Option<String>,
    consumer: Consumer<'_>,
) -> Result<Described<'py>, String> {
    match (find_foreign(object, consumer), refusal) {
        (Some(Ok(found)), None) => Ok(found.memory),
        (Some(Ok(found)), _) if found.memory.device.is_some() => Ok(found.memory),
        (Some(Err(problem)), None) => Err(problem),
        (Some(Err(problem)), _) if interface::is_offered(object) => Err(problem),
        (_, Some(problem)) => Err(problem),
        (None, None) => Err(format!(
            "is a {}; pass a NumPy array, a PyTorch tensor, another buffer, or an array with \
             DLPack or __cuda_array_interface__",
            type_name(object)
        )),
    }
}

impl Buffer {
    /// The memory of the argument `name`, to be read. It must be the host's.
    #[inline]
    pub(crate) fn input(name: &'static str, object: &Bound<'_, PyAny>) -> Result<Self> {
        let buffer = Self::inspect(name, object)?;
        buffer.expect_host().map(|()| buffer)
    }

    /// The memory of the argument `name` on the host or a GPU, for its type and its place alone.
    #[inline]
    pub(crate) fn inspect(name: &'static str, object: &Bound<'_, PyAny>) -> Result<Self> {
        Self::anywhere(name, object, UNORDERED)
    }

    /// Like [`input`](Self::input), but it may be a GPU's.
    #[inline]
    pub(crate) fn anywhere(
        name: &'static str,
        object: &Bound<'_, PyAny>,
        consumer: Consumer<'_>,
    ) -> Result<Self> {
        let found = match protocol::find(object) {
            Some(Ok(found)) => Ok(found),
            Some(Err(refusal)) => find_other(object, Some(refusal), consumer),
            None => tensor::find(object).unwrap_or_else(|| find_other(object, None, consumer)),
        };
        let Described { start, len, scalar, writable, device, storage } =
            found.map_err(|problem| invalid(format!("`{name}` {problem}")))?;
        let start = if len == 0 { dangling() } else { start };
        if !start.addr().is_multiple_of(scalar.alignment()) {
            return Err(invalid(format!("`{name}` is not aligned for {scalar}; pass a copy")));
        }
        let owner =
            Some(Owner::Python { object: object.clone().unbind(), storage: storage.unbind() });
        Ok(Self { name, start, len, scalar, writable, device, owner })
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
        Self::input(name, object)?.writable()
    }

    /// Fails if the buffer is read-only.
    #[inline]
    pub(crate) fn writable(self) -> Result<Self> {
        if !self.writable {
            let name = self.name;
            return Err(invalid(format!("`{name}` is read-only, but this call writes to it")));
        }
        Ok(self)
    }

    pub(crate) fn empty(scalar: Scalar) -> Self {
        let (device, owner) = (None, None);
        Self { name: "buffer", start: dangling(), len: 0, scalar, writable: true, device, owner }
    }

    /// Its place, if that is on a GPU.
    pub(crate) fn device(&self) -> Option<Device> {
        self.device
    }

    /// The Python objects that keep the memory alive.
    pub(crate) fn owners(&self) -> impl Iterator<Item = &Py<PyAny>> {
        match &self.owner {
            Some(Owner::Python { object, storage }) => Some([object, storage]),
            _ => None,
        }
        .into_iter()
        .flatten()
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
        if self.device.is_some() {
            return Err(invalid(format!(
                "`{}` overlaps the output, and is not this rank's block of it; pass a copy",
                self.name
            )));
        }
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
    pub(crate) fn slice<T: Element>(&self) -> Result<&[T]> {
        self.expect_host()?;
        self.expect(Scalar::Real(T::DTYPE))?;
        Ok(bytemuck::cast_slice(self.as_ref()))
    }

    /// The elements of an [output](Self::output), if they are of type `T`.
    pub(crate) fn slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect_host()?;
        self.expect(Scalar::Real(T::DTYPE))?;
        Ok(bytemuck::cast_slice_mut(self.as_mut()))
    }

    /// The elements, if they are of the one-byte type that PyTorch calls `name`, or are `uint8`,
    /// which stands for that type in NumPy and in many checkpoints.
    pub(crate) fn bytes_of(&self, name: &str) -> Result<&[u8]> {
        self.expect_host().and_then(|()| self.expect_bytes(name)).map(|()| self.as_ref())
    }

    /// Fails unless [`bytes_of`](Self::bytes_of) would take the elements' type.
    pub(crate) fn expect_bytes(&self, name: &str) -> Result<()> {
        if self.dtype() == Some(DType::U8) || self.scalar.name() == name {
            return Ok(());
        }
        let (argument, scalar) = (self.name, self.scalar);
        Err(invalid(format!("`{argument}` holds {scalar}, but must hold {name} or uint8")))
    }

    /// The elements, if they are in FP8.
    pub(crate) fn e4m3(&self) -> Result<&[E4m3]> {
        self.bytes_of("float8_e4m3fn").map(bytemuck::cast_slice)
    }

    /// Whether the elements' type is the FNUZ variant of FP8. Plain bytes never stand for that.
    pub(crate) fn is_fnuz(&self) -> bool {
        self.scalar.name() == "float8_e4m3fnuz"
    }

    /// The elements, which [are in that variant](Self::is_fnuz).
    pub(crate) fn fnuz(&self) -> Result<&[E4m3Fnuz]> {
        self.bytes_of("float8_e4m3fnuz").map(bytemuck::cast_slice)
    }

    /// Fails unless the elements are of type `scalar`.
    pub(crate) fn expect(&self, scalar: Scalar) -> Result<()> {
        if self.scalar == scalar {
            return Ok(());
        }
        Err(invalid(format!("`{}` holds {}, but must hold {scalar}", self.name, self.scalar)))
    }
}

/// Typed views of a GPU's memory. Whatever takes one checks that it lies on the right GPU.
impl Buffer {
    /// The elements, if they are of type `T`.
    pub(crate) fn gpu_slice<T: Element>(&self) -> Result<&GpuSlice<T>> {
        self.expect(Scalar::Real(T::DTYPE))?;
        // SAFETY: the call's `Queue` keeps the elements allocated until the GPU is done with them.
        Ok(unsafe { GpuSlice::from_raw_parts(self.address(), self.count()) })
    }

    /// The elements of an [output](Self::writable), if they are of type `T`.
    pub(crate) fn gpu_slice_mut<T: Element>(&mut self) -> Result<&mut GpuSlice<T>> {
        self.expect(Scalar::Real(T::DTYPE))?;
        // SAFETY: as in `gpu_slice`.
        Ok(unsafe { GpuSlice::from_raw_parts_mut(self.address(), self.count()) })
    }

    /// The elements, if they are in FP8.
    pub(crate) fn gpu_e4m3(&self) -> Result<&GpuSlice<E4m3>> {
        self.expect_bytes("float8_e4m3fn")?;
        // SAFETY: as in `gpu_slice`.
        Ok(unsafe { GpuSlice::from_raw_parts(self.address(), self.count()) })
    }

    /// The elements, which [are in the FNUZ variant of FP8](Self::is_fnuz).
    pub(crate) fn gpu_fnuz(&self) -> Result<&GpuSlice<E4m3Fnuz>> {
        self.expect_bytes("float8_e4m3fnuz")?;
        // SAFETY: as in `gpu_slice`.
        Ok(unsafe { GpuSlice::from_raw_parts(self.address(), self.count()) })
    }

    /// The elements, if they are offsets or counts. PyTorch can do little with unsigned integers,
    /// so they may be signed: a negative one is then out of range.
    pub(crate) fn gpu_indices(&self) -> Result<&GpuSlice<u32>> {
        if self.dtype() != Some(DType::U32) {
            self.expect(Scalar::Real(DType::I32))?;
        }
        // SAFETY: as in `gpu_slice`.
        Ok(unsafe { GpuSlice::from_raw_parts(self.address(), self.count()) })
    }

    pub(crate) fn address(&self) -> u64 {
        self.start.addr() as u64
    }

    #[inline]
    fn expect_host(&self) -> Result<()> {
        if self.device.is_none() {
            return Ok(());
        }
        Err(invalid(format!(
            "`{}` is on a GPU, but this call works in the host's memory; pass a copy on the CPU",
            self.name
        )))
    }
}

// SAFETY: the owner keeps the bytes allocated, and for a call that is only enqueued its `Queue`
// does. A stream refuses an address that is not on its GPU.
unsafe impl Resident for Buffer {
    type Element = u8;

    fn extent(&self) -> (u64, usize) {
        (self.address(), self.len)
    }
}

// SAFETY: as for `Resident`.
unsafe impl ResidentMut for Buffer {}

/// An address for an empty buffer, aligned for every element type.
fn dangling() -> *mut u8 {
    NonNull::<u64>::dangling().as_ptr().cast()
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        assert!(self.device.is_none(), "a GPU's memory was used as the host's");
        // SAFETY: the owner keeps these bytes alive, and no output of the call overlaps them.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(self.writable, "an input was used as an output");
        assert!(self.device.is_none(), "a GPU's memory was used as the host's");
        // SAFETY: the owner keeps these bytes alive, and no other buffer of the call overlaps.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}
