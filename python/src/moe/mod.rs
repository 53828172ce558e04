//! The native half of `tenon.moe`, which checks shapes and makes arrays in Python.

mod gpu;

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::BTreeMap;

use pyo3::prelude::*;
use tenon::moe::{self, Activation, Gate, Layer, Router};
use tenon::{Element, Error, Float, Result, ep};

use crate::argument::Arg;
use crate::buffer::{Buffer, Take};
use crate::ep::{Exchange, with_id};
use crate::error::{invalid, raise};
use crate::float::{FloatType, with_float};
use crate::gemm::{AnyWeights, Stored};
use crate::threads::Threads;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(check_experts, module)?)?;
    module.add_function(wrap_pyfunction!(run_experts, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::run_gpu_experts, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::check_layers, module)?)?;
    module.add_function(wrap_pyfunction!(local_ids, module)?)?;
    module.add_function(wrap_pyfunction!(route, module)?)
}

/// What Python holds of some experts: `up`, `down`, their biases, and a `tenon.moe._Gating`.
#[derive(FromPyObject)]
struct Parts<'py>(
    Stored<'py>,
    Stored<'py>,
    Option<Bound<'py, PyAny>>,
    Option<Bound<'py, PyAny>>,
    (Arg<String>, Arg<String>, Arg<f32>, Arg<f32>),
);

/// The memory of some experts, for one call.
struct AnyExperts {
    up: AnyWeights,
    down: AnyWeights,
    biases: [Option<Buffer>; 2],
    gate: Gate,
    activation: Activation,
}

impl AnyExperts {
    fn new(parts: Parts<'_>, mut take: impl Take) -> Result<Self> {
        let Parts(up, down, up_bias, down_bias, (activation, gate, alpha, limit)) = parts;
        let activation = activation.named("activation")?.parse();
        let activation = match activation.map_err(|why| invalid(format!("`activation`: {why}")))? {
            Activation::ClampedSwiglu { .. } => Activation::ClampedSwiglu {
                alpha: alpha.named("alpha")?,
                limit: limit.named("limit")?,
            },
            other => other,
        };
        Ok(Self {
            up: AnyWeights::new("up", &up, &mut take)?,
            down: AnyWeights::new("down", &down, &mut take)?,
            biases: [
                up_bias.map(|bias| take("up_bias", &bias)).transpose()?,
                down_bias.map(|bias| take("down_bias", &bias)).transpose()?,
            ],
            gate: gate.named("gate")?.parse().map_err(|why| invalid(format!("`gate`: {why}")))?,
            activation,
        })
    }

    fn overlaps(&self, other: &Buffer) -> bool {
        self.up.overlaps(other)
            || self.down.overlaps(other)
            || self.biases.iter().flatten().any(|bias| bias.overlaps(other))
    }

    /// The experts, for tokens of `T`. If they are for another type, the error blames `rows`.
    fn view<T: Float>(&self, rows: &str) -> Result<moe::Experts<'_, T>> {
        let (up, down) = (self.up.view(rows)?, self.down.view(rows)?);
        let [up_bias, down_bias] =
            self.biases.each_ref().map(|bias| bias.as_ref().map(Buffer::slice).transpose());
        moe::Experts::new(up, down, self.gate, self.activation)?.with_biases(up_bias?, down_bias?)
    }
}

/// Raises if the parts of `experts` do not fit each other.
#[pyfunction]
fn check_experts(py: Python<'_>, experts: Parts<'_>) -> PyResult<()> {
    let check = || {
        let experts = AnyExperts::new(experts, Buffer::inspect)?;
        let of_bias = experts.biases.iter().flatten().next().map(FloatType::of).transpose()?;
        let row_type = experts.up.row_type()?.or(experts.down.row_type()?).or(of_bias);
        with_float!(row_type.unwrap_or(FloatType::F32), T => match experts.up.is_on_gpu() {
            true => experts.gpu_view::<T>("up").map(drop),
            false => experts.view::<T>("up").map(drop),
        })
    };
    check().map_err(|error| raise(py, error))
}

