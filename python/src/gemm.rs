//! The native half of `tenon.gemm`, which checks shapes and makes arrays in Python.

use std::any::Any;
use std::process;
use std::sync::Mutex;

use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tenon::gemm::{self, Layout, Weights};
use tenon::{DType, Error, Float, Result, bf16, f16};

use crate::argument::Arg;
use crate::buffer::Buffer;
use crate::error::{invalid, raise};
use crate::mutex::lock;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PackedWeights>()?;
    module.add_function(wrap_pyfunction!(grouped, module)?)
}

/// The groups, `n` and `k`.
type Shape = (usize, usize, usize);

/// Evaluates `$body` with `$type` as the element type of the argument `$buffer`.
macro_rules! with_float {
    ($buffer:ident, $type:ident => $body:expr) => {
        with_float!($buffer, $type => $body; F32 f32, F16 f16, Bf16 bf16)
    };
    ($buffer:ident, $type:ident => $body:expr; $($variant:ident $float:ty),*) => {
        match $buffer.dtype() {
            $(Some(DType::$variant) => {
                type $type = $float;
                $body
            })*
            _ => Err(invalid(format!(
                "`{}` holds {}, but must hold float32, float16 or bfloat16",
                stringify!($buffer),
                $buffer.scalar()
            ))),
        }
    };
}

/// A [`gemm::PackedWeights`] of any type.
#[pyclass(frozen, module = "tenon._tenon")]
struct PackedWeights(Box<dyn Any + Send + Sync>);

#[pymethods]
impl PackedWeights {
    #[new]
    fn new(weights: &Bound<'_, PyAny>, shape: Shape) -> PyResult<Self> {
        let py = weights.py();
        let packed = Buffer::input("weights", weights).and_then(|weights| {
            py.detach(|| {
                with_float!(weights, T => {
                    let packed = gemm::PackedWeights::new(view::<T>(&weights, shape)?);
                    Ok(Self(Box::new(packed?)))
                })
            })
        });
        packed.map_err(|error| raise(py, error))
    }
}

enum AnyWeights<'a> {
    Plain(Buffer, Shape),
    Packed(&'a PackedWeights),
}

impl AnyWeights<'_> {
    fn of<T: Float>(&self) -> Result<Weights<'_, T>> {
        let weights = match self {
            Self::Plain(buffer, _) if buffer.dtype() != Some(T::DTYPE) => None,
            Self::Plain(buffer, shape) => Some(view(buffer, *shape)?),
            Self::Packed(packed) => packed.0.downcast_ref().map(gemm::PackedWeights::weights),
        };
        weights.ok_or_else(|| {
            let dtype = tenon_collectives::ext::Scalar::Real(T::DTYPE);
            invalid(format!("`x` holds {dtype}, and `weights` does not; give them one type"))
        })
    }
}

#[pyfunction]
fn grouped(
    x: &Bound<'_, PyAny>,
    weights: &Bound<'_, PyAny>,
    shape: Shape,
    offsets: Arg<Option<Vec<u32>>>,
    counts: Arg<Option<Vec<u32>>>,
    slab_rows: usize,
    out: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let py = x.py();
    let multiply = || {
        let (x, mut out) = (Buffer::input("x", x)?, Buffer::output("out", out)?);
        let weights = match weights.cast::<PackedWeights>() {
            Ok(packed) => AnyWeights::Packed(packed.get()),
            Err(_) => AnyWeights::Plain(Buffer::input("weights", weights)?, shape),
        };
        if out.overlaps(&x) || matches!(&weights, AnyWeights::Plain(w, _) if out.overlaps(w)) {
            return Err(invalid("`out` overlaps `x` or `weights`; pass other memory"));
        }
        let (offsets, counts) = (offsets.named("offsets")?, counts.named("counts")?);
        let layout = match (&offsets, &counts) {
            (Some(offsets), None) => Layout::contiguous(offsets),
            (Some(offsets), Some(counts)) => Layout::padded(offsets, counts),
            (None, counts) => Layout::masked(slab_rows, counts.as_deref().unwrap_or_default()),
        };
        let mut work = || {
            with_float!(x, T => with_float!(out, Y => {
                gemm::grouped::<T, Y>(x.slice()?, weights.of()?, layout, out.slice_mut()?)
                    .map_err(Error::from)
            }))
        };
        let pool = pool(py)?;
        py.detach(|| match pool {
            Some(pool) => pool.install(work),
            None => work(),
        })
    };
    multiply().map_err(|error| raise(py, error))
}

/// The pool to use in place of rayon's global one, whose threads a forked child lacks.
fn pool(_: Python<'_>) -> Result<Option<&'static ThreadPool>> {
    /// The last process to ask, and its answer. It is locked only with the GIL, which a fork holds.
    static LAST: Mutex<Option<(u32, Option<&ThreadPool>)>> = Mutex::new(None);
    let (mut last, me) = (lock(&LAST), process::id());
    let (asker, pool) = last.get_or_insert((me, None));
    if *asker != me {
        let built = ThreadPoolBuilder::new().build().map_err(|error| {
            invalid(format!("cannot start threads: {error}; lower RAYON_NUM_THREADS"))
        })?;
        // The pool is leaked, since a child that dropped it would signal threads that it does not
        // have.
        (*asker, *pool) = (me, Some(&*Box::leak(Box::new(built))));
    }
    Ok(*pool)
}

fn view<T: Float>(weights: &Buffer, (groups, n, k): Shape) -> Result<Weights<'_, T>> {
    Weights::new(weights.slice()?, groups, n, k).map_err(Error::from)
}
