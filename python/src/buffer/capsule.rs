//! DLPack's capsules, in which `__dlpack__` hands an array to another library: those that Tenon
//! reads, and those that it makes.
//!
//! A consumer that takes the array over renames the capsule, and later calls its deleter. Tenon
//! instead keeps the capsule as it is, whose destructor then calls the deleter.

use std::ffi::{CStr, c_void};
use std::ptr;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi::{PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyObject};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tenon::gpu::{Gpu, Vendor};
use tenon_collectives::ext::Scalar;

use super::dlpack::{
    Description, ElementType, Extent, MAJOR_VERSION, Unfit, device_type, vendor_of,
};
use super::{Consumer, Described, Device, Foreign};
use crate::devices::require_vendor;

const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";
/// The first version that has the FP8 types.
const VERSION: [u32; 2] = [MAJOR_VERSION, 1];
const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    description: Description,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    description: Description,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// The memory of `object`, or the reason why it cannot be used; `None` if it has no DLPack.
pub(super) fn find<'py>(
    object: &Bound<'py, PyAny>,
    consumer: Consumer<'_>,
) -> Option<Result<Foreign<'py>, String>> {
    let export = object.getattr_opt(intern!(object.py(), "__dlpack__")).ok()??;
    let refused = |error| format!("does not give its memory: {error}");
    let take = || {
        let device = object.call_method0(intern!(object.py(), "__dlpack_device__"));
        let (kind, ordinal) = device.and_then(|device| device.extract()).map_err(refused)?;
        let stream = match vendor_of(kind) {
            Some(vendor) => {
                require_vendor(object.py(), vendor)?;
                Some(spelling_for(vendor, consumer(ordinal)))
            }
            None => None,
        };
        read(request(&export, stream).map_err(refused)?)
    };
    Some(take())
}

/// A stream's handle as DLPack spells it. For ROCm, 1 and 2 are not allowed, and 0 is the legacy
/// default stream. The per-thread default streams wait for that one, so it serves for them too.
fn spelling_for(vendor: Vendor, stream: isize) -> isize {
    if vendor == Vendor::Amd && matches!(stream, 1 | 2) { 0 } else { stream }
}

/// Calls `export`, which is an array's `__dlpack__`. An array on a GPU is given a `stream`.
fn request<'py>(export: &Bound<'py, PyAny>, stream: Option<isize>) -> PyResult<Bound<'py, PyAny>> {
    let (py, keywords) = (export.py(), PyDict::new(export.py()));
    if let Some(stream) = stream {
        keywords.set_item(intern!(py, "stream"), stream)?;
    }
    keywords.set_item(intern!(py, "max_version"), (VERSION[0], VERSION[1]))?;
    export.call((), Some(&keywords)).or_else(|error| {
        // A library from before version 1.0 does not know that keyword.
        if !error.is_instance_of::<PyTypeError>(py) {
            return Err(error);
        }
        keywords.del_item("max_version")?;
        export.call((), Some(&keywords))
    })
}

