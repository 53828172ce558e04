//! Stream capture and CUDA graphs.
//!
//! While a stream is being captured, the work queued on it is recorded instead of run. CUDA spoils
//! the capture if anyone waits for that stream or for its whole GPU. By default it also does so if
//! any thread allocates, frees or polls anything. So Tenon refuses what must wait for the stream,
//! with [`Stream::require_eager`], and does the rest under a [`Background`].

use std::marker::PhantomData;
use std::ptr::null_mut;

use tenon_transport_core::Result;

use super::release::Postponement;
use super::sys::cuda::*;
use crate::{Gpu, Stream, invalid};

/// Work that was recorded by [`Stream::capture`], and can be queued again and again by one call.
#[derive(Debug)]
pub struct Graph {
    gpu: Gpu,
    executable: CUgraphExec,
}

// SAFETY: any thread may use a graph. It is not `Sync`, since CUDA's graph objects are not
// synchronised.
unsafe impl Send for Graph {}

impl Graph {
    /// Queues the recorded work on `stream`, which need not be the stream that was captured.
    ///
    /// # Errors
    /// If `stream` is on another GPU, or the driver fails.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        stream.require_gpu("graph", &self.gpu)?;
        // SAFETY: both are live, and the caller of `capture` has vouched for the graph's memory.
        unsafe { call!(cuGraphLaunch(self.executable, stream.bind()?.raw())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let (_bound, _background) = (self.gpu.bind(), Background::enter());
        // SAFETY: nothing else has the graph. The driver keeps it until its launches have ended.
        let _ = unsafe { call!(cuGraphExecDestroy(self.executable)) };
    }
}

impl Stream {
    /// Records the work that `body` queues on this stream, without running it, and returns it as a
    /// graph together with the result of `body`.
    ///
    /// Make each call once before capturing it, so that it has nothing left to set up. A call that
    /// would have to allocate or wait fails, and leaves the capture intact.
    ///
    /// # Safety
    /// A graph holds addresses, and borrows nothing. Every buffer, group, exchange and other object
    /// that `body` queues work on must live until the last launch of the graph has finished.
    ///
    /// # Errors
    /// Those of `body`. `InvalidArgument` if this is the legacy default stream or is already being
    /// captured, or if another library's call has spoiled the capture.
    pub unsafe fn capture<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<(Graph, R)> {
        if self.is_legacy() {
            return Err(invalid(
                "CUDA cannot capture the legacy default stream; make one with `Gpu::stream`",
            ));
        }
        if self.is_capturing()? {
            return Err(invalid("the stream is already being captured; end that capture first"));
        }
        let _frees = Postponement::begin();
        let mut capture = Capture::begin(self)?;
        let result = body()?;
        Ok((capture.instantiate()?, result))
    }

    /// Whether the stream is being captured, by Tenon or by another library.
    ///
    /// # Errors
    /// If this is the legacy default stream, and a stream that it waits for is being captured.
    pub fn is_capturing(&self) -> Result<bool> {
        let (_bound, mut status) = (self.gpu().bind()?, CU_STREAM_CAPTURE_STATUS_NONE);
        // SAFETY: the stream is live, and the driver writes one status.
        unsafe { call!(cuStreamIsCapturing(self.as_raw(), &mut status)) }?;
        Ok(status != CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// The id of the capture that the stream is in, if any. No other capture of this process has it.
    pub(crate) fn capture_id(&self) -> Result<Option<u64>> {
        let (_bound, stream) = (self.gpu().bind()?, self.as_raw());
        let (mut status, mut id) = (CU_STREAM_CAPTURE_STATUS_NONE, 0);
        // SAFETY: the stream is live, and the driver writes a status and an id.
        unsafe {
            let (graph, nodes, count) = (null_mut(), null_mut(), null_mut());
            call!(cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, graph, nodes, count))
        }?;
        Ok((status != CU_STREAM_CAPTURE_STATUS_NONE).then_some(id))
    }

    /// Fails if the stream is being captured, since `what` has to set something up first.
    pub(crate) fn require_eager(&self, what: &str) -> Result<()> {
        self.refuse_capture(what, "make the same call once before the capture")
    }

    pub(crate) fn refuse_capture(&self, what: &str, remedy: &str) -> Result<()> {
        match self.is_capturing()? {
            true => Err(invalid(format!("{what} cannot be captured in a CUDA graph; {remedy}"))),
            false => Ok(()),
        }
    }
}

/// A capture that Tenon has begun. Dropping it ends the capture, even after an error or a panic.
struct Capture<'a> {
    stream: &'a Stream,
    has_ended: bool,
    graph: CUgraph,
}

impl<'a> Capture<'a> {
    fn begin(stream: &'a Stream) -> Result<Self> {
        // In the thread-local mode, ranks that are other threads may go on with eager calls.
        let (_bound, mode) = (stream.gpu().bind()?, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamBeginCapture_v2(stream.as_raw(), mode)) }?;
        Ok(Self { stream, has_ended: false, graph: null_mut() })
    }

    fn end(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_ended, true) {
            return Ok(());
        }
        // SAFETY: the stream is live, and the driver writes one graph.
        unsafe { call!(cuStreamEndCapture(self.stream.as_raw(), &mut self.graph)) }
    }

    fn instantiate(&mut self) -> Result<Graph> {
        let (gpu, mut executable) = (self.stream.gpu(), null_mut());
        let _bound = gpu.bind()?;
        self.end()?;
        let _background = Background::enter();
        // SAFETY: the graph is live, and the driver writes one executable copy of it.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut executable, self.graph, 0)) }?;
        Ok(Graph { gpu: gpu.clone(), executable })
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let _bound = self.stream.gpu().bind();
        if self.end().is_ok() && !self.graph.is_null() {
            // SAFETY: nothing else has the graph.
            let _ = unsafe { call!(cuGraphDestroy(self.graph)) };
        }
    }
}

/// Puts this thread in CUDA's relaxed capture mode while it lives. The thread may then allocate,
/// free, and poll or wait for streams that are not being captured, without spoiling any capture.
#[must_use]
pub(crate) struct Background {
    previous: CUstreamCaptureMode,
    _on_one_thread: PhantomData<*const ()>,
}

impl Background {
    pub(crate) fn enter() -> Self {
        let previous = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
        Self { previous, _on_one_thread: PhantomData }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        exchange_mode(self.previous);
    }
}

/// Sets this thread's mode, and returns the one before. That fails only if CUDA is unusable, which
/// the next call reports.
fn exchange_mode(mut mode: CUstreamCaptureMode) -> CUstreamCaptureMode {
    // SAFETY: the driver reads and writes one mode.
    let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    mode
}
