//! The thread that runs callbacks. It waits for no request, but is woken for each that has news.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use tenon_transport_core::net::forks;

use crate::request::Request;
use crate::wait::lock;

/// The longest that the exit waits for callbacks.
const PATIENCE: Duration = Duration::from_secs(5);

const NAME: &str = "tenon-callbacks";

/// Locked only with the GIL.
static THREAD: Mutex<Option<Thread>> = Mutex::new(None);

struct Thread {
    /// `None` tells it to end.
    queue: Sender<Option<Arc<Bell>>>,
    /// Closed once it has let go of the interpreter.
    ended: Receiver<()>,
    /// A bell lives until its request's callbacks have run.
    bells: Vec<Weak<Bell>>,
    forks: u64,
}

struct Bell {
    request: Py<Request>,
    queue: Sender<Option<Arc<Bell>>>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.queue.send(Some(self.clone()));
    }
}

/// A waker that has the thread look at `request`, and keeps that alive.
pub(crate) fn waker(request: &Bound<'_, Request>) -> PyResult<Waker> {
    let mut thread = take(request.py()).map_or_else(spawn, Ok)?;
    let bell = Arc::new(Bell { request: request.clone().unbind(), queue: thread.queue.clone() });
    if thread.bells.len() == thread.bells.capacity() {
        thread.bells.retain(|bell| bell.strong_count() > 0);
    }
    thread.bells.push(Arc::downgrade(&bell));
    *lock(&THREAD) = Some(thread);
    Ok(bell.into())
}

/// Lets the thread run the callbacks that are due, and end.
pub(crate) fn stop(py: Python<'_>) {
    if let Some(Thread { queue, ended, bells, .. }) = take(py) {
        // Another thread that is about to ring one of them might do so too late.
        bells.iter().filter_map(Weak::upgrade).for_each(Wake::wake);
        let _ = queue.send(None);
        let _ = py.detach(move || ended.recv_timeout(PATIENCE));
    }
}

pub(crate) fn is_this_thread() -> bool {
    thread::current().name() == Some(NAME)
}

fn take(_: Python<'_>) -> Option<Thread> {
    let thread = lock(&THREAD).take()?;
    if thread.forks != forks() {
        // The parent's thread may have been half way through the queue.
        std::mem::forget(thread);
        return None;
    }
    Some(thread)
}

fn spawn() -> std::io::Result<Thread> {
    let ((queue, mut bells), (alive, ended)) = (mpsc::channel(), mpsc::channel());
    // Python's recursion limit assumes a stack of this size.
    thread::Builder::new().name(NAME.into()).stack_size(8 << 20).spawn(move || {
        Python::try_attach(|py| serve(py, &mut bells));
        drop(alive);
    })?;
    Ok(Thread { queue, ended, bells: Vec::new(), forks: forks() })
}

fn serve(py: Python<'_>, bells: &mut Receiver<Option<Arc<Bell>>>) {
    loop {
        let bells = &mut *bells;
        let Ok(Some(bell)) = py.detach(move || bells.recv()) else { return };
        Request::attend(bell.request.bind(py));
    }
}
