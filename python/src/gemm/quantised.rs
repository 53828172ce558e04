//! Quantised weights that Rust has made, whose memory Python then sees as arrays.

use pyo3::prelude::*;
use tenon::Result;
use tenon::gemm::{Format, Int4Layout, QuantisedWeights};
use tenon_collectives::ext::Scalar;

use super::weights::{Shape, Stored, compute};
use crate::argument::Arg;
use crate::buffer::Buffer;
use crate::error::{invalid, raise};
use crate::float::{FloatType, with_float};
use crate::threads::Threads;

/// Keeps the memory of some quantised weights alive.
#[pyclass(frozen, module = "tenon._tenon")]
pub(super) struct QuantisedMemory(QuantisedWeights);

#[pymethods]
impl QuantisedMemory {
    /// The addresses and lengths in bytes of the values, the scales, and any zero points.
    #[getter]
    fn spans(&self) -> Vec<(usize, usize)> {
        let parts = [self.0.values(), self.0.scales()].into_iter().chain(self.0.zero_points());
        parts.map(|part| (part.as_ptr().expose_provenance(), part.len())).collect()
    }

    #[getter]
    fn scale_type(&self) -> &'static str {
        Scalar::Real(self.0.scale_type()).name()
    }
}

#[pyfunction]
pub(super) fn quantise(
    py: Python<'_>,
    weights: Stored<'_>,
    format: Arg<String>,
    group_size: Arg<usize>,
    zero_points: Arg<bool>,
) -> PyResult<QuantisedMemory> {
    let quantised = compute(py, &weights, |weights, row_type| {
        let format = match format.named("format")?.as_str() {
            "fp8" => Format::Fp8,
            "int8" => Format::Int8,
            "int4" => Format::Int4 {
                group_size: group_size.named("group_size")?,
                zero_points: zero_points.named("zero_points")?,
            },
            "mxfp4" => Format::Mxfp4,
            other => {
                let message =
                    format!("`format` is {other:?}, but must be fp8, int8, int4 or mxfp4");
                return Err(invalid(message));
            }
        };
        with_float!(row_type, T => Ok(QuantisedWeights::new(weights.view::<T>("weights")?, format)?))
    });
    quantised.map(QuantisedMemory).map_err(|error| raise(py, error))
}

/// Rearranges a checkpoint's int4 tensors, which are in the [`Int4Layout`] that `layout` names.
#[pyfunction]
pub(super) fn read_int4(
    layout: &str,
    values: &Bound<'_, PyAny>,
    scales: &Bound<'_, PyAny>,
    zero_points: Option<&Bound<'_, PyAny>>,
    group_size: usize,
    shape: Shape,
) -> PyResult<QuantisedMemory> {
    let py = values.py();
    let read = || -> Result<_> {
        let layout: Int4Layout = layout.parse().map_err(|why| invalid(format!("{why}")))?;
        let (values, scales) = (Buffer::input("values", values)?, Buffer::input("scales", scales)?);
        let zero_points = Buffer::optional("zero_points", zero_points)?;
        let zero_points = zero_points.as_ref().map(Buffer::slice).transpose()?;
        let (values, shape, threads) = (values.slice()?, shape.into(), Threads::choose(py));
        with_float!(FloatType::of(&scales)?, S => {
            let scales = scales.slice::<S>()?;
            let rearrange = || {
                QuantisedWeights::from_int4(layout, values, scales, zero_points, group_size, shape)
            };
            Ok(py.detach(|| threads.run(rearrange))?)
        })
    };
    read().map(QuantisedMemory).map_err(|error| raise(py, error))
}
