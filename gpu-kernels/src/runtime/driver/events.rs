//! Events. CUDA's calls are passed on as they are. HIP 6 needs care in three ways:
//!
//! - An event points to the stream of its last recording. HIP follows the pointer even if the stream
//!   is gone, and takes the event to be captured whenever that stream is.
//! - A stream that waits for a captured event becomes a child of the event's stream, and the end of
//!   the capture recurses over the children. Two forks that wait for each other overflow the stack.
//! - An event that is recorded before a capture's first node keeps the nodes of an earlier capture.

use std::cell::RefCell;
use std::ptr::{null, null_mut};
use std::slice;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tenon_transport_core::Result;

use super::{Driver, Handle, PER_THREAD};
use crate::runtime::sys::cuda::*;
use crate::runtime::sys::hip::*;
use crate::{Vendor, invalid};

const HIP: Driver = Driver(Vendor::Amd);

/// An event of either runtime.
#[derive(Debug)]
pub(crate) struct RawEvent {
    handle: Handle,
    /// Only HIP needs this.
    recording: Mutex<Recording>,
}

impl RawEvent {
    fn recording(&self) -> MutexGuard<'_, Recording> {
        self.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Where an event of HIP's was last recorded.
#[derive(Debug)]
enum Recording {
    /// On this stream, outside any capture. It is null before the first recording.
    Eager(Handle),
    /// After these `nodes` of the capture `id`. Other streams join the capture by `fork`.
    Captured { id: u64, nodes: Vec<Handle>, fork: SingleUse },
}

/// An event of HIP's that is recorded once, and that the host never asks about.
#[derive(Debug)]
struct SingleUse(Handle);

impl SingleUse {
    /// # Safety
    /// `stream` must be a live stream of the current GPU.
    unsafe fn record(stream: Handle) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the caller's promise. HIP writes one event.
        unsafe {
            hip!(hipEventCreateWithFlags(&mut handle, hipEventDisableTiming))?;
            let event = Self(handle);
            hip!(hipEventRecord(handle, stream)).map(|()| event)
        }
    }
}

impl Drop for SingleUse {
    fn drop(&mut self) {
        // SAFETY: nothing else has the event.
        let _ = unsafe { hip!(hipEventDestroy(self.0)) };
    }
}

/// A stream that waits for a thread's default stream, and takes the events in its place. No other
/// thread can ask HIP whether that stream is being captured, and it is freed when its thread exits.
struct Relay {
    ordinal: usize,
    stream: Handle,
}

impl Relay {
    /// The stream of this thread's relay on the current GPU, whose number is `ordinal`.
    fn of_thread(ordinal: usize) -> Result<Handle> {
        thread_local!(static RELAYS: RefCell<Vec<Relay>> = const { RefCell::new(Vec::new()) });
        let find = |relays: &mut Vec<Self>| {
            if let Some(relay) = relays.iter().find(|relay| relay.ordinal == ordinal) {
                return Ok(relay.stream);
            }
            let stream = HIP.create_stream(ordinal)?;
            relays.push(Self { ordinal, stream });
            Ok(stream)
        };
        // A thread that is exiting borrows a spare stream, which is never destroyed.
        RELAYS
            .try_with(|relays| find(&mut relays.borrow_mut()))
            .unwrap_or_else(|_| find(&mut Vec::new()))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // SAFETY: the stream is from `create_stream`.
        unsafe { HIP.release_stream(self.ordinal, self.stream) };
    }
}

/// What has become of the stream on which an event was recorded eagerly.
enum Recorder {
    Eager,
    /// HIP 6 would spoil the capture if the host asked about the event, and refuses to have a stream
    /// wait for it.
    Capturing,
    /// Its owner has destroyed it, which waited for its work.
    Destroyed,
}

calls! {
    fn milliseconds_between(start: &RawEvent, end: &RawEvent) -> milliseconds: f32 {
        cuEventElapsedTime(&mut milliseconds, start.handle, end.handle),
        hipEventElapsedTime(&mut milliseconds, start.handle, end.handle),
    }

    /// The runtime keeps the event for as long as queued work refers to it.
    fn destroy_event(event: &RawEvent) {
        cuEventDestroy_v2(event.handle),
        hipEventDestroy(event.handle),
    }
}

impl Driver {
    /// An event of the current GPU, or `None` if the runtime does not support that kind.
    pub(crate) fn create_event(self, is_timed: bool) -> Result<Option<RawEvent>> {
        let mut handle = null_mut();
        // SAFETY: the runtime writes one event.
        let is_made = unsafe {
            match self.0 {
                Vendor::Nvidia => {
                    let flags = if is_timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
                    cuda!(cuEventCreate(&mut handle, flags.0 as _) except CUDA_ERROR_NOT_SUPPORTED)
                }
                Vendor::Amd => {
                    let flags = if is_timed { hipEventDefault } else { hipEventDisableTiming };
                    hip!(hipEventCreateWithFlags(&mut handle, flags) except hipErrorNotSupported)
                }
            }
        }?;
        Ok(is_made
            .then(|| RawEvent { handle, recording: Mutex::new(Recording::Eager(null_mut())) }))
    }

