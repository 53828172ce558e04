//! The class `Window`: memory that the other ranks put into.
//!
//! The element type is known only at run time, so this wraps a window of bytes, and checks offsets
//! in elements before it converts them. An array from `view` owns the memory that it lies in, but
//! not the window, so it stays valid after `close` and does not keep this rank in the job.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods, PyTuple};
use tenon::transport::Memory;
use tenon::{Error, ErrorKind, Result};
use tenon_collectives::ext::{GroupExt, Scalar};
use tenon_engine::{Communicator, WindowExt};

use crate::argument::{Arg, Parse};
use crate::buffer::Buffer;
use crate::error::{describe, invalid, raise};
use crate::mutex::{InterruptibleMutex, lock};
use crate::wait;

/// Elements on every rank of a group that the others can put into, and signals to say so.
///
/// A signal is a 64-bit counter that starts at zero and only grows. Each rank has a set of them for
/// every writer. A rank that sees a signal's value also sees all that its writer put into this
/// window before. Puts themselves may land in any order, even those of one writer.
///
/// Offsets are in elements. A bad argument fails the group, but a wait that times out or is
/// interrupted does not. Threads that call one window take turns.
#[pyclass(frozen, weakref, module = "tenon")]
pub(crate) struct Window {
    open: InterruptibleMutex<Option<Open>>,
    /// For `view`, which must not wait for the lock on `open`. It is locked only with the GIL.
    memory: Mutex<Option<Memory>>,
    is_closed: AtomicBool,
    shape: Shape,
    signals: usize,
    /// Whether the type was given as PyTorch's, so that `view` returns a tensor.
    is_torch: bool,
}

/// The checked arguments of `Group.window`.
pub(crate) struct WindowArguments {
    len: usize,
    signals: usize,
    scalar: Scalar,
    is_torch: bool,
}

impl WindowArguments {
    pub(crate) fn parse(
        len: Arg<usize>,
        signals: Arg<usize>,
        dtype: &Bound<'_, PyAny>,
    ) -> Result<Self> {
        let (len, signals) = (len.named("len")?, signals.named("signals")?);
        let (scalar, is_torch) = element_type(dtype)?;
        Ok(Self { len, signals, scalar, is_torch })
    }
}

/// The state that `close` drops.
struct Open {
    window: tenon::Window<u8>,
    communicator: Communicator,
}

/// The address, number and type of this rank's elements.
#[derive(Clone, Copy)]
struct Shape {
    address: usize,
    len: usize,
    scalar: Scalar,
}

/// Keeps a window's memory mapped for as long as an array lies in it.
#[pyclass(frozen, module = "tenon._tenon")]
struct WindowMemory {
    _memory: Memory,
}

enum Payload {
    Buffer(Buffer),
    /// Elements of this rank's own window.
    Range(Range<usize>),
}

