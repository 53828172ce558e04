//! A point in a captured stream, for the PyTorch back end. On HIP, PyTorch's own events cannot order
//! two forks of a capture after each other, and Tenon's can.

use pyo3::prelude::*;
use tenon::gpu::Gpu;
use tenon_gpu_kernels::runtime::Event;

use super::{StreamArg, queue};
use crate::argument::Arg;
use crate::devices;
use crate::error::raise;

/// The end of the work that a stream had when this was made.
#[pyclass(frozen, module = "tenon._tenon")]
pub(super) struct StreamMark {
    gpu: Gpu,
    event: Event,
}

#[pymethods]
impl StreamMark {
    #[new]
    fn new(py: Python<'_>, device: usize, stream: Arg<StreamArg>) -> PyResult<Self> {
        let make = || {
            let gpu = devices::open(py, device)?;
            let event = Event::new(&gpu)?;
            event.record(&queue::stream(&gpu, stream.named("stream")?.handle))?;
            Ok(Self { gpu, event })
        };
        make().map_err(|error| raise(py, error))
    }

    /// Has the later work of `stream` wait for the mark.
    fn wait(&self, py: Python<'_>, stream: Arg<StreamArg>) -> PyResult<()> {
        let stream = stream.named("stream").map(|it| queue::stream(&self.gpu, it.handle));
        stream.and_then(|stream| self.event.block(&stream)).map_err(|error| raise(py, error))
    }
}