/// The tokens, ids and weights.
type Inputs<'py> = [Bound<'py, PyAny>; 3];

/// The arguments of one call of the fused layer.
struct Call {
    experts: AnyExperts,
    tokens: Buffer,
    ids: Buffer,
    weights: Buffer,
    out: Buffer,
    share: Option<Share>,
    fp8: bool,
}

impl Call {
    fn new(
        experts: Parts<'_>,
        [tokens, ids, weights]: &Inputs<'_>,
        out: &Bound<'_, PyAny>,
        fp8: Arg<bool>,
        mut take: impl Take,
    ) -> Result<Self> {
        let (tokens, ids) = (take("tokens", tokens)?, take("ids", ids)?);
        let (weights, out) = (take("weights", weights)?, take("out", out)?.writable()?);
        let experts = AnyExperts::new(experts, take)?;
        if experts.overlaps(&out) || [&tokens, &ids, &weights].iter().any(|it| it.overlaps(&out)) {
            return Err(invalid("`out` overlaps another argument; pass other memory"));
        }
        Ok(Self { experts, tokens, ids, weights, out, share: None, fp8: fp8.named("fp8")? })
    }

    /// `exchange` is a [`tenon::ep::Exchange`] of any type.
    fn run(&mut self, exchange: Option<&mut dyn Any>) -> Result<()> {
        let Self { experts, tokens, ids, weights, out, share, fp8 } = self;
        let local = share.map(|share| share.local_ids(ids)).transpose()?;
        with_float!(FloatType::of(tokens)?, T => {
            let (experts, tokens) = (experts.view::<T>("tokens")?, tokens.slice()?);
            let (weights, out) = (weights.slice()?, out.slice_mut()?);
            let exchange = exchange.map(|any| any.downcast_mut().ok_or_else(other_type));
            let exchange = exchange.transpose()?;
            with_layer(|layer| {
                layer.set_fp8_dispatch(*fp8);
                match &local {
                    Some(ids) => forward(layer, exchange, &experts, tokens, ids, weights, out),
                    None => with_id!(ids, I => {
                        forward(layer, exchange, &experts, tokens, ids.slice::<I>()?, weights, out)
                    }),
                }
            })
        })
    }
}

fn forward<T: Float, I: Element + Into<i64>>(
    layer: &mut Layer<T>,
    exchange: Option<&mut ep::Exchange<T>>,
    experts: &moe::Experts<'_, T>,
    tokens: &[T],
    ids: &[I],
    weights: &[f32],
    out: &mut [T],
) -> Result<()> {
    match exchange {
        Some(exchange) => layer.forward_over(exchange, experts, tokens, ids, weights, out),
        None => layer.forward(experts, tokens, ids, weights, out),
    }
}

fn other_type() -> Error {
    invalid("`tokens` does not hold the exchange's `dtype`; give them one type")
}

/// Lends `body` this thread's layer for `T`, whose working memory serves all experts.
fn with_layer<T: Float>(body: impl FnOnce(&mut Layer<T>) -> Result<()>) -> Result<()> {
    thread_local!(static IDLE: RefCell<BTreeMap<TypeId, Box<dyn Any>>> = RefCell::default());
    // The layer is taken out, since a signal handler may call this again while `body` waits.
    let idle = IDLE.with_borrow_mut(|idle| idle.remove(&TypeId::of::<T>()));
    let mut layer: Box<Layer<T>> =
        idle.and_then(|layer| layer.downcast().ok()).unwrap_or_else(|| Box::new(Layer::new()));
    let result = body(&mut layer);
    IDLE.with_borrow_mut(|idle| idle.insert(TypeId::of::<T>(), layer));
    result
}