#[pymethods]
impl Window {
    /// Puts `payload` into the window of the rank `to`, from element `offset` on. That rank need
    /// not be in any call.
    ///
    /// A buffer is copied before this returns. A `range` stands for those elements of this rank's
    /// own window. They are sent with no extra copy, and must stay as they are until `flush`.
    fn put(&self, to: Arg<usize>, offset: Arg<usize>, payload: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, payload) = (payload.py(), Payload::parse(payload));
        self.call(py, |open| open.put(self.shape, to, offset, payload))
    }

    /// Raises this rank's signal number `signal` on the rank `to`, to `value`.
    fn signal(
        &self,
        py: Python<'_>,
        to: Arg<usize>,
        signal: Arg<usize>,
        value: Arg<u64>,
    ) -> PyResult<()> {
        self.call(py, |open| {
            let (to, signal, value) = open.check("signal", || {
                Ok((to.named("to")?, signal.named("signal")?, value.named("value")?))
            })?;
            open.window.signal(to, signal, value)
        })
    }

    /// A `put` and then a `signal`.
    fn put_signal(
        &self,
        to: Arg<usize>,
        offset: Arg<usize>,
        payload: &Bound<'_, PyAny>,
        signal: Arg<usize>,
        value: Arg<u64>,
    ) -> PyResult<()> {
        let (py, payload) = (payload.py(), Payload::parse(payload));
        self.call(py, |open| {
            let (to, signal, value) = open.check("put_signal", || {
                Ok((to.named("to")?, signal.named("signal")?, value.named("value")?))
            })?;
            open.put(self.shape, Arg::of(to), offset, payload)?;
            open.window.signal(to, signal, value)
        })
    }

    /// Waits until the signal number `signal` from the rank `source` is at least `value`, and
    /// returns what it is. With a `value` of zero it only looks.
    fn wait(
        &self,
        py: Python<'_>,
        source: Arg<usize>,
        signal: Arg<usize>,
        value: Arg<u64>,
    ) -> PyResult<u64> {
        self.call(py, |open| {
            let (source, signal, value) = open.check("wait", || {
                // Rust checks this too, but its message would call the argument `from`.
                let (source, size) = (source.named("source")?, open.communicator.members().len());
                if source >= size {
                    let problem = format!("`source` is rank {source}");
                    return Err(invalid(format!("{problem}, but the group has {size} ranks")));
                }
                Ok((source, signal.named("signal")?, value.named("value")?))
            })?;
            open.window.wait(source, signal, value)
        })
    }

    /// Waits until every `range` that was put may be changed again. It does not mean that the puts
    /// have arrived: only a signal says that.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |open| open.window.flush())
    }

    /// Fills `into` with this rank's elements from `offset` on.
    fn read(&self, offset: Arg<usize>, into: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, into) = (into.py(), Buffer::output("into", into));
        self.call(py, |open| {
            let (source, mut into) = open.check("read", || self.shape.place(offset, into))?;
            match self.shape.locate(&into) {
                // A Rust slice must not alias the bytes that the window reads.
                Some(target) => open.window.put(open.communicator.rank(), target.start, source),
                None => open.window.read(source.start, into.as_mut()),
            }
        })
    }

    /// Copies `elements` into this rank's window, from `offset` on.
    fn write(&self, offset: Arg<usize>, elements: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, elements) = (elements.py(), Buffer::input("elements", elements));
        self.call(py, |open| {
            let (target, elements) = open.check("write", || self.shape.place(offset, elements))?;
            open.put_buffer(self.shape, open.communicator.rank(), target.start, &elements)
        })
    }

    /// This rank's elements where they lie: a tensor if the window's `dtype` was PyTorch's, and
    /// otherwise a NumPy array. Puts change it as they land. It stays valid after `close`.
    fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let memory = self.open.check_process().and_then(|()| {
            let memory = lock(&self.memory).clone();
            memory.ok_or_else(closed)
        });
        let owner = WindowMemory { _memory: memory.map_err(|error| raise(py, error))? };
        let Shape { address, len, scalar } = self.shape;
        let arguments = (self.is_torch, scalar.name(), owner, (address, len * scalar.size()));
        py.import("tenon._arrays")?.call_method1("flat", arguments)
    }

    /// Lets go of the window, and breaks off a call that another thread waits in. No other rank
    /// takes part. Until it is closed or dropped, a window keeps this rank in the job.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.release(py, None)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Closes the window. An exception fails its group first, since peers may wait for its signals.
    #[pyo3(signature = (*details))]
    fn __exit__(&self, details: &Bound<'_, PyTuple>) -> PyResult<()> {
        let exception = details.get_item(1).ok().filter(|exception| {
            !exception.is_none() && !exception.is_instance_of::<PySystemExit>()
        });
        self.release(details.py(), exception.as_ref().map(describe))
    }

    fn __len__(&self) -> usize {
        self.shape.len
    }

    fn __repr__(&self) -> String {
        let Shape { len, scalar, .. } = self.shape;
        format!("<tenon.Window: {len} × {scalar}, {} signals>", self.signals)
    }
}

impl Window {
    /// Makes a window together with the other members of `group`. Call it without the GIL.
    pub(crate) fn new(group: &mut tenon::Group, arguments: WindowArguments) -> Result<Self> {
        let WindowArguments { len, signals, scalar, is_torch } = arguments;
        let window = group.window_of(scalar, len, signals)?;
        let (memory, start) = window.memory()?;
        let address = memory.as_ptr().expose_provenance() + start;
        Ok(Self {
            open: InterruptibleMutex::new(Some(Open {
                window,
                communicator: group.communicator().share()?,
            })),
            memory: Mutex::new(Some(memory)),
            is_closed: AtomicBool::new(false),
            shape: Shape { address, len, scalar },
            signals,
            is_torch,
        })
    }

    /// Locks the window, and runs `act` without the GIL.
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut Open) -> Result<T> + Send,
    ) -> PyResult<T> {
        let is_closed = || self.is_closed.load(Relaxed);
        let (result, raised) = wait::blocking_unless(py, is_closed, || {
            let mut held = self.open.lock()?;
            act(held.as_mut().filter(|_| !is_closed()).ok_or_else(closed)?)
        });
        if is_closed() {
            // A signal handler that closed the window could not lock it, since this thread held it.
            self.release(py, None)?;
        }
        match raised {
            Some(exception) => Err(exception),
            None => result.map_err(|error| raise(py, if is_closed() { closed() } else { error })),
        }
    }

    /// Closes the window. If this rank `raised` an exception, the group fails with that first.
    fn release(&self, py: Python<'_>, raised: Option<String>) -> PyResult<()> {
        self.is_closed.store(true, Relaxed);
        let memory = lock(&self.memory).take();
        wait::blocking(py, move || {
            let open = self.open.lock().ok().and_then(|mut held| held.take());
            if let (Some(Open { communicator, .. }), Some(what)) = (&open, raised) {
                let me = communicator.members()[communicator.rank()];
                let message = format!("rank {me} raised {what:.2000}");
                communicator.fail(Error::new(ErrorKind::Aborted, message).blaming([me]));
            }
            drop((open, memory));
            Ok(())
        })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        wait::dispose(self.open.get_mut().and_then(Option::take));
    }
}

