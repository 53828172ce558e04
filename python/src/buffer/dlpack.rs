//! DLPack's description of an array, and the table of C functions through which a library gives one
//! in a single call.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use pyo3::ffi::{PyCapsule_GetPointer, PyObject};
use pyo3::prelude::*;
use tenon::DType;
use tenon::gpu::Vendor;
use tenon_collectives::ext::Scalar;

const CAPSULE: &CStr = c"dlpack_exchange_api";
pub(super) const MAJOR_VERSION: u32 = 1;

// The types of device.
pub(super) const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM: i32 = 10;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;

/// The type of device for the memory of a vendor's GPUs.
pub(super) fn device_type(vendor: Vendor) -> i32 {
    if vendor == Vendor::Amd { ROCM } else { CUDA }
}

/// The vendor of the GPU, if this type of device is a GPU's memory.
#[inline]
pub(super) fn vendor_of(device_type: i32) -> Option<Vendor> {
    match device_type {
        CUDA | CUDA_MANAGED => Some(Vendor::Nvidia),
        ROCM => Some(Vendor::Amd),
        _ => None,
    }
}

// The codes of element types.
const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;
const FIRST_FP8: u8 = 10;
const FP8: [&str; 5] =
    ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"];

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    major_version: u32,
    minor_version: u32,
    earlier_table: *const c_void,
    owning_functions: [*const c_void; 3],
    describe: Option<Describe>,
    current_stream: Option<CurrentStream>,
}

type Describe = unsafe extern "C" fn(*mut PyObject, *mut Description) -> c_int;
type CurrentStream = unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int;

/// `DLTensor`.
#[repr(C)]
pub(super) struct Description {
    pub(super) data: *mut u8,
    pub(super) device_type: i32,
    pub(super) device_id: i32,
    pub(super) dimensions: i32,
    pub(super) element: ElementType,
    pub(super) shape: *const i64,
    /// In elements. Before version 1.2 it may be null, for an array that is contiguous.
    pub(super) strides: *const i64,
    pub(super) byte_offset: u64,
}

/// `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct ElementType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// Where an array's elements lie.
pub(super) struct Extent {
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) scalar: Scalar,
    /// The number of their GPU, or `None` for the host's memory.
    pub(super) gpu: Option<usize>,
}

/// One library's functions for describing its arrays.
pub(super) struct Describer(Describe, Option<CurrentStream>);

impl Describer {
    /// The functions for the arrays of `class`, if that offers them.
    pub(super) fn of(class: &Bound<'_, PyAny>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
        // SAFETY: the GIL is held, and any object but a capsule of this name gives null.
        let table = unsafe { PyCapsule_GetPointer(capsule.as_ptr(), CAPSULE.as_ptr()) };
        if table.is_null() {
            PyErr::take(class.py());
            return None;
        }
        // SAFETY: every version of the table starts with its number, and lasts as long as the
        // process. The rest is read only if the number says that it has this layout.
        let table =
            unsafe { (*table.cast::<u32>() == MAJOR_VERSION).then(|| &*table.cast::<Table>()) }?;
        Some(Self(table.describe?, table.current_stream))
    }

    /// The extent of `array`, if it is contiguous and of a real type. DLPack does not say whether a
    /// complex array is a conjugate view.
    ///
    /// # Safety
    /// `array` must be an instance of the class that this came from.
    #[inline]
    pub(super) unsafe fn extent(&self, array: &Bound<'_, PyAny>) -> Option<Extent> {
        let mut description = MaybeUninit::<Description>::uninit();
        // SAFETY: the GIL is held, and the caller vouches for the array.
        if unsafe { self.0(array.as_ptr(), description.as_mut_ptr()) } != 0 {
            PyErr::take(array.py());
            return None;
        }
        // SAFETY: success means that it is filled. Its lists last until Python code next runs.
        let extent = unsafe { description.assume_init().extent() };
        extent.ok().filter(|extent| matches!(extent.scalar, Scalar::Real(_)))
    }

    /// The handle of the library's current stream on a GPU.
    pub(super) fn current_stream(
        &self,
        py: Python<'_>,
        vendor: Vendor,
        ordinal: usize,
    ) -> Option<usize> {
        let mut stream = ptr::null_mut();
        // SAFETY: the GIL is held, and the function writes one handle.
        if unsafe { self.1?(device_type(vendor), ordinal.try_into().ok()?, &mut stream) } != 0 {
            PyErr::take(py);
            return None;
        }
        Some(stream.expose_provenance())
    }
}

