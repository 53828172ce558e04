//! The native half of `tenon.gemm`, which checks shapes and makes arrays in Python.

mod quantised;
mod weights;

use pyo3::prelude::*;
use tenon::gemm::{self, Layout};

pub(crate) use self::weights::{AnyWeights, Stored};
use crate::argument::Arg;
use crate::buffer::Buffer;
use crate::error::{invalid, raise};
use crate::float::{FloatType, with_float};
use crate::threads::Threads;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<weights::PackedWeights>()?;
    module.add_class::<quantised::QuantisedMemory>()?;
    module.add_function(wrap_pyfunction!(weights::check_weights, module)?)?;
    module.add_function(wrap_pyfunction!(weights::dequantise, module)?)?;
    module.add_function(wrap_pyfunction!(quantised::quantise, module)?)?;
    module.add_function(wrap_pyfunction!(quantised::read_int4, module)?)?;
    module.add_function(wrap_pyfunction!(grouped, module)?)
}

/// The rows of `x` are in FP8 if they have `scales`.
#[pyfunction]
fn grouped(
    x: &Bound<'_, PyAny>,
    scales: Option<&Bound<'_, PyAny>>,
    weights: Stored<'_>,
    offsets: Arg<Option<Vec<u32>>>,
    counts: Arg<Option<Vec<u32>>>,
    slab_rows: usize,
    out: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let py = x.py();
    let multiply = || {
        let (x, scales) = (Buffer::input("x", x)?, Buffer::optional("scales", scales)?);
        let (weights, mut out) =
            (AnyWeights::new("weights", &weights)?, Buffer::output("out", out)?);
        if weights.overlaps(&out) || scales.iter().chain([&x]).any(|input| input.overlaps(&out)) {
            return Err(invalid("`out` overlaps `x`, `scales` or `weights`; pass other memory"));
        }
        let (offsets, counts) = (offsets.named("offsets")?, counts.named("counts")?);
        let layout = match (&offsets, &counts) {
            (Some(offsets), None) => Layout::contiguous(offsets),
            (Some(offsets), Some(counts)) => Layout::padded(offsets, counts),
            (None, counts) => Layout::masked(slab_rows, counts.as_deref().unwrap_or_default()),
        };
        let row_type = match scales {
            None if x.e4m3().is_ok() => {
                return Err(invalid("`x` holds bytes; for rows in FP8, give their `scales` too"));
            }
            None => FloatType::of(&x)?,
            Some(_) => weights.row_type()?.unwrap_or(FloatType::of(&out)?),
        };
        let work = || {
            with_float!(row_type, T => with_float!(FloatType::of(&out)?, Y => {
                let (weights, y) = (weights.view::<T>("x")?, out.slice_mut::<Y>()?);
                Ok(match &scales {
                    None => gemm::grouped(x.slice()?, weights, layout, y),
                    Some(scales) => gemm::grouped_fp8(x.e4m3()?, scales.slice()?, weights, layout, y),
                }?)
            }))
        };
        let threads = Threads::choose(py);
        py.detach(|| threads.run(work))
    };
    multiply().map_err(|error| raise(py, error))
}
