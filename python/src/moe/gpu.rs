//! The fused layer on a GPU.
//!
//! A layer is only working memory, which serves all experts. Each exchange has its own, so that the
//! calls of two exchanges can overlap. Calls without an exchange share one for each GPU.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Mutex;

use pyo3::prelude::*;
use tenon::ep::Exchange as TypedExchange;
use tenon::gpu::Stream;
use tenon::gpu::moe::{Experts, Layer};
use tenon::{Float, Result};

use super::{AnyExperts, Call, Inputs, Parts, other_type};
use crate::argument::Arg;
use crate::buffer::Buffer;
use crate::ep::{Exchange, with_id};
use crate::error::raise;
use crate::float::{FloatType, with_float};
use crate::gpu::{self, Cap, LayerSlot, Site, StreamArg};
use crate::mutex::lock;

/// By the number of their GPU and their type of token. Locked only without the GIL.
static SHARED: Mutex<BTreeMap<(usize, &str), LayerSlot>> = Mutex::new(BTreeMap::new());

impl AnyExperts {
    /// Like [`view`](Self::view), for experts on a GPU.
    pub(super) fn gpu_view<T: Float>(&self, rows: &str) -> Result<Experts<'_, T>> {
        let (up, down) = (self.up.gpu_view(rows)?, self.down.gpu_view(rows)?);
        let [up_bias, down_bias] =
            self.biases.each_ref().map(|bias| bias.as_ref().map(Buffer::gpu_slice).transpose());
        Experts::new(up, down, self.gate, self.activation)?.with_biases(up_bias?, down_bias?)
    }
}

impl Call {
    /// Queues the call on the layer in `slot`. `exchange` is a [`TypedExchange`] of any type.
    fn queue<T: Float>(
        &mut self,
        stream: &Stream,
        slot: &mut LayerSlot,
        exchange: Option<&mut dyn Any>,
    ) -> Result<()> {
        let Self { experts, tokens, ids, weights, out, fp8, .. } = self;
        let (experts, tokens) = (experts.gpu_view::<T>("tokens")?, tokens.gpu_slice()?);
        let (weights, out) = (weights.gpu_slice()?, out.gpu_slice_mut()?);
        let exchange = exchange.map(|any| any.downcast_mut().ok_or_else(other_type));
        let exchange: Option<&mut TypedExchange<T, Stream>> = exchange.transpose()?;
        let layer: &mut dyn Any = match slot {
            Some(layer) => &mut **layer,
            None => &mut **slot.insert(Box::new(Layer::<T>::new(stream)?)),
        };
        let layer: &mut Layer<T> = layer.downcast_mut().ok_or_else(other_type)?;
        layer.set_stream(stream)?;
        layer.set_fp8_dispatch(*fp8);
        with_id!(ids, I => match (exchange, ids.gpu_slice::<I>()?) {
            (Some(exchange), ids) => layer.forward_over(exchange, &experts, tokens, ids, weights, out),
            (None, ids) => layer.forward(&experts, tokens, ids, weights, out),
        })
    }
}

/// Without a `cap` of its own, the call has that of its `exchange`.
#[pyfunction]
pub(super) fn run_gpu_experts<'py>(
    experts: Parts<'py>,
    inputs: Inputs<'py>,
    out: &Bound<'py, PyAny>,
    exchange: Option<&Exchange>,
    fp8: Arg<bool>,
    place: (Arg<Option<StreamArg>>, Arg<Cap>),
) -> PyResult<()> {
    let (py, (stream, cap)) = (out.py(), place);
    let parse = || {
        let mut site = Site::new(stream)?;
        let call = Call::new(experts, &inputs, out, fp8, |name, it| site.input(name, it))?;
        let cap = cap.named("multiprocessors")?.or(exchange.and_then(Exchange::multiprocessors));
        Ok((FloatType::of(&call.tokens)?, call, site.open_on_gpu(py, cap)?))
    };
    let (token, mut call, queue) = parse().map_err(|error| match exchange {
        Some(exchange) => exchange.refuse(py, "forward", error),
        None => raise(py, error),
    })?;
    let stream = queue.stream();
    let mut run = |slot: &mut LayerSlot, exchange: Option<&mut dyn Any>| with_float!(token, T => call.queue::<T>(stream, slot, exchange));
    let Some(exchange) = exchange else {
        let key = (stream.gpu().ordinal(), token.name());
        let queued = py.detach(|| run(lock(&SHARED).entry(key).or_default(), None));
        return queued.map_err(|error| raise(py, error));
    };
    exchange.lend(py, "forward", Some(&queue), |typed| run(&mut lock(&exchange.layer), Some(typed)))
}

/// Raises if a GPU has found a wrong id in a call without an exchange that has returned, or in the
/// replay of a graph. It does not wait, so synchronise the stream first. A fault is raised once.
#[pyfunction]
pub(super) fn check_layers(py: Python<'_>) -> PyResult<()> {
    gpu::release_finished();
    let checked = py.detach(|| lock(&SHARED).values().flatten().try_for_each(|it| it.check()));
    checked.map_err(|error| raise(py, error))
}
