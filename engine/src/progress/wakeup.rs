//! Gets the attention of whichever thread drives the engine, without the engine's lock.
//!
//! The control thread must never take that lock, or a long reduction would hold up its heartbeats.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::thread::Thread;

use tenon_transport_core::{Result, Sleep};

/// Wakes a thread that sleeps on the devices, and the parked progress thread.
pub(crate) struct Wakeup {
    /// Whether the control thread has queued events since the engine last took them.
    has_events: AtomicBool,
    /// A byte written to `writer` ends the sleep of a thread that waits on the devices.
    writer: UnixStream,
    reader: UnixStream,
    progress_thread: OnceLock<Thread>,
}

impl Wakeup {
    pub(crate) fn new() -> Result<Self> {
        let (writer, reader) = UnixStream::pair()?;
        writer.set_nonblocking(true)?;
        reader.set_nonblocking(true)?;
        Ok(Self { has_events: false.into(), writer, reader, progress_thread: OnceLock::new() })
    }

    /// Names the progress thread. A control event may have arrived before it started, so this also
    /// wakes it once.
    pub(crate) fn set_progress_thread(&self, thread: Thread) {
        self.progress_thread.get_or_init(|| thread).unpark();
    }

    #[inline]
    pub(super) fn has_events(&self) -> bool {
        self.has_events.load(Ordering::Relaxed)
    }

    /// Lowers the flag, and returns whether it was up.
    pub(super) fn take_events(&self) -> bool {
        self.has_events.swap(false, Ordering::Acquire)
    }

    /// Lets [`end_sleep`](Self::end_sleep) end `sleep`.
    pub(super) fn arm(&self, sleep: &mut Sleep) {
        sleep.until_readable(&self.reader);
    }

    /// Wakes the thread that is asleep on the devices, or the next one to go to sleep.
    pub(super) fn end_sleep(&self) {
        // If the socket is full, the sleeper has a byte to wake it already.
        let _ = (&self.writer).write(&[0]);
    }

    /// Undoes every `end_sleep` so far.
    pub(super) fn clear(&self) {
        while matches!((&self.reader).read(&mut [0; 64]), Ok(64)) {}
    }

    pub(super) fn unpark_progress_thread(&self) {
        self.progress_thread.get().into_iter().for_each(Thread::unpark);
    }
}

/// The control thread's call, once it has queued events.
impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.has_events.swap(true, Ordering::Release) {
            self.end_sleep();
            self.unpark_progress_thread();
        }
    }
}
