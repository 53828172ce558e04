//! The native half of `tenon.ep`, which checks shapes and makes arrays in Python.

mod pool;
mod typed;

use std::any::Any;

use pool::RowsMemory;
use pyo3::prelude::*;
use tenon::Result;
use tenon::ep::{Footprint, Placement, Settings};
pub(crate) use typed::with_ids;
use typed::{AnyExchange, Combine, TokenType};

use crate::argument::{Arg, Parse};
use crate::buffer::Buffer;
use crate::error::{invalid, raise};
use crate::group::Group;
use crate::mutex::InterruptibleMutex;
use crate::wait;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Exchange>()?;
    module.add_class::<Handle>()?;
    module.add_class::<RowsMemory>()?;
    module.add_function(wrap_pyfunction!(footprint, module)?)?;
    module.add_function(wrap_pyfunction!(balanced_placement, module)?)
}

/// The routing of one dispatch. It serves any number of later calls on the same exchange.
#[pyclass(frozen, module = "tenon.ep")]
struct Handle(tenon::ep::Handle);

#[pymethods]
impl Handle {
    /// The number of tokens that this rank dispatched.
    #[getter]
    fn tokens(&self) -> usize {
        self.0.tokens()
    }

    /// The number of rows that it got, padding included.
    #[getter]
    fn rows(&self) -> usize {
        self.0.rows()
    }

    /// The number of tokens that its rows are copies of, this rank's own included.
    #[getter]
    fn tokens_received(&self) -> usize {
        self.0.tokens_received()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

#[pyclass(frozen, module = "tenon._tenon")]
pub(crate) struct Exchange {
    /// Only the destructor takes it.
    exchange: Option<InterruptibleMutex<Box<dyn AnyExchange>>>,
    #[pyo3(get)]
    mode: String,
    #[pyo3(get)]
    local_experts: Vec<u32>,
}

#[pymethods]
impl Exchange {
    #[new]
    fn new(py: Python<'_>, group: &Group, settings: &Bound<'_, PyAny>) -> PyResult<Self> {
        let parsed = parse(settings);
        group.with(py, |group| match parsed {
            Ok((token, settings)) => (token.open)(group, settings).map(|exchange| Self {
                mode: exchange.mode(),
                local_experts: exchange.local_experts(),
                exchange: Some(InterruptibleMutex::new(exchange)),
            }),
            Err(error) => Err(tenon_ep::ext::refuse(group, error)),
        })
    }

    fn load(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.call(py, "load", |exchange| Ok(exchange.load()))
    }

    fn reset_load(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, "reset_load", |exchange| {
            exchange.reset_load();
            Ok(())
        })
    }

    fn reject(&self, py: Python<'_>, call: &str, problem: &str) -> PyResult<()> {
        self.call(py, call, |_| Err(invalid(problem)))
    }

    fn dispatch(
        &self,
        tokens: &Bound<'_, PyAny>,
        ids: &Bound<'_, PyAny>,
        weights: &Bound<'_, PyAny>,
        fp8: Arg<bool>,
    ) -> PyResult<(RowsMemory, Handle)> {
        let named = [("tokens", tokens), ("ids", ids), ("weights", weights)];
        let inputs = named.map(|(name, object)| Buffer::input(name, object));
        self.call(tokens.py(), "dispatch", |exchange| {
            let [tokens, ids, weights] = inputs;
            let (memory, handle) =
                exchange.dispatch(&[tokens?, ids?, weights?], fp8.named("fp8")?)?;
            Ok((memory, Handle(handle)))
        })
    }

    fn dispatch_again(
        &self,
        handle: &Handle,
        tokens: &Bound<'_, PyAny>,
        fp8: Arg<bool>,
    ) -> PyResult<RowsMemory> {
        let (py, tokens) = (tokens.py(), Buffer::input("tokens", tokens));
        self.call(py, "dispatch_again", |exchange| {
            exchange.dispatch_again(&handle.0, &tokens?, fp8.named("fp8")?)
        })
    }

    /// Makes the `call` that is one of the three kinds of combine.
    fn combine(
        &self,
        call: &str,
        handle: &Handle,
        input: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (how, name) = match call {
            "combine" => (Combine::Weighted, "results"),
            "combine_unweighted" => (Combine::Unweighted, "results"),
            _ => (Combine::Scalars, "scalars"),
        };
        let (py, input, out) = (out.py(), Buffer::input(name, input), Buffer::output("out", out));
        self.call(py, call, |exchange| match (input?, out?) {
            (input, out) if out.overlaps(&input) => {
                Err(invalid(format!("`out` overlaps `{name}`; pass other memory")))
            }
            (input, mut out) => exchange.combine(how, &handle.0, &input, &mut out),
        })
    }

    /// Returns whether the tokens travel in FP8.
    fn send_dispatch(
        &self,
        tokens: &Bound<'_, PyAny>,
        ids: &Bound<'_, PyAny>,
        weights: &Bound<'_, PyAny>,
        fp8: Arg<bool>,
    ) -> PyResult<bool> {
        let named = [("tokens", tokens), ("ids", ids), ("weights", weights)];
        let inputs = named.map(|(name, object)| Buffer::input(name, object));
        self.call(tokens.py(), "send_dispatch", |exchange| {
            let ([tokens, ids, weights], fp8) = (inputs, fp8.named("fp8")?);
            exchange.send_dispatch(&[tokens?, ids?, weights?], fp8).map(|()| fp8)
        })
    }

    fn receive_dispatch(&self, py: Python<'_>) -> PyResult<(RowsMemory, Handle)> {
        let (memory, handle) = self.call(py, "dispatch", |exchange| exchange.receive_dispatch())?;
        Ok((memory, Handle(handle)))
    }

    fn send_combine(&self, handle: &Handle, results: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, results) = (results.py(), Buffer::input("results", results));
        self.call(py, "send_combine", |exchange| exchange.send_combine(&handle.0, &results?))
    }

