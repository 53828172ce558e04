//! Weights in any format, whose type of row is known only at run time.

use std::any::Any;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use tenon::gemm::{self, Weights};
use tenon::{Float, Result, gpu};
use tenon_collectives::ext::Scalar;

use crate::argument::Arg;
use crate::buffer::{Buffer, Take};
use crate::error::{invalid, raise};
use crate::float::{FloatType, with_float};
use crate::threads::Threads;

/// The groups, `n` and `k`.
pub(super) type Shape = (usize, usize, usize);

/// A `tenon._weights.Stored`: the format, shape, values, scales, zero points and group size.
#[derive(FromPyObject)]
pub(crate) struct Stored<'py>(
    Bound<'py, PyString>,
    Shape,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    Option<Bound<'py, PyAny>>,
    usize,
);

/// The memory of some [`Stored`] weights. It is looked up for each call, so that a tensor whose
/// storage has been replaced is read as it is now.
pub(crate) struct AnyWeights {
    name: &'static str,
    shape: Shape,
    memory: Memory,
}

#[allow(clippy::large_enum_variant, reason = "it lives on the stack, for one call")]
enum Memory {
    Plain(Buffer),
    Transposed(Buffer),
    Packed(Py<PackedWeights>),
    Quantised { format: Format, values: Buffer, scales: Buffer, zero_points: Option<Buffer> },
}

enum Format {
    Fp8,
    Int8,
    Int4 { group_size: usize },
    Mxfp4,
}

impl AnyWeights {
    /// The memory of the argument `name`.
    pub(crate) fn new(
        name: &'static str,
        stored: &Stored<'_>,
        mut take: impl Take,
    ) -> Result<Self> {
        let Stored(format, shape, values, scales, zero_points, group_size) = stored;
        let mut quantised = |format| -> Result<Memory> {
            Ok(Memory::Quantised {
                format,
                values: take("values", values)?,
                scales: take("scales", scales)?,
                zero_points: zero_points.as_ref().map(|it| take("zero_points", it)).transpose()?,
            })
        };
        let unreadable = |error: PyErr| invalid(format!("`{name}` cannot be read: {error}"));
        let memory = match format.to_str().map_err(unreadable)? {
            "plain" => Memory::Plain(take(name, values)?),
            "transposed" => {
                let stored = values.call_method1(intern!(values.py(), "swapaxes"), (1, 2));
                Memory::Transposed(take(name, &stored.map_err(unreadable)?)?)
            }
            "packed" => {
                let packed = values.cast().map_err(|error| unreadable(error.into()))?;
                Memory::Packed(packed.clone().unbind())
            }
            "fp8" => quantised(Format::Fp8)?,
            "int8" => quantised(Format::Int8)?,
            "int4" => quantised(Format::Int4 { group_size: *group_size })?,
            "mxfp4" => quantised(Format::Mxfp4)?,
            other => return Err(invalid(format!("`{name}` has the unknown format {other}"))),
        };
        Ok(Self { name, shape: *shape, memory })
    }

    /// The type of the rows that these weights multiply. Quantised weights take any.
    pub(crate) fn row_type(&self) -> Result<Option<FloatType>> {
        match &self.memory {
            Memory::Plain(values) | Memory::Transposed(values) => FloatType::of(values).map(Some),
            Memory::Packed(packed) => Ok(Some(packed.get().row_type)),
            Memory::Quantised { .. } => Ok(None),
        }
    }

    pub(crate) fn overlaps(&self, other: &Buffer) -> bool {
        match &self.memory {
            Memory::Plain(values) | Memory::Transposed(values) => values.overlaps(other),
            Memory::Packed(_) => false,
            Memory::Quantised { values, scales, zero_points, .. } => {
                [values, scales].into_iter().chain(zero_points).any(|part| part.overlaps(other))
            }
        }
    }

