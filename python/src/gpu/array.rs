//! The class `GpuArray`: a result on a GPU, for a caller whose library is not PyTorch.

use std::sync::Arc;

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tenon::gpu::Stream;
use tenon_collectives::ext::Scalar;

use super::pool::Block;
use super::queue::{self, LEGACY};
use super::{Site, StreamArg};
use crate::argument::{Arg, Parse};
use crate::buffer::capsule::{Export, dlpack_device};
use crate::buffer::{self, interface};
use crate::error::{invalid, raise};

/// Contiguous elements on a GPU. Any library takes them with no copy, by its `from_dlpack` or
/// through `__cuda_array_interface__`.
///
/// Once nothing refers to it, its memory goes to a later result on the stream that made it.
#[pyclass(frozen, weakref, module = "tenon")]
pub(super) struct GpuArray {
    /// `None` if the array is empty.
    block: Option<Arc<Block>>,
    shape: Vec<usize>,
    scalar: Scalar,
    stream: Stream,
}

#[pymethods]
impl GpuArray {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The name of the elements' type, such as "bfloat16".
    #[getter]
    fn dtype(&self) -> &'static str {
        self.scalar.name()
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("typestr", interface::typestr(self.scalar))?;
        interface.set_item("data", (self.address(), false))?;
        interface.set_item("strides", py.None())?;
        interface.set_item("stream", self.handle())?;
        Ok(interface)
    }

    fn __dlpack_device__(&self) -> (i32, usize) {
        dlpack_device(self.stream.gpu())
    }

    /// Later work on `stream` waits for what has been queued on the array's own.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, usize)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        if copy == Some(true) || dl_device.is_some_and(|it| it != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("a GpuArray makes no copies; import it, then copy"));
        }
        let consumer = match stream {
            None => Some(LEGACY),
            Some(stream) if stream.eq(-1)? => None,
            Some(stream) => Some(StreamArg::parse(stream).map_err(PyBufferError::new_err)?.handle),
        };
        let gpu = self.stream.gpu();
        if let Some(handle) = consumer.filter(|&it| it != self.handle()) {
            let ordered = queue::order(&self.stream, &queue::stream(gpu, handle));
            ordered.map_err(|error| raise(py, error))?;
        }
        let export = Export {
            address: self.address(),
            shape: &self.shape,
            scalar: self.scalar,
            gpu,
            owner: Box::new(self.block.clone()),
        };
        export.into_capsule(py, max_version.is_some_and(|(major, _)| major >= 1))
    }

    fn __repr__(&self) -> String {
        let (Self { shape, scalar, .. }, ordinal) = (self, self.stream.gpu().ordinal());
        format!("<tenon.GpuArray: {scalar} of shape {shape:?} on GPU {ordinal}>")
    }
}

impl GpuArray {
    fn handle(&self) -> usize {
        queue::canonical(self.stream.as_raw().addr())
    }

    fn address(&self) -> u64 {
        self.block.as_ref().map_or(0, |block| block.address())
    }
}

/// A new array for a call whose first array is `like`, by default of the same type.
#[pyfunction]
pub(super) fn gpu_array(
    like: &Bound<'_, PyAny>,
    shape: Vec<usize>,
    dtype: Option<&str>,
    zeros: bool,
    stream: Arg<Option<StreamArg>>,
) -> PyResult<GpuArray> {
    let py = like.py();
    let make = || {
        let mut site = Site::new(stream)?.keeping_arrays(false);
        let own = site.input("array", like)?.scalar();
        let scalar = dtype.map_or(Some(own), Scalar::named);
        let scalar = scalar.ok_or_else(|| invalid("no array has that type"))?;
        let stream = site.open_on_gpu(py, None)?.stream().clone();
        let bytes = shape.iter().fold(scalar.size(), |bytes, &axis| bytes.saturating_mul(axis));
        let block = (bytes > 0).then(|| py.detach(|| Block::take(&stream, bytes, zeros)));
        Ok(GpuArray { block: block.transpose()?.map(Arc::new), shape, scalar, stream })
    };
    make().map_err(|error| raise(py, error))
}

/// The shape of an array that has only DLPack or `__cuda_array_interface__` to say it.
#[pyfunction]
pub(super) fn foreign_shape(array: &Bound<'_, PyAny>) -> Option<Vec<usize>> {
    buffer::foreign_shape(array)
}
