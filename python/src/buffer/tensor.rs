//! PyTorch's tensors, read through DLPack and their Python methods, so that no version of it is
//! linked.

use std::ptr;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use tenon_collectives::ext::Scalar;

use super::Described;
use super::dlpack::{Describer, Extent};
use crate::error::type_name;

struct Torch {
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    dtypes: Vec<(Py<PyAny>, Scalar)>,
    describer: Option<Describer>,
}

impl Torch {
    /// PyTorch, if the program has imported it.
    #[inline]
    fn get(py: Python<'_>) -> Option<&Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || Self::load(py)).ok()
    }

    fn load(py: Python<'_>) -> PyResult<Self> {
        let torch = py.import("sys")?.getattr("modules")?.get_item("torch")?;
        let dtype = |scalar: Scalar| Some((torch.getattr(scalar.name()).ok()?.unbind(), scalar));
        Ok(Self {
            tensor: torch.getattr("Tensor")?.cast_into()?.unbind(),
            parameter: torch.getattr("nn")?.getattr("Parameter")?.cast_into()?.unbind(),
            dtypes: Scalar::all().filter_map(dtype).collect(),
            describer: Describer::of(&torch.getattr("Tensor")?),
        })
    }

    /// A tensor's memory, or the reason why it cannot be used. The outer error is one that PyTorch
    /// raised.
    #[inline]
    fn read<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Result<Described<'py>, String>> {
        let (py, class) = (tensor.py(), tensor.get_type());
        let is_plain = class.is(&self.tensor) || class.is(&self.parameter);
        let describer = self.describer.as_ref().filter(|_| is_plain);
        // SAFETY: a parameter is a tensor too.
        let described = describer.and_then(|describer| unsafe { describer.extent(tensor) });
        let Extent { start, len, scalar } = match described {
            Some(extent) => extent,
            None => match self.ask(tensor)? {
                Ok(extent) => extent,
                Err(problem) => return Ok(Err(problem)),
            },
        };
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Ok(Err("is a negated view; pass its resolve_neg()".into()));
        }
        // FSDP frees the storage of tensors that keep their shape.
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let base: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let room: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        let end = start.checked_sub(base).and_then(|offset| offset.checked_add(len));
        if len > 0 && (base == 0 || end.is_none_or(|end| end > room)) {
            return Ok(Err("has no storage for its elements; it may have been freed".into()));
        }
        let start = ptr::with_exposed_provenance_mut(start);
        Ok(Ok(Described { start, len, scalar, writable: true, storage }))
    }

    /// Finds the extent of any tensor, or what is wrong with it, with a call for each property.
    fn ask(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Result<Extent, String>> {
        let py = tensor.py();
        let dispatch = intern!(py, "__torch_dispatch__");
        if !tensor.get_type().getattr(dispatch)?.is(self.tensor.getattr(py, dispatch)?) {
            let kind = type_name(tensor);
            return Ok(Err(format!("is a {kind}, with no memory of its own; pass a plain tensor")));
        }
        if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            let device = tensor.getattr("device")?;
            return Ok(Err(format!("is on the device {device}; pass a tensor on the CPU")));
        }
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, scalar)) = self.dtypes.iter().find(|(known, _)| known.is(&dtype)) else {
            return Ok(Err(match tensor.getattr("is_quantized")?.is_truthy()? {
                true => format!("is quantised, as {dtype}; pass its int_repr() or dequantize()"),
                false => format!("has the unsupported type {dtype}; pass a view of it as uint8"),
            }));
        };
        // This raises for a sparse tensor, which would otherwise be called not contiguous.
        let start = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let is = |method| tensor.call_method0(method)?.is_truthy();
        if !is(intern!(py, "is_contiguous"))? {
            return Ok(Err("is not contiguous; pass its contiguous()".into()));
        }
        if matches!(scalar, Scalar::Complex(_)) && is(intern!(py, "is_conj"))? {
            return Ok(Err("is a conjugate view; pass its resolve_conj()".into()));
        }
        Ok(Ok(Extent { start, len: tensor.getattr(intern!(py, "nbytes"))?.extract()?, scalar }))
    }
}

/// The memory of `object`, or the reason why it cannot be used; `None` if it is no tensor.
#[inline]
pub(super) fn find<'py>(object: &Bound<'py, PyAny>) -> Option<Result<Described<'py>, String>> {
    let torch = Torch::get(object.py())?;
    object.is_instance(torch.tensor.bind(object.py())).ok()?.then(|| {
        torch.read(object).unwrap_or_else(|error| {
            Err(match object.getattr("layout").map(|layout| layout.to_string()) {
                Ok(layout) if layout != "torch.strided" => {
                    format!("has the layout {layout}; pass its to_dense()")
                }
                _ => format!("has no storage that can be used: {error}"),
            })
        })
    })
}
