//! Stream capture, and graphs.
//!
//! While a stream is being captured, the work queued on it is recorded instead of run. The runtime
//! spoils the capture if anyone waits for that stream or for its whole GPU. By default it also does
//! so if any thread allocates, frees or polls anything. So Tenon refuses what must wait for the
//! stream, with [`Stream::require_eager`], and does the rest under a [`Background`].

use std::ptr::null_mut;

use tenon_transport_core::Result;

use super::driver::{Background, Handle};
use super::release::Postponement;
use crate::{Gpu, Stream, invalid};

/// Work that was recorded by [`Stream::capture`], and can be queued again and again by one call.
#[derive(Debug)]
pub struct Graph {
    gpu: Gpu,
    executable: Handle,
}

// SAFETY: any thread may use a graph. It is not `Sync`, since the runtimes' graph objects are not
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
        unsafe { self.gpu.driver().launch_graph(self.executable, stream.bind()?.raw()) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let (_bound, _background) = (self.gpu.bind(), Background::enter());
        // SAFETY: nothing else has the graph. The driver keeps it until its launches have ended.
        let _ = unsafe { self.gpu.driver().destroy_executable(self.executable) };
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
            return Err(invalid(format!(
                "{} cannot capture the legacy default stream; make one with `Gpu::stream`",
                self.gpu().vendor().runtime()
            )));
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
        let _bound = self.gpu().bind()?;
        // SAFETY: the stream is live.
        unsafe { self.gpu().driver().is_capturing(self.as_raw()) }
    }

    /// The id of the capture that the stream is in, if any. No other capture of this process has it.
    pub(crate) fn capture_id(&self) -> Result<Option<u64>> {
        let _bound = self.gpu().bind()?;
        // SAFETY: the stream is live.
        unsafe { self.gpu().driver().capture_id(self.as_raw()) }
    }

    /// Fails if the stream is being captured, since `what` has to set something up first.
    pub(crate) fn require_eager(&self, what: &str) -> Result<()> {
        self.refuse_capture(what, "make the same call once before the capture")
    }

    pub(crate) fn refuse_capture(&self, what: &str, remedy: &str) -> Result<()> {
        let runtime = self.gpu().vendor().runtime();
        match self.is_capturing()? {
            true => {
                Err(invalid(format!("{what} cannot be captured in a {runtime} graph; {remedy}")))
            }
            false => Ok(()),
        }
    }
}

/// A capture that Tenon has begun. Dropping it ends the capture, even after an error or a panic.
struct Capture<'a> {
    stream: &'a Stream,
    has_ended: bool,
    graph: Handle,
}

impl<'a> Capture<'a> {
    fn begin(stream: &'a Stream) -> Result<Self> {
        let _bound = stream.gpu().bind()?;
        // SAFETY: the stream is live.
        unsafe { stream.gpu().driver().begin_capture(stream.as_raw()) }?;
        Ok(Self { stream, has_ended: false, graph: null_mut() })
    }

    fn end(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_ended, true) {
            return Ok(());
        }
        // SAFETY: the stream is live.
        self.graph = unsafe { self.stream.gpu().driver().end_capture(self.stream.as_raw()) }?;
        Ok(())
    }

    fn instantiate(&mut self) -> Result<Graph> {
        let gpu = self.stream.gpu();
        let _bound = gpu.bind()?;
        self.end()?;
        let _background = Background::enter();
        // SAFETY: the graph is live.
        let executable = unsafe { gpu.driver().instantiate(self.graph) }?;
        Ok(Graph { gpu: gpu.clone(), executable })
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let _bound = self.stream.gpu().bind();
        if self.end().is_ok() && !self.graph.is_null() {
            // SAFETY: nothing else has the graph.
            let _ = unsafe { self.stream.gpu().driver().destroy_graph(self.graph) };
        }
    }
}
