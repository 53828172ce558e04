//! Arrays with `__cuda_array_interface__`, such as CuPy's and Numba's.

use std::ptr;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use tenon::DType;
use tenon_collectives::ext::Scalar;

use super::dlpack::contiguous_count;
use super::{Described, Device, Foreign};
use crate::devices::ordinal_of;

/// The `typestr` of each type that has one, without its byte order.
const TYPES: [(&str, Scalar); 14] = [
    ("f4", Scalar::Real(DType::F32)),
    ("f2", Scalar::Real(DType::F16)),
    ("f8", Scalar::Real(DType::F64)),
    ("i1", Scalar::Real(DType::I8)),
    ("i2", Scalar::Real(DType::I16)),
    ("i4", Scalar::Real(DType::I32)),
    ("i8", Scalar::Real(DType::I64)),
    ("u1", Scalar::Real(DType::U8)),
    ("u2", Scalar::Real(DType::U16)),
    ("u4", Scalar::Real(DType::U32)),
    ("u8", Scalar::Real(DType::U64)),
    ("c8", Scalar::Complex(DType::F32)),
    ("c16", Scalar::Complex(DType::F64)),
    ("b1", Scalar::Bool),
];

/// The `typestr` of `scalar`. One that has none, such as bfloat16, is plain bytes, as in PyTorch.
pub(crate) fn typestr(scalar: Scalar) -> String {
    let order = if scalar.size() == 1 { '|' } else { '<' };
    match TYPES.iter().find(|(_, known)| *known == scalar) {
        Some((code, _)) => format!("{order}{code}"),
        None => format!("{order}V{}", scalar.size()),
    }
}

fn name(py: Python<'_>) -> &Bound<'_, PyString> {
    intern!(py, "__cuda_array_interface__")
}

pub(super) fn is_offered(object: &Bound<'_, PyAny>) -> bool {
    object.hasattr(name(object.py())).unwrap_or(true)
}

/// The stream that the interface of `object` names, whatever else is wrong with it.
pub(super) fn stream_of(object: &Bound<'_, PyAny>) -> Option<usize> {
    object.getattr(name(object.py())).ok()?.get_item("stream").ok()?.extract().ok()
}

/// The memory of `object`, or the reason why it cannot be used; `None` if it has no interface.
pub(super) fn find<'py>(object: &Bound<'py, PyAny>) -> Option<Result<Foreign<'py>, String>> {
    let interface = object.getattr_opt(name(object.py())).transpose()?;
    let found = interface.and_then(|interface| read(object, interface.cast()?));
    Some(found.unwrap_or_else(|error| Err(format!("has a bad __cuda_array_interface__: {error}"))))
}

/// The outer error is for an entry that is missing or of the wrong type.
fn read<'py>(
    object: &Bound<'py, PyAny>,
    interface: &Bound<'py, PyDict>,
) -> PyResult<Result<Foreign<'py>, String>> {
    let py = object.py();
    let required = |key| interface.as_any().get_item(key);
    let optional = |key| interface.get_item(key).map(|value| value.filter(|it| !it.is_none()));
    let shape: Vec<i64> = required(intern!(py, "shape"))?.extract()?;
    let (start, read_only): (usize, Bound<'_, PyAny>) = required(intern!(py, "data"))?.extract()?;
    let strides =
        optional(intern!(py, "strides"))?.map(|it| it.extract::<Vec<i64>>()).transpose()?;
    let stream = optional(intern!(py, "stream"))?.map(|it| it.extract()).transpose()?;
    let typestr = required(intern!(py, "typestr"))?;
    let typestr: &str = typestr.extract()?;

    if optional(intern!(py, "mask"))?.is_some() {
        return Ok(Err("has a mask; pass an array without one".into()));
    }
    let Some(scalar) = scalar_of(object, typestr) else {
        return Ok(Err(format!("has the unsupported type {typestr}; pass a view of it as uint8")));
    };
    let count = contiguous_count(&shape, &strides.unwrap_or_default(), scalar.size());
    let Some(len) = count.and_then(|count| count.checked_mul(scalar.size())) else {
        return Ok(Err("is not contiguous in C order; pass a copy that is".into()));
    };
    let ordinal = match (len > 0).then(|| ordinal_of(py, start as u64)) {
        None => dlpack_ordinal(object),
        Some(Ok(Some(ordinal))) => Some(ordinal),
        Some(Ok(None)) => return Ok(Err(format!("starts at {start:#x}, which is on no GPU"))),
        Some(Err(error)) => return Ok(Err(format!("cannot be used: {error}"))),
    };
    let memory = Described {
        start: ptr::without_provenance_mut(start),
        len,
        scalar,
        writable: !read_only.is_truthy()?,
        device: Some(Device { ordinal, stream, is_tensor: false }),
        storage: object.clone(),
    };
    Ok(Ok(Foreign { memory, shape: shape.iter().map(|&length| length as usize).collect() }))
}

/// The number of the GPU that `__dlpack_device__` names, if `object` has that too.
fn dlpack_ordinal(object: &Bound<'_, PyAny>) -> Option<usize> {
    let device = object.call_method0(intern!(object.py(), "__dlpack_device__")).ok()?;
    device.get_item(1).ok()?.extract().ok()
}

/// Plain bytes are of the type that the array's `dtype` names, if that has their size.
fn scalar_of(object: &Bound<'_, PyAny>, typestr: &str) -> Option<Scalar> {
    let code = typestr.strip_prefix(['<', '|', '='])?;
    let Some(size) = code.strip_prefix('V') else {
        return TYPES.iter().find(|(known, _)| *known == code).map(|&(_, scalar)| scalar);
    };
    let dtype = object.getattr(intern!(object.py(), "dtype")).ok()?;
    Scalar::named(&dtype.to_string()).filter(|scalar| size.parse() == Ok(scalar.size()))
}
