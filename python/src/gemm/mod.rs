//! The native half of `tenon.gemm`, which checks shapes and makes arrays in Python.

mod gpu;
mod quantised;
mod weights;

use pyo3::prelude::*;
use tenon::Result;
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
    module.add_function(wrap_pyfunction!(gpu::gpu_grouped, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::check_gemms, module)?)?;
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
            (AnyWeights::new("weights", &weights, Buffer::input)?, Buffer::output("out", out)?);
        check_overlap(&x, scales.as_ref(), &weights, &out)?;
        let (offsets, counts) = (offsets.named("offsets")?, counts.named("counts")?);
        let layout = host_layout(offsets.as_deref(), counts.as_deref(), slab_rows);
        let row_type = row_type(&x, scales.is_some(), &weights, &out)?;
        let work = || {
            with_float!(row_type, T => with_float!(FloatType::of(&out)?, Y => {
                let (weights, y) = (weights.view::<T>("x")?, out.slice_mut::<Y>()?);
                Ok(match &scales {
                    None => gemm::grouped(x.slice()?, weights, layout, y),
                    Some(scales) if x.is_fnuz() => {
                        gemm::grouped_fp8(x.fnuz()?, scales.slice()?, weights, layout, y)
                    }
                    Some(scales) => gemm::grouped_fp8(x.e4m3()?, scales.slice()?, weights, layout, y),
                }?)
            }))
        };
        let threads = Threads::choose(py);
        py.detach(|| threads.run(work))
    };
    multiply().map_err(|error| raise(py, error))
}

fn check_overlap(
    x: &Buffer,
    scales: Option<&Buffer>,
    weights: &AnyWeights,
    out: &Buffer,
) -> Result<()> {
    if weights.overlaps(out) || scales.into_iter().chain([x]).any(|input| input.overlaps(out)) {
        return Err(invalid("`out` overlaps `x`, `scales` or `weights`; pass other memory"));
    }
    Ok(())
}

fn host_layout<'a>(
    offsets: Option<&'a [u32]>,
    counts: Option<&'a [u32]>,
    slab_rows: usize,
) -> Layout<'a> {
    match (offsets, counts) {
        (Some(offsets), None) => Layout::contiguous(offsets),
        (Some(offsets), Some(counts)) => Layout::padded(offsets, counts),
        (None, counts) => Layout::masked(slab_rows, counts.unwrap_or_default()),
    }
}

/// The type in which the rows of `x` are multiplied.
fn row_type(x: &Buffer, is_fp8: bool, weights: &AnyWeights, out: &Buffer) -> Result<FloatType> {
    match is_fp8 {
        false if x.is_fnuz() || x.expect_bytes("float8_e4m3fn").is_ok() => {
            Err(invalid("`x` holds bytes; for rows in FP8, give their `scales` too"))
        }
        false => FloatType::of(x),
        true => Ok(weights.row_type()?.unwrap_or(FloatType::of(out)?)),
    }
}
