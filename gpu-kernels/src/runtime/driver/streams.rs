//! Streams, and the capture of graphs.

use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Mutex, PoisonError};

use tenon_transport_core::Result;

use super::{Background, Driver, Handle};
use crate::runtime::sys::cuda::*;
use crate::runtime::sys::hip::*;
use crate::{Vendor, invalid};

/// The handle of the legacy default stream. Null means the same to both runtimes.
const LEGACY: Handle = without_provenance_mut(1);
/// The handle of the calling thread's default stream.
pub(crate) const PER_THREAD: Handle = without_provenance_mut(2);

/// HIP's streams that have been dropped, each with the number of its GPU, for reuse. They are never
/// destroyed: that would wait for their work, and HIP 6 follows an event's pointer to the stream on
/// which it was recorded.
static SPARE: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

/// Which calls of a thread spoil a capture. The two runtimes number the modes alike.
#[derive(Clone, Copy)]
pub(crate) struct CaptureMode(c_int);

impl CaptureMode {
    pub(crate) const RELAXED: Self = Self(CU_STREAM_CAPTURE_MODE_RELAXED.0);
}

const _: () = assert!(CaptureMode::RELAXED.0 == hipStreamCaptureModeRelaxed.0);

calls! {
    fn synchronize_stream(stream: Handle) {
        cuStreamSynchronize(stream),
        hipStreamSynchronize(stream),
    }

    /// Begins a capture in the thread-local mode, in which other threads may go on with eager calls.
    fn begin_capture(stream: Handle) {
        cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        hipStreamBeginCapture(stream, hipStreamCaptureModeThreadLocal),
    }

    /// Sets this thread's mode, and leaves the one before in `mode`.
    fn exchange_capture_mode(mode: &mut CaptureMode) {
        cuThreadExchangeStreamCaptureMode((&raw mut mode.0).cast()),
        hipThreadExchangeStreamCaptureMode((&raw mut mode.0).cast()),
    }

    fn instantiate(graph: Handle) -> executable: Handle {
        cuGraphInstantiateWithFlags(&mut executable, graph, 0),
        hipGraphInstantiateWithFlags(&mut executable, graph, 0),
    }

    fn destroy_graph(graph: Handle) {
        cuGraphDestroy(graph),
        hipGraphDestroy(graph),
    }

    fn launch_graph(executable: Handle, stream: Handle) {
        cuGraphLaunch(executable, stream),
        hipGraphLaunch(executable, stream),
    }

    /// The runtime keeps the graph until its launches have ended.
    fn destroy_executable(executable: Handle) {
        cuGraphExecDestroy(executable),
        hipGraphExecDestroy(executable),
    }
}

impl Driver {
    /// The handle of the legacy default stream.
    pub(crate) fn legacy_stream(self) -> Handle {
        self.spelling_of(LEGACY)
    }

    /// The handle to pass for another library's `stream`. HIP defines [`LEGACY`] too, but several
    /// functions of HIP 6 take it for a pointer.
    #[inline]
    pub(crate) fn spelling_of(self, stream: Handle) -> Handle {
        if self.0 == Vendor::Amd && stream == LEGACY { null_mut() } else { stream }
    }