    /// The weights, for rows of `T`. If they are for another type, the error blames `rows`.
    pub(crate) fn view<T: Float>(&self, rows: &str) -> Result<Weights<'_, T>> {
        self.expect_rows::<T>(rows)?;
        let (groups, n, k) = self.shape;
        Ok(match &self.memory {
            Memory::Plain(values) => Weights::new(values.slice()?, groups, n, k)?,
            Memory::Transposed(values) => Weights::transposed(values.slice()?, groups, n, k)?,
            Memory::Packed(packed) => {
                let packed = packed.get().weights.downcast_ref();
                packed.map(gemm::PackedWeights::weights).ok_or_else(|| {
                    invalid(format!("`{}` was packed for another type", self.name))
                })?
            }
            Memory::Quantised { format, values, scales, zero_points } => match *format {
                Format::Fp8 => with_float!(FloatType::of(scales)?, S => {
                    Weights::fp8(values.e4m3()?, scales.slice::<S>()?, groups, n, k)?
                }),
                Format::Int8 => with_float!(FloatType::of(scales)?, S => {
                    Weights::int8(values.slice()?, scales.slice::<S>()?, groups, n, k)?
                }),
                Format::Int4 { group_size } => with_float!(FloatType::of(scales)?, S => {
                    let (values, scales) = (values.slice()?, scales.slice::<S>()?);
                    let zero_points = zero_points.as_ref().map(Buffer::slice).transpose()?;
                    Weights::int4(values, scales, zero_points, group_size, groups, n, k)?
                }),
                Format::Mxfp4 => {
                    let values = values.bytes_of("float4_e2m1fn_x2")?;
                    Weights::mxfp4(values, scales.bytes_of("float8_e8m0fnu")?, groups, n, k)?
                }
            },
        })
    }

    /// Like [`view`](Self::view), for weights on a GPU.
    pub(crate) fn gpu_view<T: Float>(&self, rows: &str) -> Result<gpu::gemm::Weights<'_, T>> {
        self.expect_rows::<T>(rows)?;
        let (groups, n, k) = self.shape;
        match &self.memory {
            Memory::Plain(values) => gpu::gemm::Weights::new(values.gpu_slice()?, groups, n, k),
            Memory::Quantised { format: Format::Fp8, values, scales, .. } => {
                with_float!(FloatType::of(scales)?, S => {
                    let scales = scales.gpu_slice::<S>()?;
                    match values.is_fnuz() {
                        true => gpu::gemm::Weights::fp8_fnuz(values.gpu_fnuz()?, scales, groups, n, k),
                        false => gpu::gemm::Weights::fp8(values.gpu_e4m3()?, scales, groups, n, k),
                    }
                })
            }
            _ => Err(invalid(format!(
                "`{}` is in a form that only the CPU multiplies; on a GPU, pass contiguous weights \
                 or QuantisedWeights.fp8",
                self.name
            ))),
        }
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        match &self.memory {
            Memory::Plain(values)
            | Memory::Transposed(values)
            | Memory::Quantised { values, .. } => values.device().is_some(),
            Memory::Packed(_) => false,
        }
    }

    fn expect_rows<T: Float>(&self, rows: &str) -> Result<()> {
        let (name, wanted) = (self.name, Scalar::Real(T::DTYPE).name());
        match self.row_type()?.map(FloatType::name) {
            Some(own) if own != wanted => Err(invalid(format!(
                "`{rows}` holds {wanted}, but `{name}` is for {own}; give them one type"
            ))),
            _ => Ok(()),
        }
    }
}

/// Runs `body` on the argument `weights` without the GIL, and gives it a type of row that they take.
pub(super) fn compute<V: Send>(
    py: Python<'_>,
    weights: &Stored<'_>,
    body: impl FnOnce(&AnyWeights, FloatType) -> Result<V> + Send,
) -> Result<V> {
    let (weights, threads) =
        (AnyWeights::new("weights", weights, Buffer::input)?, Threads::choose(py));
    let row_type = weights.row_type()?.unwrap_or(FloatType::F32);
    py.detach(|| threads.run(|| body(&weights, row_type)))
}

/// A [`gemm::PackedWeights`] of any type.
#[pyclass(frozen, module = "tenon._tenon")]
pub(super) struct PackedWeights {
    weights: Box<dyn Any + Send + Sync>,
    row_type: FloatType,
}

#[pymethods]
impl PackedWeights {
    #[new]
    fn new(py: Python<'_>, weights: Stored<'_>, dtype: Arg<Option<FloatType>>) -> PyResult<Self> {
        let packed = compute(py, &weights, |weights, own| {
            let row_type = dtype.named("dtype")?.unwrap_or(own);
            with_float!(row_type, T => {
                let packed = gemm::PackedWeights::new(weights.view::<T>("dtype")?)?;
                Ok(Self { weights: Box::new(packed), row_type })
            })
        });
        packed.map_err(|error| raise(py, error))
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.row_type.name()
    }
}

/// Raises if the arrays of `weights` do not fit their format.
#[pyfunction]
pub(super) fn check_weights(py: Python<'_>, weights: Stored<'_>) -> PyResult<()> {
    let check = || {
        let weights = AnyWeights::new("weights", &weights, Buffer::inspect)?;
        with_float!(weights.row_type()?.unwrap_or(FloatType::F32), T => match weights.is_on_gpu() {
            true => weights.gpu_view::<T>("weights").map(drop),
            false => weights.view::<T>("weights").map(drop),
        })
    };
    check().map_err(|error| raise(py, error))
}

/// Writes the matrix of one `group` to `out`, or else those of all.
#[pyfunction]
pub(super) fn dequantise(
    weights: Stored<'_>,
    group: Option<usize>,
    out: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let (py, out) = (out.py(), Buffer::output("out", out));
    let written = compute(py, &weights, |any, row_type| {
        let mut out = out?;
        if any.overlaps(&out) {
            return Err(invalid("`out` overlaps the weights; pass other memory"));
        }
        with_float!(row_type, T => with_float!(FloatType::of(&out)?, Y => {
            let all = any.view::<T>("weights")?;
            let weights = group.map_or(Ok(all), |group| all.group(group))?;
            Ok(weights.dequantise::<Y>(out.slice_mut()?)?)
        }))
    });
    written.map_err(|error| raise(py, error))
}
