//! Where a call runs. Its first array decides between the host and a GPU, and gives the stream
//! unless the caller names one.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use tenon::Result;

use super::queue::{self, LEGACY, Queue, StreamArg};
use crate::argument::{Arg, Parse, expected};
use crate::buffer::{self, Buffer, Device};
use crate::devices;
use crate::error::invalid;

/// The argument `device`: the number of a GPU, or `None` for the host.
pub(crate) struct DeviceArg(pub(crate) Option<usize>);

impl Parse for DeviceArg {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        let module = object.py().import("tenon._gpu");
        let ordinal = module.and_then(|it| it.call_method1("ordinal", (object,))?.extract());
        ordinal.map(Self).map_err(|_| {
            expected("'cpu', 'gpu', 'gpu:1', 'cuda', 'cuda:1' or a GPU's number", object)
        })
    }
}

/// The most multiprocessors that a call's kernels may take.
pub(crate) type Cap = Option<std::num::NonZeroU32>;

/// The GPU of the latest call, for one whose arrays are all empty and do not name theirs.
static LATEST_GPU: AtomicUsize = AtomicUsize::new(0);

/// Takes the arrays of one call, and checks that they lie together.
pub(crate) struct Site {
    /// The name of the first array, and whether that is on a GPU.
    first: Option<(&'static str, bool)>,
    /// The first argument that named its GPU, with that GPU's number.
    gpu: Option<(&'static str, usize)>,
    /// The handle of the call's stream, once that is known.
    stream: Option<usize>,
    is_explicit: bool,
    /// The handles of the other streams that the arrays name.
    producers: Vec<usize>,
    /// What keeps the arrays' memory alive, or `None` if the caller sees to that.
    owners: Option<Vec<Py<PyAny>>>,
}

impl Site {
    /// `stream` is the call's argument of that name.
    #[inline]
    pub(crate) fn new(stream: Arg<Option<StreamArg>>) -> Result<Self> {
        let stream = stream.named("stream")?;
        Ok(Self {
            first: None,
            gpu: stream.and_then(|stream| Some(("stream", stream.ordinal?))),
            stream: stream.map(|stream| stream.handle),
            is_explicit: stream.is_some(),
            producers: Vec::new(),
            owners: Some(Vec::new()),
        })
    }

    /// Has the call keep its arrays alive only if `keeps`.
    #[inline]
    pub(crate) fn keeping_arrays(self, keeps: bool) -> Self {
        Self { owners: keeps.then(Vec::new), ..self }
    }

    /// The memory of the argument `name`, to be read.
    #[inline]
    pub(crate) fn input(&mut self, name: &'static str, array: &Bound<'_, PyAny>) -> Result<Buffer> {
        let (py, handle) = (array.py(), self.stream.unwrap_or(LEGACY));
        let buffer = Buffer::anywhere(name, array, &|gpu| queue::for_dlpack(py, gpu, handle))?;
        let (first, is_on_gpu) = *self.first.get_or_insert((name, buffer.device().is_some()));
        match buffer.device() {
            None if !is_on_gpu => Ok(buffer),
            Some(device) if is_on_gpu => self.add(array, &buffer, device).map(|()| buffer),
            None => Err(mixed(name, first)),
            Some(_) => Err(mixed(first, name)),
        }
    }

    /// The memory of the argument `name`, to be written.
    #[inline]
    pub(crate) fn output(
        &mut self,
        name: &'static str,
        array: &Bound<'_, PyAny>,
    ) -> Result<Buffer> {
        self.input(name, array)?.writable()
    }

    /// Like [`input`](Self::input), for an argument that may be `None`.
    pub(crate) fn optional(
        &mut self,
        name: &'static str,
        array: Option<&Bound<'_, PyAny>>,
    ) -> Result<Option<Buffer>> {
        array.map(|array| self.input(name, array)).transpose()
    }

    #[inline(never)]
    fn add(&mut self, array: &Bound<'_, PyAny>, buffer: &Buffer, device: Device) -> Result<()> {
        let name = buffer.name();
        if let Some(ordinal) = device.ordinal {
            let (earlier, gpu) = *self.gpu.get_or_insert((name, ordinal));
            if gpu != ordinal {
                return Err(invalid(format!(
                    "`{name}` is on GPU {ordinal}, but `{earlier}` is on GPU {gpu}; use one GPU"
                )));
            }
        }
        let theirs = device.stream.map(queue::canonical);
        let ours = *self.stream.get_or_insert(theirs.unwrap_or(LEGACY));
        self.producers.extend(theirs.filter(|it| *it != ours && !self.producers.contains(it)));
        let Some(owners) = &mut self.owners else { return Ok(()) };
        match device {
            // PyTorch's allocator follows streams, so a tensor need not be held on the current one.
            Device { is_tensor: true, ordinal: Some(gpu), .. } if theirs == Some(ours) => {
                buffer::record_stream(array, gpu, ours)
                    .map_err(|error| invalid(format!("`{name}` cannot be used: {error}")))
            }
            _ => {
                owners.extend(buffer.owners().map(|owner| owner.clone_ref(array.py())));
                Ok(())
            }
        }
    }

    /// Gets the call's stream ready, or returns `None` for a call in the host's memory.
    #[inline]
    pub(crate) fn open(self, py: Python<'_>, cap: Cap) -> Result<Option<Queue>> {
        match self.first {
            Some((_, true)) => self.open_on_gpu(py, cap).map(Some),
            Some((name, false)) if self.is_explicit => Err(invalid(format!(
                "`stream` is for arrays on a GPU, but `{name}` is in the host's memory"
            ))),
            _ => Ok(None),
        }
    }

    /// Like [`open`](Self::open), for a call that Python has found to be on a GPU.
    #[inline(never)]
    pub(crate) fn open_on_gpu(self, py: Python<'_>, cap: Cap) -> Result<Queue> {
        if let Some((name, false)) = self.first {
            return Err(invalid(format!(
                "`{name}` is in the host's memory; pass a copy on the GPU"
            )));
        }
        let ordinal = self.gpu.map_or_else(|| LATEST_GPU.load(Relaxed), |(_, ordinal)| ordinal);
        let (gpu, owners) = (devices::open(py, ordinal)?, self.owners.unwrap_or_default());
        LATEST_GPU.store(ordinal, Relaxed);
        let mut queue = Queue::new(&gpu, self.stream.unwrap_or(LEGACY), cap, owners)?;
        // A caller who names the stream also decides what comes after the call.
        queue.follow(&self.producers, !self.is_explicit)?;
        Ok(queue)
    }
}

#[cold]
fn mixed(on_host: &str, on_gpu: &str) -> tenon::Error {
    invalid(format!(
        "`{on_host}` is in the host's memory, but `{on_gpu}` is on a GPU; move one of them"
    ))
}
