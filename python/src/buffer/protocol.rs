//! Objects with the buffer protocol, such as NumPy's arrays.
//!
//! The protocol joined the stable ABI in Python 3.11, unchanged. PyO3 hides it from a module that
//! also loads in 3.10, so it is declared here.

use std::ffi::{CStr, c_char, c_int, c_void};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use tenon::DType;
use tenon_collectives::ext::Scalar;

use super::Described;

const FORMAT: c_int = 0x4;
const STRIDES: c_int = 0x18;

#[repr(C)]
struct View {
    buf: *mut c_void,
    obj: *mut PyObject,
    len: isize,
    itemsize: isize,
    readonly: c_int,
    ndim: c_int,
    format: *const c_char,
    shape: *mut isize,
    strides: *mut isize,
    suboffsets: *mut isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_IsContiguous(view: *const View, order: c_char) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

/// Holds an object's memory in place. It is a Python object so that it is dropped with the GIL,
/// and boxed since a view may point into itself.
#[pyclass(frozen, module = "tenon._tenon")]
struct Export(Box<View>);

// SAFETY: the view is only read, and released with the GIL.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    fn of<'py>(object: &Bound<'py, PyAny>, flags: c_int) -> PyResult<Bound<'py, Self>> {
        let mut view = Box::<View>::new_uninit();
        // SAFETY: the object is alive, the GIL is held, and success means that the view is filled.
        match unsafe { PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) } {
            // SAFETY: as above.
            0 => Bound::new(object.py(), Self(unsafe { view.assume_init() })),
            _ => Err(PyErr::fetch(object.py())),
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the view was filled, is released once, and Python objects die with the GIL held.
        unsafe { PyBuffer_Release(&mut *self.0) }
    }
}

/// The memory of `object`, or the reason why it cannot be used; `None` if it has no buffer.
#[inline]
pub(super) fn find<'py>(object: &Bound<'py, PyAny>) -> Option<Result<Described<'py>, String>> {
    // SAFETY: the object is alive, and the GIL is held.
    (unsafe { PyObject_CheckBuffer(object.as_ptr()) } != 0).then(|| export(object))
}

fn export<'py>(object: &Bound<'py, PyAny>) -> Result<Described<'py>, String> {
    // NumPy has no format for the types of extensions, such as bfloat16, but does export them.
    let (export, has_format) = match Export::of(object, STRIDES | FORMAT) {
        Ok(export) => (export, true),
        Err(_) => {
            let export = Export::of(object, STRIDES);
            (export.map_err(|error| format!("does not give its memory: {error}"))?, false)
        }
    };
    let view = &*export.get().0;
    let scalar = match (has_format, view.format.is_null()) {
        (false, _) => by_name(object),
        (true, true) => Ok(Scalar::Real(DType::U8)),
        // SAFETY: a format is a C string that lives as long as its view.
        (true, false) => by_format(unsafe { CStr::from_ptr(view.format) }, view.itemsize, object),
    }?;
    if scalar.size() as isize != view.itemsize {
        return Err(unsupported(object, scalar.name()));
    }
    // SAFETY: the view is filled.
    if unsafe { PyBuffer_IsContiguous(view, b'C' as c_char) } == 0 {
        return Err("is not contiguous in C order; pass a copy that is".into());
    }
    let (start, len, writable) = (view.buf.cast(), view.len as usize, view.readonly == 0);
    Ok(Described { start, len, scalar, writable, device: None, storage: export.into_any() })
}

const SWAPPED: &str = "is byte-swapped; convert it to this machine's byte order";

/// Reads a format of the `struct` module.
fn by_format(format: &CStr, size: isize, object: &Bound<'_, PyAny>) -> Result<Scalar, String> {
    use DType::*;
    let (swapped, code) = match format.to_bytes() {
        [b'<', code @ ..] => (cfg!(target_endian = "big"), code),
        [b'>' | b'!', code @ ..] => (cfg!(target_endian = "little"), code),
        [b'@' | b'=' | b'^', code @ ..] | code => (false, code),
    };
    let among = |types: &[DType]| types.iter().copied().find(|dtype| dtype.size() as isize == size);
    let scalar = match code {
        [b'e' | b'f' | b'd'] => among(&[F16, F32, F64]).map(Scalar::Real),
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => among(&[I8, I16, I32, I64]).map(Scalar::Real),
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'] => among(&[U8, U16, U32, U64]).map(Scalar::Real),
        b"?" => Some(Scalar::Bool),
        b"Zf" => Some(Scalar::Complex(F32)),
        b"Zd" => Some(Scalar::Complex(F64)),
        b"g" => Scalar::named("longdouble"),
        b"Zg" => Scalar::named("clongdouble"),
        b"c" => Scalar::named("char"),
        _ => None,
    };
    match scalar {
        Some(_) if swapped && size > 1 => Err(SWAPPED.into()),
        Some(scalar) => Ok(scalar),
        None => Err(unsupported(object, &format.to_string_lossy())),
    }
}

fn by_name(object: &Bound<'_, PyAny>) -> Result<Scalar, String> {
    let described = object.getattr("dtype").and_then(|dtype| {
        Ok((
            Scalar::named(dtype.getattr("name")?.extract()?),
            dtype.getattr("isnative")?.extract()?,
        ))
    });
    match described {
        Ok((Some(scalar), true)) => Ok(scalar),
        Ok((Some(_), false)) => Err(SWAPPED.into()),
        _ => Err(unsupported(object, "unknown")),
    }
}

#[cold]
fn unsupported(object: &Bound<'_, PyAny>, format: &str) -> String {
    let name = object.getattr("dtype").map_or_else(|_| format.into(), |dtype| dtype.to_string());
    format!("has the unsupported type {name}; pass numbers, or a view of plain data as uint8")
}
