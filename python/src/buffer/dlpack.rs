//! DLPack's table of C functions, through which a library describes an array in one call.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::ffi::{PyCapsule_GetPointer, PyObject};
use pyo3::prelude::*;
use tenon::DType;
use tenon_collectives::ext::Scalar;

const CAPSULE: &CStr = c"dlpack_exchange_api";
const MAJOR_VERSION: u32 = 1;
const CPU: i32 = 1;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    major_version: u32,
    minor_version: u32,
    earlier_table: *const c_void,
    owning_functions: [*const c_void; 3],
    describe: Option<Describe>,
}

type Describe = unsafe extern "C" fn(*mut PyObject, *mut Description) -> c_int;

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// Where an array's elements lie.
pub(super) struct Extent {
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) scalar: Scalar,
}

/// One library's function for describing its arrays.
pub(super) struct Describer(Describe);

impl Describer {
    /// The function for the arrays of `class`, if that offers one.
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
            unsafe { (*table.cast::<u32>() == MAJOR_VERSION).then(|| &*table.cast::<Table>()) };
        table?.describe.map(Self)
    }

    /// The extent of `array`, if it is contiguous, on the CPU and of a common type.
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
        // SAFETY: success means that it is filled.
        let found = unsafe { description.assume_init() };
        let scalar = found.scalar().filter(|_| found.device_type == CPU)?;
        let mut count = 1usize;
        if let dimensions @ 1.. = usize::try_from(found.dimensions).ok()? {
            // SAFETY: since version 1.2, which brought the table, both lists have an entry for
            // each dimension. They last until Python code next runs.
            let [shape, strides] = [found.shape, found.strides]
                .map(|list| unsafe { slice::from_raw_parts(list, dimensions) });
            for (&length, &stride) in shape.iter().zip(strides).rev() {
                if length != 1 && usize::try_from(stride) != Ok(count) {
                    return None;
                }
                count = count.checked_mul(length.try_into().ok()?)?;
            }
        }
        let start =
            found.data.expose_provenance().checked_add(found.byte_offset.try_into().ok()?)?;
        Some(Extent { start, len: count.checked_mul(scalar.size())?, scalar })
    }
}

impl Description {
    #[inline]
    fn scalar(&self) -> Option<Scalar> {
        const INT: u8 = 0;
        const FLOAT: u8 = 2;
        const BFLOAT: u8 = 4;
        let dtype = match (self.type_code, self.type_bits, self.type_lanes) {
            (FLOAT, 32, 1) => DType::F32,
            (FLOAT, 64, 1) => DType::F64,
            (FLOAT, 16, 1) => DType::F16,
            (BFLOAT, 16, 1) => DType::Bf16,
            (INT, 32, 1) => DType::I32,
            (INT, 64, 1) => DType::I64,
            _ => return None,
        };
        Some(Scalar::Real(dtype))
    }
}
