//! The thread that runs the Python callbacks which users attach to requests, once those complete.
//! The first request that needs the thread starts it.
//!
//! It never blocks on one request. Each request with a callback gives the engine a [`Waker`], as a
//! future does. Waking that queues the request for this thread, which polls it.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use tenon_transport_core::net::forks;

use super::Request;
use crate::mutex::lock;
use crate::shutdown;

/// The longest that the interpreter's exit waits for the callbacks that are due.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

const NAME: &str = "tenon-callbacks";

/// The callback thread, if it has been started. Lock this only while holding the GIL: a thread that
/// forks holds the GIL too, so a child never finds this locked.
static THREAD: Mutex<Option<Thread>> = Mutex::new(None);

struct Thread {
    /// The requests to poll. `None` tells the thread to end.
    queue: Sender<Option<Arc<RequestWaker>>>,
    /// Carries no messages. The thread closes it once it has stopped using the interpreter.
    ended: Receiver<()>,
    /// The wakers that have been handed out, for [`stop_callbacks`] to wake. One can be upgraded
    /// until its request's callbacks have run.
    wakers: Vec<Weak<RequestWaker>>,
    /// The process's count of forks when the thread started. It differs in a forked child, which
    /// does not have the thread.
    forks: u64,
}

struct RequestWaker {
    request: Py<Request>,
    queue: Sender<Option<Arc<RequestWaker>>>,
}

impl Wake for RequestWaker {
    fn wake(self: Arc<Self>) {
        let _ = self.queue.send(Some(self.clone()));
    }
}

/// A waker that has the callback thread poll `request`. It keeps the request alive.
pub(super) fn waker(request: &Bound<'_, Request>) -> PyResult<Waker> {
    let mut thread = take(request.py()).map_or_else(spawn, Ok)?;
    let waker =
        Arc::new(RequestWaker { request: request.clone().unbind(), queue: thread.queue.clone() });
    if thread.wakers.len() == thread.wakers.capacity() {
        thread.wakers.retain(|waker| waker.strong_count() > 0);
    }
    thread.wakers.push(Arc::downgrade(&waker));
    *lock(&THREAD) = Some(thread);
    Ok(waker.into())
}

/// At the interpreter's exit, has the thread run the callbacks that are due, and waits for it to
/// end, for at most [`EXIT_TIMEOUT`].
pub(crate) fn stop_callbacks(py: Python<'_>) {
    if let Some(Thread { queue, ended, wakers, .. }) = take(py) {
        // Queue every request now. Another thread may be about to wake one, but if that came after
        // the `None` below, its callbacks would never run.
        wakers.iter().filter_map(Weak::upgrade).for_each(Wake::wake);
        let _ = queue.send(None);
        let _ = py.detach(move || ended.recv_timeout(EXIT_TIMEOUT));
    }
}

/// Takes the callback thread's handle out of [`THREAD`], unless this process has yet to start that
/// thread. The argument proves that the caller holds the GIL.
fn take(_: Python<'_>) -> Option<Thread> {
    let thread = lock(&THREAD).take()?;
    if thread.forks != forks() {
        // This is a forked child. The parent's thread may have been changing the queue at the fork,
        // so the queue must not even be dropped.
        std::mem::forget(thread);
        return None;
    }
    Some(thread)
}

fn spawn() -> std::io::Result<Thread> {
    let ((queue, mut wakers), (alive, ended)) = (mpsc::channel(), mpsc::channel());
    // Python's recursion limit assumes a stack of this size.
    thread::Builder::new().name(NAME.into()).stack_size(8 << 20).spawn(move || {
        shutdown::exempt_this_thread();
        Python::try_attach(|py| serve(py, &mut wakers));
        drop(alive);
    })?;
    Ok(Thread { queue, ended, wakers: Vec::new(), forks: forks() })
}

fn serve(py: Python<'_>, wakers: &mut Receiver<Option<Arc<RequestWaker>>>) {
    loop {
        let wakers = &mut *wakers;
        let Ok(Some(waker)) = py.detach(move || wakers.recv()) else { return };
        Request::poll_callbacks(waker.request.bind(py));
    }
}