impl Open {
    /// Fails the group if `parse` finds a bad argument to `method`, so that no peer waits.
    fn check<T>(&self, method: &str, parse: impl FnOnce() -> Result<T>) -> Result<T> {
        parse().map_err(|error| self.communicator.reject(method, error))
    }

    fn put(
        &mut self,
        shape: Shape,
        to: Arg<usize>,
        offset: Arg<usize>,
        payload: Result<Payload>,
    ) -> Result<()> {
        let (to, payload) = self.check("put", || Ok((to.named("to")?, payload?)))?;
        match payload {
            Payload::Buffer(buffer) => {
                let (target, buffer) = self.check("put", || shape.place(offset, Ok(buffer)))?;
                self.put_buffer(shape, to, target.start, &buffer)
            }
            Payload::Range(range) => {
                let (source, target) = self.check("put", || {
                    let source = shape.bytes("payload", range.start, range.len())?;
                    Ok((source, shape.bytes("offset", offset.named("offset")?, range.len())?))
                })?;
                self.window.put(to, target.start, source)
            }
        }
    }

    /// `start` is in bytes.
    fn put_buffer(&mut self, shape: Shape, to: usize, start: usize, buffer: &Buffer) -> Result<()> {
        match shape.locate(buffer).filter(|_| to == self.communicator.rank()) {
            // The source may overlap the target. A range is moved at once, but a slice in pieces.
            Some(source) => self.window.put(to, start, source),
            None => self.window.put(to, start, buffer),
        }
    }
}

impl Shape {
    /// The bytes of `count` elements from `start` on. `argument` is to blame if they do not exist.
    fn bytes(self, argument: &str, start: usize, count: usize) -> Result<Range<usize>> {
        let (len, size) = (self.len, self.scalar.size());
        if start <= len && count <= len - start {
            return Ok(start * size..(start + count) * size);
        }
        Err(invalid(format!(
            "`{argument}` asks for {count} elements from {start} on, but the window has {len}"
        )))
    }

    /// Checks a buffer that is to be copied to or from `offset`, and returns those bytes with it.
    fn place(self, offset: Arg<usize>, buffer: Result<Buffer>) -> Result<(Range<usize>, Buffer)> {
        let buffer = buffer?;
        buffer.expect(self.scalar)?;
        Ok((self.bytes("offset", offset.named("offset")?, buffer.count())?, buffer))
    }

    /// Which of the window's bytes `buffer` is, if it is a part of a view.
    fn locate(self, buffer: &Buffer) -> Option<Range<usize>> {
        let Range { start, end } = buffer.addresses();
        let part = start.checked_sub(self.address)?..end - self.address;
        (part.end <= self.len * self.scalar.size()).then_some(part)
    }
}

impl Payload {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self> {
        let Ok(range) = object.cast::<PyRange>() else {
            return Buffer::input("payload", object).map(Self::Buffer);
        };
        match (range.start(), range.stop(), range.step()) {
            (Ok(start @ 0..), Ok(stop), Ok(1)) if start <= stop => {
                Ok(Self::Range(start.unsigned_abs()..stop.unsigned_abs()))
            }
            _ => Err(invalid(format!(
                "`payload` is {object:?}, but must run upwards in steps of 1, within the window"
            ))),
        }
    }
}

/// The type that `dtype` is or names, and whether `dtype` is PyTorch's.
fn element_type(dtype: &Bound<'_, PyAny>) -> Result<(Scalar, bool)> {
    let name = dtype
        .py()
        .import("tenon._arrays")
        .and_then(|arrays| arrays.call_method1("type_name", (dtype,)));
    let scalar = name.ok().and_then(|name| Scalar::named(&String::parse(&name).ok()?));
    let scalar = scalar.ok_or_else(|| {
        let remedy = "a NumPy or PyTorch type of number, or a name such as 'float32'";
        invalid(format!("`dtype` is {:.80}, but must be {remedy}", format!("{dtype:?}")))
    })?;
    Ok((scalar, dtype.get_type().module().is_ok_and(|module| module == "torch")))
}

fn closed() -> Error {
    invalid("this window has been closed; make another with `Group.window`")
}