/// Why an array cannot be used where it lies.
#[derive(Clone, Copy)]
pub(super) enum Unfit {
    Device,
    Type,
    Layout,
}

impl Description {
    /// The length along each axis.
    ///
    /// # Safety
    /// The description's lists must be alive.
    #[inline]
    pub(super) unsafe fn shape(&self) -> &[i64] {
        // SAFETY: the caller vouches for it.
        unsafe { self.list(self.shape) }
    }

    /// # Safety
    /// `list` must be null, or have an entry for each dimension.
    #[inline]
    unsafe fn list(&self, list: *const i64) -> &[i64] {
        match usize::try_from(self.dimensions) {
            // SAFETY: the caller vouches for it.
            Ok(dimensions) if !list.is_null() => unsafe { slice::from_raw_parts(list, dimensions) },
            _ => &[],
        }
    }

    /// # Safety
    /// The description's lists must be alive.
    #[inline]
    pub(super) unsafe fn extent(&self) -> Result<Extent, Unfit> {
        let gpu = match (self.device_type, usize::try_from(self.device_id)) {
            (CPU | CUDA_HOST | ROCM_HOST, _) => None,
            (CUDA | CUDA_MANAGED | ROCM, Ok(ordinal)) => Some(ordinal),
            _ => return Err(Unfit::Device),
        };
        let scalar = self.element.scalar().ok_or(Unfit::Type)?;
        // SAFETY: the caller vouches for them.
        let (shape, strides) = unsafe { (self.shape(), self.list(self.strides)) };
        let len = contiguous_count(shape, strides, 1).and_then(|n| n.checked_mul(scalar.size()));
        let offset = usize::try_from(self.byte_offset).ok();
        let start = offset.and_then(|offset| self.data.expose_provenance().checked_add(offset));
        let (start, len) = start.zip(len).ok_or(Unfit::Layout)?;
        Ok(Extent { start, len, scalar, gpu })
    }
}

/// The number of elements, if they are contiguous in C order. `strides` may be empty, which says
/// that they are. Otherwise neighbours must be `unit` apart.
#[inline]
pub(super) fn contiguous_count(shape: &[i64], strides: &[i64], unit: usize) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape.iter().enumerate().try_rfold(1usize, |count, (axis, &length)| {
        let is_next = |&stride| usize::try_from(stride).ok() == count.checked_mul(unit);
        let is_dense = length == 1 || strides.get(axis).is_none_or(is_next);
        count.checked_mul(length.try_into().ok()?).filter(|_| is_dense)
    })
}

impl ElementType {
    #[inline]
    fn scalar(self) -> Option<Scalar> {
        use DType::*;
        let dtype = match (self.code, self.bits) {
            _ if self.lanes != 1 => return None,
            (FLOAT, 32) => F32,
            (FLOAT, 64) => F64,
            (FLOAT, 16) => F16,
            (BFLOAT, 16) => Bf16,
            (INT, 8) => I8,
            (INT, 16) => I16,
            (INT, 32) => I32,
            (INT, 64) => I64,
            (UINT, 8) => U8,
            (UINT, 16) => U16,
            (UINT, 32) => U32,
            (UINT, 64) => U64,
            (COMPLEX, 32) => return Some(Scalar::Complex(F16)),
            (COMPLEX, 64) => return Some(Scalar::Complex(F32)),
            (COMPLEX, 128) => return Some(Scalar::Complex(F64)),
            (BOOL, 8) => return Some(Scalar::Bool),
            (FIRST_FP8.., 8) => return Scalar::named(FP8.get(usize::from(self.code - FIRST_FP8))?),
            _ => return None,
        };
        Some(Scalar::Real(dtype))
    }

    /// DLPack's name for `scalar`, if it has one.
    pub(super) fn of(scalar: Scalar) -> Option<Self> {
        let bits = u8::try_from(8 * scalar.size()).ok()?;
        let codes = 0..FIRST_FP8 + FP8.len() as u8;
        codes.map(|code| Self { code, bits, lanes: 1 }).find(|it| it.scalar() == Some(scalar))
    }
}
