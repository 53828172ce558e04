//! The native module of the Python package.
//!
//! Two rules keep it from deadlock. No thread blocks while it holds the GIL (`wait`). And the
//! engine's threads never take the GIL: a Python object that they drop is released later, by a
//! thread that has it.
//!
//! `group`, `request`, `window`, `ep`, `gemm` and `moe` are the classes and functions that Python
//! sees, and `connect` and `exit` join and leave a job. Below them, `argument`, `buffer` and `float`
//! convert arguments, `devices` opens GPUs, `gpu` places calls on streams, `error` converts errors,
//! `threads` chooses the threads that compute, and `wait`, `mutex` and `shutdown` deal with Python's
//! threads and the GIL.

mod argument;
mod buffer;
mod call;
mod config;
mod connect;
mod devices;
mod ep;
mod error;
mod exit;
mod float;
mod gemm;
mod gpu;
mod group;
mod moe;
mod mutex;
mod request;
mod shutdown;
mod store;
mod threads;
mod wait;
mod window;

use pyo3::prelude::*;

// Buffers, and the locks that a fork must find free, rely on the GIL.
#[pymodule(gil_used = true)]
fn _tenon(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(connect::connect, module)?)?;
    module.add_class::<group::Group>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<window::Window>()?;
    ep::register(module)?;
    gemm::register(module)?;
    gpu::register(module)?;
    moe::register(module)?;
    exit::register(module)
}
