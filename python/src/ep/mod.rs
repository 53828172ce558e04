//! The native half of `tenon.ep`, which checks shapes and makes arrays in Python.

mod pool;
mod side;
mod typed;

use std::any::Any;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use pool::RowsMemory;
use pyo3::prelude::*;
use side::AnyHandle;
use tenon::Fp8Format;
use tenon::Result;
use tenon::ep::{Footprint, Placement, Settings};
pub(crate) use typed::with_id;
use typed::{AnyExchange, Combine};

use crate::argument::{Arg, Parse};
use crate::buffer::Buffer;
use crate::error::{invalid, raise};
use crate::float::FloatType;
use crate::gpu::{self, Cap, DeviceArg, LayerSlot, Queue, Site, StreamArg};
use crate::group::Group;
use crate::mutex::{InterruptibleMutex, lock};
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
struct Handle(AnyHandle);

#[pymethods]
impl Handle {
    /// The number of tokens that this rank dispatched.
    #[getter]
    fn tokens(&self) -> usize {
        match &self.0 {
            AnyHandle::Host(handle) => handle.tokens(),
            AnyHandle::Gpu(handle) => handle.tokens(),
        }
    }

    /// The number of rows that it got, padding included. In low-latency mode on a GPU, it is the
    /// most that can come.
    #[getter]
    fn rows(&self) -> usize {
        match &self.0 {
            AnyHandle::Host(handle) => handle.rows(),
            AnyHandle::Gpu(handle) => handle.rows(),
        }
    }

    /// The number of tokens that its rows are copies of, this rank's own included. Only a dispatch
    /// in the host's memory knows it.
    #[getter]
    fn tokens_received(&self, py: Python<'_>) -> PyResult<usize> {
        match &self.0 {
            AnyHandle::Host(handle) => Ok(handle.tokens_received()),
            AnyHandle::Gpu(_) => Err(raise(
                py,
                invalid("a dispatch on a GPU does not count its tokens; use the rows' `counts`"),
            )),
        }
    }

    fn __repr__(&self) -> String {
        match &self.0 {
            AnyHandle::Host(handle) => format!("{handle:?}"),
            AnyHandle::Gpu(handle) => format!("{handle:?}"),
        }
    }
}

/// The tokens, ids and weights of a dispatch.
type Picks<'py> = [Bound<'py, PyAny>; 3];

/// Each call on arrays takes their `stream`. One that gives rows takes an [`Allocate`](side::Allocate).
#[pyclass(frozen, module = "tenon._tenon")]
pub(crate) struct Exchange {
    /// Only the destructor takes it.
    exchange: Option<InterruptibleMutex<Box<dyn AnyExchange>>>,
    /// Locked only with the GIL.
    cap: Mutex<Cap>,
    /// The working memory of experts on a GPU. Locked only while the exchange is lent.
    pub(crate) layer: Mutex<LayerSlot>,
    #[pyo3(get)]
    mode: String,
    #[pyo3(get)]
    local_experts: Vec<u32>,
}

#[pymethods]
impl Exchange {
    #[new]
    fn new(py: Python<'_>, group: &Group, settings: &Bound<'_, PyAny>) -> PyResult<Self> {
        let parsed = parse(settings).and_then(|(token, parsed, gpu)| {
            let stream = gpu.map(|ordinal| gpu::default_stream(py, ordinal)).transpose()?;
            Ok((token, parsed, stream, get::<Cap>(settings, "multiprocessors")?))
        });
        group.with(py, |group| {
            let (token, settings, stream, cap) =
                parsed.map_err(|error| tenon_ep::ext::refuse(group, error))?;
            let exchange = typed::open(group, token, settings, stream.as_ref())?;
            Ok(Self {
                cap: Mutex::new(cap),
                layer: Mutex::default(),
                mode: exchange.mode(),
                local_experts: exchange.local_experts(),
                exchange: Some(InterruptibleMutex::new(exchange)),
            })
        })
    }

    /// Whether the ranks have agreed on the FNUZ variant of FP8.
    #[getter]
    fn prefers_fnuz(&self, py: Python<'_>) -> PyResult<bool> {
        self.locked(py, |exchange| Ok(exchange.fp8_format() == Fp8Format::E4m3Fnuz))
    }

    #[getter]
    pub(crate) fn multiprocessors(&self) -> Cap {
        *lock(&self.cap)
    }

    #[setter]
    fn set_multiprocessors(&self, py: Python<'_>, cap: Arg<Cap>) -> PyResult<()> {
        *lock(&self.cap) = cap.named("multiprocessors").map_err(|error| raise(py, error))?;
        Ok(())
    }

    #[getter]
    fn timeout(&self, py: Python<'_>) -> PyResult<f64> {
        self.locked(py, |exchange| Ok(exchange.timeout().as_secs_f64()))
    }

