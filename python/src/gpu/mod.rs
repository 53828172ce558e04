//! What calls on a GPU's arrays have in common.
//!
//! `site` finds where a call runs from its arguments, `queue` orders it among the arrays' streams,
//! and `retained` keeps the arrays alive until it has run. `array` and `pool` are for the results
//! that Tenon makes when the caller's library is not PyTorch. `layer` holds the experts' working
//! memory. `mark` orders the PyTorch back end's streams in a capture.

mod array;
mod layer;
mod mark;
mod pool;
mod queue;
mod retained;
mod site;

use pyo3::prelude::*;

pub(crate) use self::layer::LayerSlot;
pub(crate) use self::queue::{Queue, StreamArg, default_stream};
pub(crate) use self::retained::release_finished;
pub(crate) use self::site::{Cap, DeviceArg, Site};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<array::GpuArray>()?;
    module.add_class::<mark::StreamMark>()?;
    module.add_function(wrap_pyfunction!(array::gpu_array, module)?)?;
    module.add_function(wrap_pyfunction!(array::foreign_shape, module)?)
}