    /// `stream` is on the current GPU, whose number is `ordinal`.
    #[inline]
    pub(crate) unsafe fn record_event(
        self,
        event: &RawEvent,
        ordinal: usize,
        stream: Handle,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.0 {
                Vendor::Nvidia => cuda!(cuEventRecord(event.handle, stream)),
                Vendor::Amd => record_on_hip(event, ordinal, stream),
            }
        }
    }

    /// Has the later work of `stream` wait for the event's last recording.
    #[inline]
    pub(crate) unsafe fn wait_for_event(self, stream: Handle, event: &RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.0 {
                Vendor::Nvidia => cuda!(cuStreamWaitEvent(stream, event.handle, 0)),
                Vendor::Amd => wait_on_hip(stream, event),
            }
        }
    }

    /// Whether the event is known to be done. It does not wait.
    pub(crate) unsafe fn query_event(self, event: &RawEvent) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.0 {
                Vendor::Nvidia => cuda!(cuEventQuery(event.handle) except CUDA_ERROR_NOT_READY),
                Vendor::Amd => match recorder_of(&event.recording())? {
                    Recorder::Eager => hip!(hipEventQuery(event.handle) except hipErrorNotReady),
                    Recorder::Capturing => Ok(false),
                    Recorder::Destroyed => Ok(true),
                },
            }
        }
    }

    pub(crate) unsafe fn synchronize_event(self, event: &RawEvent) -> Result<()> {
        if self.0 == Vendor::Nvidia {
            // SAFETY: the caller's promise.
            return unsafe { cuda!(cuEventSynchronize(event.handle)) };
        }
        // The lock is released before the wait, so that other threads can still poll the event.
        let recorder = recorder_of(&event.recording())?;
        match recorder {
            // SAFETY: the caller's promise.
            Recorder::Eager => unsafe { hip!(hipEventSynchronize(event.handle)) },
            Recorder::Capturing => Err(invalid(
                "HIP cannot wait for an event while its stream is being captured; wait before the capture",
            )),
            Recorder::Destroyed => Ok(()),
        }
    }
}

/// # Safety
/// As for [`Driver::record_event`].
unsafe fn record_on_hip(event: &RawEvent, ordinal: usize, mut stream: Handle) -> Result<()> {
    let mut recording = event.recording();
    // SAFETY: the caller's promise. A relay is never destroyed.
    unsafe {
        if let Some((id, nodes)) = end_of_capture(stream)? {
            *recording = Recording::Captured { id, nodes, fork: SingleUse::record(stream)? };
            return Ok(());
        }
        if stream == PER_THREAD {
            let end = SingleUse::record(stream)?;
            stream = Relay::of_thread(ordinal)?;
            hip!(hipStreamWaitEvent(stream, end.0, 0))?;
        }
        hip!(hipEventRecord(event.handle, stream))?;
    }
    *recording = Recording::Eager(stream);
    Ok(())
}

/// # Safety
/// As for [`Driver::wait_for_event`].
unsafe fn wait_on_hip(stream: Handle, event: &RawEvent) -> Result<()> {
    // SAFETY: the caller's promise. The nodes are used only while their capture lasts.
    unsafe {
        match &mut *event.recording() {
            // HIP judges whether forks have joined by the graph's edges alone, so this joins too.
            Recording::Captured { id, nodes, .. }
                if !stream.is_null() && HIP.capture_id(stream)? == Some(*id) =>
            {
                let (add, count) = (hipStreamAddCaptureDependencies, nodes.len());
                hip!(hipStreamUpdateCaptureDependencies(stream, nodes.as_mut_ptr(), count, add))
            }
            Recording::Captured { fork, .. } => hip!(hipStreamWaitEvent(stream, fork.0, 0)),
            eager => match recorder_of(eager)? {
                Recorder::Eager => hip!(hipStreamWaitEvent(stream, event.handle, 0)),
                Recorder::Capturing => Err(invalid(
                    "this must follow earlier work of a stream that is now being captured, which HIP \
                    refuses; do it after that capture, or capture a stream that has not had such work",
                )),
                Recorder::Destroyed => Ok(()),
            },
        }
    }
}

/// The id of the capture that `stream` is in, if any, and the nodes that its next one will follow.
///
/// # Safety
/// `stream` must be live.
unsafe fn end_of_capture(stream: Handle) -> Result<Option<(u64, Vec<Handle>)>> {
    // The legacy stream is never captured, and may refuse the question while another is.
    if stream.is_null() {
        return Ok(None);
    }
    let (mut status, mut id, mut nodes, mut count) = (hipStreamCaptureStatusNone, 0, null(), 0);
    // SAFETY: the caller's promise. HIP writes one of each.
    unsafe {
        hip!(hipStreamGetCaptureInfo_v2(
            stream,
            &mut status,
            &mut id,
            null_mut(),
            &mut nodes,
            &mut count
        ))
    }?;
    // SAFETY: HIP keeps that many nodes there until the next call on the stream.
    let nodes = if count == 0 { &[] } else { unsafe { slice::from_raw_parts(nodes, count) } };
    Ok((status != hipStreamCaptureStatusNone).then(|| (id, nodes.to_vec())))
}

fn recorder_of(recording: &Recording) -> Result<Recorder> {
    let &Recording::Eager(stream) = recording else {
        return Err(invalid(
            "the host cannot wait for an event that was recorded in a capture; record it outside",
        ));
    };
    if stream.is_null() {
        return Ok(Recorder::Eager);
    }
    let mut status = hipStreamCaptureStatusNone;
    // SAFETY: HIP looks the handle up among its streams before it uses it, and writes one status.
    let exists = unsafe {
        hip!(hipStreamIsCapturing(stream, &mut status) except hipErrorContextIsDestroyed)
    }?;
    Ok(match (exists, status == hipStreamCaptureStatusNone) {
        (false, _) => Recorder::Destroyed,
        (true, false) => Recorder::Capturing,
        (true, true) => Recorder::Eager,
    })
}