    #[setter]
    fn set_timeout(&self, py: Python<'_>, timeout: Arg<Duration>) -> PyResult<()> {
        let timeout = timeout.named("timeout").map_err(|error| raise(py, error))?;
        if timeout.is_zero() {
            return Err(raise(py, invalid("`timeout` must be above zero")));
        }
        self.locked(py, |exchange| {
            exchange.set_timeout(timeout);
            Ok(())
        })
    }

    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        self.locked(py, |exchange| exchange.test())
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        gpu::release_finished();
        self.locked(py, |exchange| exchange.check())
    }

    fn load(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.locked(py, |exchange| exchange.load())
    }

    fn reset_load(&self, py: Python<'_>) -> PyResult<()> {
        self.locked(py, |exchange| {
            exchange.reset_load();
            Ok(())
        })
    }

    fn reject(&self, py: Python<'_>, call: &str, problem: &str) -> PyResult<()> {
        Err(self.refuse(py, call, invalid(problem)))
    }

    fn dispatch(
        &self,
        picks: Picks<'_>,
        fp8: Fp8Choice,
        allocate: &Bound<'_, PyAny>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<(Option<RowsMemory>, Handle)> {
        let (py, new) = (allocate.py(), allocate.clone().unbind());
        let (inputs, mut queue) = self.take(py, "dispatch", stream, |site| inputs(site, &picks))?;
        queue.iter_mut().for_each(|queue| queue.hold(allocate));
        let (memory, handle) = self.call(py, "dispatch", queue.as_ref(), |exchange| {
            exchange.dispatch(&inputs, variant(fp8)?, new)
        })?;
        Ok((memory, Handle(handle)))
    }

    fn dispatch_again(
        &self,
        handle: &Handle,
        tokens: &Bound<'_, PyAny>,
        fp8: Fp8Choice,
        allocate: &Bound<'_, PyAny>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Option<RowsMemory>> {
        let (py, new, call) = (allocate.py(), allocate.clone().unbind(), "dispatch_again");
        let (tokens, mut queue) =
            self.take(py, call, stream, |site| site.input("tokens", tokens))?;
        queue.iter_mut().for_each(|queue| queue.hold(allocate));
        self.call(py, call, queue.as_ref(), |exchange| {
            exchange.dispatch_again(&handle.0, &tokens, variant(fp8)?, new)
        })
    }

    /// Makes the `call` that is one of the three kinds of combine.
    fn combine(
        &self,
        call: &str,
        handle: &Handle,
        input: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<()> {
        let (how, name) = match call {
            "combine" => (Combine::Weighted, "results"),
            "combine_unweighted" => (Combine::Unweighted, "results"),
            _ => (Combine::Scalars, "scalars"),
        };
        let py = out.py();
        let ((input, mut out), queue) = self.take(py, call, stream, |site| {
            let (input, out) = (site.input(name, input)?, site.output("out", out)?);
            if out.overlaps(&input) {
                return Err(invalid(format!("`out` overlaps `{name}`; pass other memory")));
            }
            Ok((input, out))
        })?;
        self.call(py, call, queue.as_ref(), |it| it.combine(how, &handle.0, &input, &mut out))
    }

    /// Returns whether the tokens travel in FP8.
    fn send_dispatch(
        &self,
        py: Python<'_>,
        picks: Picks<'_>,
        fp8: Fp8Choice,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<bool> {
        let (inputs, queue) =
            self.take(py, "send_dispatch", stream, |site| inputs(site, &picks))?;
        self.call(py, "send_dispatch", queue.as_ref(), |exchange| {
            let fp8 = variant(fp8)?;
            exchange.send_dispatch(&inputs, fp8).map(|()| fp8.is_some())
        })
    }

    /// `like` is an empty array in the place of the tokens that were sent.
    fn receive_dispatch(
        &self,
        like: &Bound<'_, PyAny>,
        allocate: &Bound<'_, PyAny>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<(Option<RowsMemory>, Handle)> {
        let (py, new) = (allocate.py(), allocate.clone().unbind());
        let (_, mut queue) =
            self.take(py, "dispatch", stream, |site| site.input("tokens", like))?;
        queue.iter_mut().for_each(|queue| queue.hold(allocate));
        let (memory, handle) =
            self.call(py, "dispatch", queue.as_ref(), |it| it.receive_dispatch(new))?;
        Ok((memory, Handle(handle)))
    }

    fn send_combine(
        &self,
        handle: &Handle,
        results: &Bound<'_, PyAny>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<()> {
        let (py, call) = (results.py(), "send_combine");
        let (results, queue) =
            self.take(py, call, stream, |site| site.input("results", results))?;
        self.call(py, call, queue.as_ref(), |it| it.send_combine(&handle.0, &results))
    }

    fn receive_combine(
        &self,
        out: &Bound<'_, PyAny>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<()> {
        let py = out.py();
        let (mut out, queue) = self.take(py, "combine", stream, |site| site.output("out", out))?;
        self.call(py, "combine", queue.as_ref(), |it| it.receive_combine(&mut out))
    }
}

fn inputs(site: &mut Site, [tokens, ids, weights]: &Picks<'_>) -> Result<[Buffer; 3]> {
    Ok([site.input("tokens", tokens)?, site.input("ids", ids)?, site.input("weights", weights)?])
}

impl Exchange {
    /// Lends `act` the [`tenon::ep::Exchange`], whatever its type, for the call `name`. It has been
    /// moved to the stream of `queue`, and without one it is in the host's memory.
    pub(crate) fn lend(
        &self,
        py: Python<'_>,
        name: &str,
        queue: Option<&Queue>,
        act: impl FnOnce(&mut dyn Any) -> Result<()> + Send,
    ) -> PyResult<()> {
        self.call(py, name, queue, |exchange| act(exchange.as_any()))
    }

    /// The exception for a bad argument of the call `name`, which fails the exchange on all ranks.
    #[cold]
    pub(crate) fn refuse(&self, py: Python<'_>, name: &str, error: tenon::Error) -> PyErr {
        let Err(exception) = self.locked::<Infallible>(py, |it| Err(it.reject(name, error)));
        exception
    }

    /// Takes the arrays of the call `name` with `parse`, and gets its queue ready if it has one.
    fn take<A>(
        &self,
        py: Python<'_>,
        name: &str,
        stream: Arg<Option<StreamArg>>,
        parse: impl FnOnce(&mut Site) -> Result<A>,
    ) -> PyResult<(A, Option<Queue>)> {
        let taken = Site::new(stream)
            .and_then(|mut site| Ok((parse(&mut site)?, site.open(py, self.multiprocessors())?)));
        taken.map_err(|error| self.refuse(py, name, error))
    }

    /// Makes the call `name` on the stream of `queue`, or else in the host's memory. Whatever goes
    /// wrong fails the exchange on all ranks, unless the call is being captured and so has not run.
    fn call<V: Send>(
        &self,
        py: Python<'_>,
        name: &str,
        queue: Option<&Queue>,
        act: impl FnOnce(&mut dyn AnyExchange) -> Result<V> + Send,
    ) -> PyResult<V> {
        let stream = queue.map(Queue::stream);
        self.locked(py, |exchange| {
            exchange.move_to(stream).and_then(|()| act(exchange)).map_err(|error| {
                let is_captured = stream.is_some_and(|it| it.is_capturing().unwrap_or(false));
                if is_captured { error } else { exchange.reject(name, error) }
            })
        })
    }

    /// Locks the exchange, and runs `act` without the GIL.
    fn locked<V: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut dyn AnyExchange) -> Result<V> + Send,
    ) -> PyResult<V> {
        let exchange = self.exchange.as_ref().expect("it is not being dropped");
        wait::blocking(py, || act(&mut **exchange.lock()?))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        wait::dispose((self.exchange.take(), lock(&self.layer).take()));
    }
}