fn read(capsule: Bound<'_, PyAny>) -> Result<Foreign<'_>, String> {
    // SAFETY: the GIL is held. A capsule's name says what it points to, which lasts as long as the
    // capsule does. Every version starts with its number, and the rest is read only if that fits.
    let (description, flags) = unsafe {
        if let Some(array) = pointer::<Versioned>(capsule.as_ptr(), VERSIONED) {
            if *array.cast::<u32>() != MAJOR_VERSION {
                return Err("has a later version of DLPack than Tenon knows".into());
            }
            (&(*array).description, (*array).flags)
        } else if let Some(array) = pointer::<Unversioned>(capsule.as_ptr(), UNVERSIONED) {
            (&(*array).description, 0)
        } else {
            return Err("has a __dlpack__ that does not return an unused DLPack capsule".into());
        }
    };
    // SAFETY: the capsule keeps the lists alive.
    let (extent, shape) = unsafe { (description.extent(), description.shape()) };
    let Extent { start, len, scalar, gpu } = extent.map_err(|unfit| match unfit {
        Unfit::Device => format!(
            "is on DLPack's device type {}; pass an array on the CPU, or an NVIDIA or AMD GPU",
            description.device_type
        ),
        Unfit::Type => {
            format!("has the unsupported {:?}; pass a view of it as uint8", description.element)
        }
        Unfit::Layout => "is not contiguous in C order; pass a copy that is".into(),
    })?;
    let shape = shape.iter().map(|&length| length as usize).collect();
    let start = ptr::with_exposed_provenance_mut(start);
    // What is written to a copy would never reach the array.
    let writable = flags & (READ_ONLY | IS_COPY) == 0;
    let device = gpu.map(|_| Device { ordinal: gpu, stream: None, is_tensor: false });
    let memory = Described { start, len, scalar, writable, device, storage: capsule };
    Ok(Foreign { memory, shape })
}

/// What `capsule` points to, if it is a capsule of this name.
///
/// # Safety
/// The object must be alive, and the GIL held.
unsafe fn pointer<T>(capsule: *mut PyObject, name: &CStr) -> Option<*mut T> {
    // SAFETY: the caller vouches for the object, and asking whether it is valid sets no exception.
    unsafe {
        let is_valid = PyCapsule_IsValid(capsule, name.as_ptr()) != 0;
        is_valid.then(|| PyCapsule_GetPointer(capsule, name.as_ptr()).cast())
    }
}

/// Contiguous elements on a GPU, to be handed to another library.
pub(crate) struct Export<'a> {
    pub(crate) address: u64,
    pub(crate) shape: &'a [usize],
    pub(crate) scalar: Scalar,
    pub(crate) gpu: &'a Gpu,
    /// Keeps them allocated. The other library may drop it on any thread, without the GIL.
    pub(crate) owner: Box<dyn Send>,
}

/// What a capsule of Tenon's points to. The consumer knows only the first field.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _lists: Vec<i64>,
    _owner: Box<dyn Send>,
}

impl Export<'_> {
    /// What `__dlpack__` returns, in the newer form if `is_versioned`.
    pub(crate) fn into_capsule(self, py: Python<'_>, is_versioned: bool) -> PyResult<Py<PyAny>> {
        let Self { address, shape, scalar, gpu, owner: _owner } = self;
        let element = ElementType::of(scalar)
            .ok_or_else(|| PyTypeError::new_err(format!("DLPack has no {scalar}")))?;
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product());
        let _lists: Vec<_> = shape.iter().copied().chain(strides).map(|n| n as i64).collect();
        let description = Description {
            data: ptr::without_provenance_mut(address as usize),
            device_type: device_type(gpu.vendor()),
            device_id: gpu.ordinal() as i32,
            dimensions: shape.len() as i32,
            element,
            shape: _lists.as_ptr(),
            strides: _lists[shape.len()..].as_ptr(),
            byte_offset: 0,
        };
        let context = ptr::null_mut();
        if is_versioned {
            let deleter = Some(delete as _);
            let managed = Versioned { version: VERSION, context, deleter, flags: 0, description };
            wrap(py, Exported { managed, _lists, _owner }, VERSIONED)
        } else {
            let managed = Unversioned { description, context, deleter: Some(delete as _) };
            wrap(py, Exported { managed, _lists, _owner }, UNVERSIONED)
        }
    }
}

fn wrap<M>(py: Python<'_>, exported: Exported<M>, name: &'static CStr) -> PyResult<Py<PyAny>> {
    let exported = Box::into_raw(Box::new(exported));
    // SAFETY: the GIL is held, and the name lasts for ever. Only the capsule has the pointer, or if
    // there is no capsule, nothing else does.
    unsafe {
        let capsule = PyCapsule_New(exported.cast(), name.as_ptr(), Some(delete_unused::<M>));
        let capsule = Bound::from_owned_ptr_or_err(py, capsule);
        capsule.map(Bound::unbind).inspect_err(|_| delete(exported.cast::<M>()))
    }
}

/// # Safety
/// `managed` must come from [`wrap`], and must not be used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of what was boxed.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

/// The destructor of a capsule from [`wrap`].
unsafe extern "C" fn delete_unused<M>(capsule: *mut PyObject) {
    for name in [VERSIONED, UNVERSIONED] {
        // SAFETY: Python calls this with the GIL. A capsule that still has its name has no consumer.
        unsafe { pointer::<M>(capsule, name).map(|managed| delete(managed)) };
    }
}

/// What `__dlpack_device__` returns for memory on `gpu`.
pub(crate) fn dlpack_device(gpu: &Gpu) -> (i32, usize) {
    (device_type(gpu.vendor()), gpu.ordinal())
}
