//! The stream of one call on a GPU, and its order with the other streams that its arrays name.
//!
//! A stream is known by its handle. As in any library that takes another's streams, it is the
//! program that must keep a stream alive while Tenon has work or results on it.

use std::ptr;

use pyo3::intern;
use pyo3::prelude::*;
use tenon::Result;
use tenon::gpu::{Gpu, Stream};
use tenon_gpu_kernels::ext::capture_id;
use tenon_gpu_kernels::runtime::Event;

use super::{Cap, retained};
use crate::argument::{Parse, expected};
use crate::devices;

/// The handles of the default streams in CUDA and HIP, which both protocols use too for CUDA.
pub(super) const LEGACY: usize = 1;
pub(super) const PER_THREAD: usize = 2;

/// `handle`, with one spelling for the legacy default stream. PyTorch's is zero.
pub(super) fn canonical(handle: usize) -> usize {
    handle.max(LEGACY)
}

/// The argument `stream`.
#[derive(Clone, Copy)]
pub(crate) struct StreamArg {
    pub(super) handle: usize,
    /// The number of its GPU, if the object says.
    pub(super) ordinal: Option<usize>,
}

impl Parse for StreamArg {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        let py = object.py();
        let number = |name| object.getattr_opt(name).ok()??.extract::<usize>().ok();
        let by_protocol = || {
            let answer = object.call_method0(intern!(py, "__cuda_stream__")).ok()?;
            answer.extract::<(u32, usize)>().ok().map(|(_, handle)| handle)
        };
        // The attributes are PyTorch's and CuPy's.
        let handle = match object.is_exact_instance_of::<pyo3::types::PyInt>() {
            true => object.extract().ok(),
            false => number(intern!(py, "cuda_stream"))
                .or_else(by_protocol)
                .or_else(|| number(intern!(py, "ptr"))),
        };
        // No pointer is this small, and the driver would follow it.
        let handle = handle.filter(|handle| !(PER_THREAD + 1..4096).contains(handle));
        let handle = handle.ok_or_else(|| expected("a CUDA stream or its handle", object))?;
        let ordinal =
            number(intern!(py, "device_index")).or_else(|| number(intern!(py, "device_id")));
        Ok(Self { handle: canonical(handle), ordinal })
    }
}

/// The stream of `gpu` that has this handle.
pub(super) fn stream(gpu: &Gpu, handle: usize) -> Stream {
    // SAFETY: the handle came from the program, which keeps its stream alive. Python's libraries
    // all work in the primary context.
    unsafe { Stream::from_raw(gpu, ptr::with_exposed_provenance_mut(handle)) }
}

/// The legacy default stream of a GPU, for setting things up on.
pub(crate) fn default_stream(py: Python<'_>, ordinal: usize) -> Result<Stream> {
    devices::open(py, ordinal).map(|gpu| gpu.default_stream())
}

/// The `stream` argument of `__dlpack__` for a call on the stream `handle`. During a capture it asks
/// for no order, since waiting for a stream that is outside the capture would spoil it.
pub(super) fn for_dlpack(py: Python<'_>, ordinal: usize, handle: usize) -> isize {
    let is_capturing =
        || devices::open(py, ordinal).and_then(|gpu| stream(&gpu, handle).is_capturing());
    if handle != LEGACY && is_capturing().unwrap_or(false) { -1 } else { handle as isize }
}

/// Has later work on `later` wait for all that has been queued on `earlier`. If only one of them is
/// being captured this does nothing, as a graph can have no order with what is outside it.
pub(super) fn order(earlier: &Stream, later: &Stream) -> Result<()> {
    // The legacy stream, which is never captured, may refuse the question while another is.
    let capture = |stream| capture_id(stream).ok().flatten();
    if capture(earlier) != capture(later) {
        return Ok(());
    }
    let event = Event::new(earlier.gpu())?;
    event.record(earlier).and_then(|()| event.block(later))
}

/// The stream of a call. Drop it, with the GIL, once the call has been queued.
pub(crate) struct Queue {
    stream: Stream,
    /// The streams whose later work must wait for the call.
    followers: Vec<Stream>,
    /// What must stay alive until the call has run.
    owners: Vec<Py<PyAny>>,
}

impl Queue {
    pub(super) fn new(gpu: &Gpu, handle: usize, cap: Cap, owners: Vec<Py<PyAny>>) -> Result<Self> {
        let whole = stream(gpu, handle);
        let stream = match cap {
            Some(cap) => whole.limited_to(cap.get())?,
            None => whole,
        };
        retained::release_before(&stream);
        Ok(Self { stream, followers: Vec::new(), owners })
    }

    /// Puts the call after the work that `others` have now and, if `and_lead`, before the rest.
    pub(super) fn follow(&mut self, others: &[usize], and_lead: bool) -> Result<()> {
        for &handle in others {
            let other = stream(self.stream.gpu(), handle);
            order(&other, &self.stream)?;
            self.followers.extend(and_lead.then_some(other));
        }
        Ok(())
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Keeps `results`, which are of the same kind as the call's arrays, alive as long as those.
    pub(crate) fn hold(&mut self, results: &Bound<'_, PyAny>) {
        if !self.owners.is_empty() {
            self.owners.push(results.clone().unbind());
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // These fail only if the context has, and then it runs nothing more.
        for follower in &self.followers {
            let _ = order(&self.stream, follower);
        }
        if !self.owners.is_empty() {
            let _ = retained::retain(&self.stream, std::mem::take(&mut self.owners));
        }
    }
}