fn get<T: Parse>(all: &Bound<'_, PyAny>, name: &str) -> Result<T> {
    let parsed = all.get_item(name).map_err(|error| error.to_string());
    let parsed = parsed.and_then(|value| T::parse(&value));
    parsed.map_err(|problem| invalid(format!("`{name}`: {problem}")))
}

/// The type of token, the settings, and the number of the GPU if there is one.
fn parse(all: &Bound<'_, PyAny>) -> Result<(FloatType, Settings, Option<usize>)> {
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
    let device: Option<DeviceArg> = get(all, "device")?;
    Ok((get(all, "dtype")?, settings, device.and_then(|device| device.0)))
}

/// The fields of `tenon.ep.Footprint`, in its order.
#[pyfunction]
fn footprint(py: Python<'_>, group: &Group, settings: &Bound<'_, PyAny>) -> PyResult<[usize; 7]> {
    let (token, settings, gpu) = parse(settings).map_err(|error| raise(py, error))?;
    let Footprint {
        window_bytes,
        scratch_bytes,
        handle_bytes,
        rows_bytes,
        mapped_bytes,
        max_rows,
        halves_bytes,
        ..
    } = group.with(py, |group| typed::footprint(group, token, &settings, gpu.is_some()))?;
    Ok([
        window_bytes,
        scratch_bytes,
        handle_bytes,
        rows_bytes,
        mapped_bytes,
        max_rows,
        halves_bytes,
    ])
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

/// The argument `fp8`, and whether that means the FNUZ variant.
type Fp8Choice = (Arg<bool>, bool);

fn variant((fp8, is_fnuz): Fp8Choice) -> tenon::Result<Option<Fp8Format>> {
    let format = if is_fnuz { Fp8Format::E4m3Fnuz } else { Fp8Format::E4m3 };
    Ok(fp8.named("fp8")?.then_some(format))
}