/// With a `share`, the ids are first made local to it.
#[pyfunction]
fn run_experts<'py>(
    experts: Parts<'py>,
    inputs: Inputs<'py>,
    share: Option<Share>,
    out: &Bound<'_, PyAny>,
    exchange: Option<&Exchange>,
    fp8: Arg<bool>,
) -> PyResult<()> {
    let (py, call) = (out.py(), Call::new(experts, &inputs, out, fp8, Buffer::input));
    // The call is only borrowed below, so that its buffers are dropped with the GIL.
    let (mut call, threads) = (call.map(|call| Call { share, ..call }), Threads::choose(py));
    let mut run = |exchange: Option<&mut dyn Any>| {
        threads.run(|| call.as_mut().map_err(|error| error.clone())?.run(exchange))
    };
    match exchange {
        Some(exchange) => exchange.lend(py, "forward", None, |exchange| run(Some(exchange))),
        None => py.detach(|| run(None)).map_err(|error| raise(py, error)),
    }
}

/// A `tenon.torch._moe.Share`: the first expert that is here, their number, and the highest valid id.
#[derive(Clone, Copy, FromPyObject)]
struct Share(i32, i32, i32);

impl Share {
    /// Numbers the experts that are here from 0, and gives every other id as -1.
    fn local_ids(self, ids: &Buffer) -> Result<Vec<i32>> {
        let Self(first, count, last) = self;
        let local = |id: i64| match i32::try_from(id) {
            Ok(id @ -1..) if id <= last => {
                Ok(id.checked_sub(first).filter(|local| (0..count).contains(local)).unwrap_or(-1))
            }
            _ => Err(invalid(format!("`ids` holds {id}, but each must be from -1 to {last}"))),
        };
        with_id!(ids, I => widened(ids.slice::<I>()?).map(local).collect())
    }
}

fn widened<I: Copy + Into<i64>>(ids: &[I]) -> impl Iterator<Item = i64> {
    ids.iter().map(|&id| id.into())
}

#[pyfunction]
fn local_ids(ids: &Bound<'_, PyAny>, share: Share, out: &Bound<'_, PyAny>) -> PyResult<()> {
    let renumber = || {
        let local = share.local_ids(&Buffer::input("ids", ids)?)?;
        let mut out = Buffer::output("out", out)?;
        if out.count() != local.len() {
            return Err(invalid("`out` must have the length of `ids`"));
        }
        out.slice_mut().map(|out| out.copy_from_slice(&local))
    };
    renumber().map_err(|error| raise(out.py(), error))
}

/// The settings of `tenon.moe.route`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Routing<'py> {
    experts: usize,
    top_k: usize,
    score: Arg<String>,
    normalise: Arg<bool>,
    bias: Option<Bound<'py, PyAny>>,
    groups: Arg<Option<usize>>,
    top_groups: Arg<Option<usize>>,
    scale: Arg<f32>,
}

#[pyfunction]
fn route(
    routing: Routing<'_>,
    logits: &Bound<'_, PyAny>,
    ids: &Bound<'_, PyAny>,
    weights: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let py = logits.py();
    let route = || {
        let Routing { experts, top_k, score, normalise, bias, groups, top_groups, scale } = routing;
        let bias = Buffer::optional("bias", bias.as_ref())?;
        let mut router = match score.named("score")?.as_str() {
            "softmax" => Router::softmax(experts, top_k),
            "sigmoid" => Router::sigmoid(experts, top_k),
            other => {
                return Err(invalid(format!(
                    "`score` is {other:?}, but must be softmax or sigmoid"
                )));
            }
        };
        router = router.normalise(normalise.named("normalise")?).scale(scale.named("scale")?);
        if let Some(bias) = &bias {
            router = router.bias(bias.slice()?);
        }
        match (groups.named("groups")?, top_groups.named("top_groups")?) {
            (Some(groups), Some(top_groups)) => router = router.groups(groups, top_groups),
            (None, None) => {}
            _ => return Err(invalid("give both `groups` and `top_groups`, or neither")),
        }
        // Python has just made `ids` and `weights`, so they overlap nothing.
        let logits = Buffer::input("logits", logits)?;
        let (mut ids, mut weights) =
            (Buffer::output("ids", ids)?, Buffer::output("weights", weights)?);
        with_float!(FloatType::of(&logits)?, T => {
            let (logits, ids, weights) = (logits.slice::<T>()?, ids.slice_mut()?, weights.slice_mut()?);
            py.detach(|| router.route(logits, ids, weights))
        })
    };
    route().map_err(|error| raise(py, error))
}
