//! PyTorch's tensors, read through DLPack and their Python methods, so that no version of it is
//! linked.

use std::ptr;
use std::sync::Mutex;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use tenon::gpu::Vendor;
use tenon_collectives::ext::Scalar;

use super::dlpack::{Describer, Extent};
use super::{Described, Device};
use crate::devices::require_vendor;
use crate::error::type_name;
use crate::mutex::lock;

struct Torch {
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    dtypes: Vec<(Py<PyAny>, Scalar)>,
    describer: Option<Describer>,
    /// Whose GPUs this build of PyTorch calls `cuda`.
    vendor: Vendor,
    /// `torch.cuda.current_stream`, which takes microseconds.
    current_stream: Py<PyAny>,
    /// What that has returned, with the number of each stream's GPU and its handle. Locked only
    /// with the GIL.
    streams: Mutex<Vec<(usize, usize, Py<PyAny>)>>,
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
        let is_for_rocm = !torch.getattr("version")?.getattr("hip")?.is_none();
        Ok(Self {
            vendor: if is_for_rocm { Vendor::Amd } else { Vendor::Nvidia },
            tensor: torch.getattr("Tensor")?.cast_into()?.unbind(),
            parameter: torch.getattr("nn")?.getattr("Parameter")?.cast_into()?.unbind(),
            dtypes: Scalar::all().filter_map(dtype).collect(),
            describer: Describer::of(&torch.getattr("Tensor")?),
            current_stream: torch.getattr("cuda")?.getattr("current_stream")?.unbind(),
            streams: Mutex::default(),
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
        let Extent { start, len, scalar, gpu } = match described {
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
        if let Some(Err(problem)) = gpu.map(|_| require_vendor(py, self.vendor)) {
            return Ok(Err(problem));
        }
        let start = ptr::with_exposed_provenance_mut(start);
        let device = gpu.map(|ordinal| self.device(py, ordinal)).transpose()?;
        Ok(Ok(Described { start, len, scalar, writable: true, device, storage }))
    }

    /// The GPU of this number, with PyTorch's current stream on it.
    fn device(&self, py: Python<'_>, ordinal: usize) -> PyResult<Device> {
        let quickly = self
            .describer
            .as_ref()
            .and_then(|table| table.current_stream(py, self.vendor, ordinal));
        let slowly = || self.current_stream.call1(py, (ordinal,))?.getattr(py, "cuda_stream");
        let stream = quickly.map_or_else(|| slowly()?.extract(py), Ok)?;
        Ok(Device { ordinal: Some(ordinal), stream: Some(stream), is_tensor: true })
    }

    /// Finds the extent of any tensor, or what is wrong with it, with a call for each property.
    fn ask(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Result<Extent, String>> {
        let py = tensor.py();
        let dispatch = intern!(py, "__torch_dispatch__");
        if !tensor.get_type().getattr(dispatch)?.is(self.tensor.getattr(py, dispatch)?) {
            let kind = type_name(tensor);
            return Ok(Err(format!("is a {kind}, with no memory of its own; pass a plain tensor")));
        }
        let gpu = if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            None
        } else if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            Some(tensor.call_method0(intern!(py, "get_device"))?.extract()?)
        } else {
            let device = tensor.getattr("device")?;
            return Ok(Err(format!("is on the device {device}; pass a CPU or CUDA tensor")));
        };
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
        let len = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        Ok(Ok(Extent { start, len, scalar, gpu }))
    }
}

/// Tells PyTorch's allocator that `tensor` is in use on the current stream of the GPU `ordinal`,
/// which has this `handle`. If the tensor was made on another stream, its memory is then not given
/// out again before this stream's work has ended.
pub(crate) fn record_stream(
    tensor: &Bound<'_, PyAny>,
    ordinal: usize,
    handle: usize,
) -> PyResult<()> {
    let py = tensor.py();
    let Some(torch) = Torch::get(py) else { return Ok(()) };
    let known = lock(&torch.streams)
        .iter()
        .find(|(gpu, known, _)| (*gpu, *known) == (ordinal, handle))
        .map(|(.., stream)| stream.clone_ref(py));
    let stream = match known {
        Some(stream) => stream,
        None => {
            let stream = torch.current_stream.call1(py, (ordinal,))?;
            lock(&torch.streams).push((ordinal, handle, stream.clone_ref(py)));
            stream
        }
    };
    tensor.call_method1(intern!(py, "record_stream"), (stream,)).map(drop)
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