    /// An idle stream of the current GPU, whose number is `ordinal`. It does not wait for the
    /// default streams.
    pub(crate) fn create_stream(self, ordinal: usize) -> Result<Handle> {
        let mut stream = null_mut();
        // SAFETY: the runtime writes one stream.
        unsafe {
            match self.0 {
                Vendor::Nvidia => {
                    cuda!(cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING.0 as _))?
                }
                Vendor::Amd => match self.take_spare_stream(ordinal) {
                    Some(spare) => stream = spare,
                    None => hip!(hipStreamCreateWithFlags(&mut stream, hipStreamNonBlocking))?,
                },
            }
        }
        Ok(stream)
    }

    fn take_spare_stream(self, ordinal: usize) -> Option<Handle> {
        let _background = Background::enter();
        // SAFETY: spare streams are never destroyed.
        let is_idle = |stream: Handle| unsafe {
            matches!(self.is_capturing(stream), Ok(false))
                && matches!(hip!(hipStreamQuery(stream) except hipErrorNotReady), Ok(true))
        };
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        let index =
            spare.iter().position(|&(gpu, stream)| gpu == ordinal && is_idle(stream as _))?;
        Some(spare.swap_remove(index).1 as Handle)
    }

    /// Gives up a stream from [`create_stream`](Self::create_stream), without waiting for its work.
    pub(crate) unsafe fn release_stream(self, ordinal: usize, stream: Handle) {
        match self.0 {
            // SAFETY: the caller's promise. The driver finishes the stream's work first.
            Vendor::Nvidia => drop(unsafe { cuda!(cuStreamDestroy_v2(stream)) }),
            Vendor::Amd => {
                SPARE
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .push((ordinal, stream as usize));
            }
        }
    }

    #[inline]
    pub(crate) unsafe fn is_capturing(self, stream: Handle) -> Result<bool> {
        let (mut cuda, mut hip) = (CU_STREAM_CAPTURE_STATUS_NONE, hipStreamCaptureStatusNone);
        // SAFETY: the caller's promise. The runtime writes one status.
        unsafe {
            match self.0 {
                Vendor::Nvidia => cuda!(cuStreamIsCapturing(stream, &mut cuda)),
                Vendor::Amd => hip!(hipStreamIsCapturing(stream, &mut hip)),
            }
        }?;
        Ok(cuda != CU_STREAM_CAPTURE_STATUS_NONE || hip != hipStreamCaptureStatusNone)
    }

    /// The id of the capture that `stream` is in, if any.
    #[inline]
    pub(crate) unsafe fn capture_id(self, stream: Handle) -> Result<Option<u64>> {
        let (mut cuda, mut hip, mut id) =
            (CU_STREAM_CAPTURE_STATUS_NONE, hipStreamCaptureStatusNone, 0);
        // SAFETY: the caller's promise. The runtime writes a status and an id.
        unsafe {
            match self.0 {
                Vendor::Nvidia => {
                    let (graph, nodes, count) = (null_mut(), null_mut(), null_mut());
                    cuda!(cuStreamGetCaptureInfo_v2(
                        stream, &mut cuda, &mut id, graph, nodes, count
                    ))
                }
                Vendor::Amd => hip!(hipStreamGetCaptureInfo(stream, &mut hip, &mut id)),
            }
        }?;
        Ok((cuda != CU_STREAM_CAPTURE_STATUS_NONE || hip != hipStreamCaptureStatusNone)
            .then_some(id))
    }

    /// Ends the capture that this thread has begun on `stream`, and returns its graph. The streams
    /// that were in it are eager again, even if it has failed.
    pub(crate) unsafe fn end_capture(self, stream: Handle) -> Result<Handle> {
        let mut graph = null_mut();
        // SAFETY: the caller's promise. The runtime writes one graph.
        unsafe {
            match self.0 {
                Vendor::Nvidia => cuda!(cuStreamEndCapture(stream, &mut graph)),
                Vendor::Amd => hip!(hipStreamEndCapture(stream, &mut graph)).map_err(|error| {
                    match self.leave_failed_capture(stream) {
                        Ok(()) => error,
                        Err(_) => invalid(format!(
                            "{error}. HIP keeps the capture's streams in it, so make new ones"
                        )),
                    }
                }),
            }
        }?;
        Ok(graph)
    }

    /// HIP 6 resets a capture's streams only when it ends well. It does let a new capture begin on a
    /// spoiled stream, so this ends an empty one.
    unsafe fn leave_failed_capture(self, stream: Handle) -> Result<()> {
        let mut graph = null_mut();
        // SAFETY: the caller's promise. HIP writes one graph, which nothing else has.
        unsafe {
            if !self.is_capturing(stream)? {
                return Ok(());
            }
            // A capture with an unjoined fork is still active. The query fails, and spoils it.
            let _ = hip!(hipStreamQuery(stream));
            self.begin_capture(stream)?;
            hip!(hipStreamEndCapture(stream, &mut graph))?;
            self.destroy_graph(graph)
        }
    }
}