    fn receive_combine(&self, handle: &Handle, out: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, out) = (out.py(), Buffer::output("out", out));
        self.call(py, "combine", |exchange| exchange.receive_combine(&handle.0, &mut out?))
    }
}

impl Exchange {
    /// Lends `act` the [`tenon::ep::Exchange`], whatever its type of token, for the call `name`.
    pub(crate) fn lend(
        &self,
        py: Python<'_>,
        name: &str,
        act: impl FnOnce(&mut dyn Any) -> Result<()> + Send,
    ) -> PyResult<()> {
        self.call(py, name, |exchange| act(exchange.as_any()))
    }

    /// Locks the exchange, and runs `act`. Whatever goes wrong fails the exchange on all ranks.
    fn call<V: Send>(
        &self,
        py: Python<'_>,
        name: &str,
        act: impl FnOnce(&mut dyn AnyExchange) -> Result<V> + Send,
    ) -> PyResult<V> {
        wait::blocking(py, || {
            let mut exchange = self.exchange.as_ref().expect("it is not being dropped").lock()?;
            act(&mut **exchange).map_err(|error| exchange.reject(name, error))
        })
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        wait::dispose(self.exchange.take());
    }
}

fn parse(all: &Bound<'_, PyAny>) -> Result<(TokenType, Settings)> {
    fn get<T: Parse>(all: &Bound<'_, PyAny>, name: &str) -> Result<T> {
        let parsed = all.get_item(name).map_err(|error| error.to_string());
        let parsed = parsed.and_then(|value| T::parse(&value));
        parsed.map_err(|problem| invalid(format!("`{name}`: {problem}")))
    }
    let count = |name| get::<usize>(all, name);
    let mut settings =
        Settings::new(count("hidden")?, count("experts")?, count("top_k")?, count("max_tokens")?)
            .alignment(count("alignment")?)
            .power_of_two_scales(get(all, "power_of_two_scales")?);
    if let Some(mode) = get::<Option<String>>(all, "mode")? {
        settings = settings.mode(mode.parse()?);
    }
    if let Some(chunk) = get(all, "chunk")? {
        settings = settings.chunk(chunk);
    }
    if let Some(lists) = get(all, "placement")? {
        settings = settings.placement(Placement::new(lists));
    }
    Ok((TokenType::of(get(all, "dtype")?), settings))
}

/// The fields of `tenon.ep.Footprint`, in its order.
#[pyfunction]
fn footprint(py: Python<'_>, group: &Group, settings: &Bound<'_, PyAny>) -> PyResult<[usize; 6]> {
    let (token, settings) = parse(settings).map_err(|error| raise(py, error))?;
    let Footprint {
        window_bytes,
        scratch_bytes,
        handle_bytes,
        rows_bytes,
        mapped_bytes,
        max_rows,
        ..
    } = group.with(py, |group| (token.footprint)(&settings, group))?;
    Ok([window_bytes, scratch_bytes, handle_bytes, rows_bytes, mapped_bytes, max_rows])
}

/// The experts of each rank that even out `load`, which has a figure for each expert.
///
/// A rank holds up to `slots` experts, and slots to spare go to replicas of the busiest.
#[pyfunction]
fn balanced_placement(
    py: Python<'_>,
    load: Arg<Vec<usize>>,
    ranks: Arg<usize>,
    slots: Arg<usize>,
) -> PyResult<Vec<Vec<u32>>> {
    let balance = || {
        let load: Vec<_> = load.named("load")?.into_iter().map(|rows| rows as u64).collect();
        let ranks = ranks.named("ranks")?;
        let placement = Placement::balanced(&load, ranks, slots.named("slots")?)?;
        Ok((0..ranks).map(|rank| placement.experts_of(rank).to_vec()).collect())
    };
    py.detach(balance).map_err(|error| raise(py, error))
}
