//! A call in flight, which any number of threads and callbacks may wait for.

mod callbacks;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tenon::{Error, ErrorKind, Received, Result};
use tenon_collectives::ext::RequestExt;

pub(crate) use self::callbacks::stop_callbacks;
use crate::argument::Arg;
use crate::error::{invalid, raise, type_name};
use crate::mutex::{InterruptibleMutex, lock};
use crate::{shutdown, wait};

type Outcome = Result<Option<Received>>;

#[derive(Clone, Copy)]
enum Step<'a> {
    Wait(Duration),
    Test,
    Watch(&'a Waker),
    Reclaim,
}

/// A [`tenon::Request`] with the type of its buffers erased.
trait AnyRequest: Send {
    /// Returns the call's outcome once it is over. The outer error means only that this step
    /// failed, as a wait does when it times out.
    fn advance(&mut self, step: Step<'_>) -> Result<Option<Outcome>>;

    /// Withdraws a send or a receive that nothing has matched. Returns whether it did.
    fn try_withdraw(&mut self) -> Result<bool>;
}

impl<B: Send> AnyRequest for tenon::Request<B> {
    fn advance(&mut self, step: Step<'_>) -> Result<Option<Outcome>> {
        let result = match step {
            Step::Wait(limit) => self.wait_timeout(limit).map(drop),
            Step::Test => self.test().map(drop),
            Step::Watch(waker) => self.watch(waker).map(drop),
            Step::Reclaim => self.reclaim().map_or(Ok(()), |_| {
                Err(invalid("this receive was withdrawn when a wait for it failed; post another"))
            }),
        };
        match self.is_in_flight() {
            true => result.map(|()| None),
            false => Ok(Some(result.map(|()| self.received()))),
        }
    }

    fn try_withdraw(&mut self) -> Result<bool> {
        self.withdraw().map(|buffers| buffers.is_some())
    }
}

/// A call that goes on in the background. Its buffers must be left alone until it is over.
///
/// Dropping it withdraws a receive, and a message that it had matched goes to the next receive.
/// A send whose wait has lasted the group's whole timeout is withdrawn too. Anything else runs on.
#[pyclass(frozen, weakref, module = "tenon")]
pub(crate) struct Request {
    inner: InterruptibleMutex<Option<Box<dyn AnyRequest>>>,
    outcome: OnceLock<Outcome>,
    /// Set under the lock on `inner`, before `outcome` is.
    is_withdrawn: AtomicBool,
    timeout: Duration,
    /// Locked only with the GIL.
    callbacks: Mutex<Option<(Waker, Vec<Py<PyAny>>)>>,
}

impl Request {
    pub(crate) fn new<B: Send>(request: tenon::Request<B>, timeout: Duration) -> Self {
        let inner = InterruptibleMutex::new(Some(Box::new(request) as _));
        Self {
            inner,
            outcome: OnceLock::new(),
            is_withdrawn: false.into(),
            timeout,
            callbacks: Mutex::default(),
        }
    }

    /// Runs the callbacks if the call is over, and otherwise has their thread woken when it is.
    fn poll_callbacks(this: &Bound<'_, Self>) {
        let (py, request) = (this.py(), this.get());
        let Some(waker) = request.waker() else { return };
        // At exit every call is over, but another thread may hold the request's lock. Wait for it,
        // since there will be no later poll.
        let step =
            if shutdown::has_begun() { Step::Wait(request.timeout) } else { Step::Watch(&waker) };
        let _ = py.detach(|| request.advance(step));
        if request.outcome.get().is_some() {
            let due = lock(&request.callbacks).take();
            due.into_iter().flat_map(|(_, all)| all).for_each(|callback| call(&callback, this));
        }
    }

    fn waker(&self) -> Option<Waker> {
        lock(&self.callbacks).as_ref().map(|(waker, _)| waker.clone())
    }

    /// Takes one step. If another thread holds the request, only [`Step::Wait`] waits for it.
    fn advance(&self, mut step: Step<'_>) -> Result<()> {
        let mut held = self.inner.lock_within(Duration::ZERO)?;
        if let (None, Step::Wait(limit)) = (&held, &mut step) {
            let start = Instant::now();
            let message = format!("timed out after {limit:?}, while another thread waited too");
            let guard = self.inner.lock_within(*limit)?;
            held = Some(guard.ok_or_else(|| Error::new(ErrorKind::Timeout, message))?);
            *limit = limit.saturating_sub(start.elapsed());
        }
        if let Some(slot) = held.as_deref_mut()
            && let Some(request) = slot
            && let Some(outcome) = request.advance(step)?
        {
            self.outcome.get_or_init(|| outcome);
            *slot = None;
        }
        Ok(())
    }

    /// Withdraws the call if that is still possible. Returns whether it has been withdrawn.
    fn try_withdraw(&self) -> Result<bool> {
        let is_busy = || {
            let message =
                "another thread is waiting for this request; withdraw it from that thread";
            Error::new(ErrorKind::Timeout, message)
        };
        let mut slot = self.inner.lock_within(self.timeout)?.ok_or_else(is_busy)?;
        if slot.as_mut().map_or(Ok(false), |request| request.try_withdraw())? {
            self.is_withdrawn.store(true, Relaxed);
            self.outcome.get_or_init(|| Err(invalid("this call was withdrawn; start another")));
            *slot = None;
        }
        match self.outcome.get() {
            _ if self.is_withdrawn.load(Relaxed) => Ok(true),
            Some(Err(error)) => Err(error.clone()),
            _ => Ok(false),
        }
    }

    /// Takes one step without the GIL, and returns the call's result if it is over.
    fn drive(&self, py: Python<'_>, step: Step<'_>) -> PyResult<Option<Option<Received>>> {
        if self.outcome.get().is_none() {
            let advanced = wait::blocking(py, || self.advance(step));
            // The callback thread may have given up a poll while this thread held the lock.
            self.waker().into_iter().for_each(Waker::wake);
            advanced?;
        }
        self.outcome.get().cloned().transpose().map_err(|error| raise(py, error))
    }
}

#[pymethods]
impl Request {
    /// Waits for at most `timeout`, or else the group's. Returns what a receive got.
    ///
    /// A wait that times out or is interrupted leaves the request pending and the group usable.
    #[pyo3(signature = (timeout = Arg::of(None)), text_signature = "($self, timeout=None)")]
    fn wait(&self, py: Python<'_>, timeout: Arg<Option<Duration>>) -> PyResult<Py<PyAny>> {
        let limit = timeout.named("timeout").map_err(|error| raise(py, error))?;
        let got = self.drive(py, Step::Wait(limit.unwrap_or(self.timeout)))?.flatten();
        received(py, got.map(|got| (got.source, got.count)))
    }

    /// Whether the call is complete. It does not wait, and raises if the call has failed.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        let waker = self.waker();
        Ok(self.drive(py, waker.as_ref().map_or(Step::Test, Step::Watch))?.is_some())
    }

    /// Takes back a send or a receive that nothing has matched, and says whether it did. If so, its
    /// buffer is free and `wait` raises. If not, the message is delivered, as a small send always is.
    fn withdraw(&self, py: Python<'_>) -> PyResult<bool> {
        let is_withdrawn = wait::blocking(py, || self.try_withdraw());
        self.waker().into_iter().for_each(Waker::wake);
        is_withdrawn
    }

    /// Has `fn(request)` run once the call is over, on a thread that runs all callbacks in turn.
    ///
    /// So that it always runs, the call now ends at the group's timeout, as a blocking one does.
    #[pyo3(signature = (r#fn, /))]
    fn add_done_callback(this: &Bound<'_, Self>, r#fn: Bound<'_, PyAny>) -> PyResult<()> {
        let (py, request) = (this.py(), this.get());
        if !r#fn.is_callable() {
            return Err(raise(
                py,
                invalid(format!("`fn`: a {} is not callable", type_name(&r#fn))),
            ));
        }
        request.inner.check_process().map_err(|error| raise(py, error))?;
        if shutdown::has_begun() {
            call(&r#fn.unbind(), this);
            return Ok(());
        }
        let waker = request.waker().map_or_else(|| callbacks::waker(this), Ok)?;
        let mut callbacks = lock(&request.callbacks);
        callbacks.get_or_insert_with(|| (waker.clone(), Vec::new())).1.push(r#fn.unbind());
        waker.wake();
        Ok(())
    }

    /// Ends a receive that nothing has matched, for `tenon.torch`.
    fn _withdraw(&self, py: Python<'_>) {
        // The outcome is for later waits to raise.
        let _ = self.drive(py, Step::Reclaim);
    }

    fn __repr__(&self) -> &str {
        match self.outcome.get() {
            None => "<tenon.Request: pending>",
            Some(Ok(_)) => "<tenon.Request: complete>",
            Some(Err(_)) if self.is_withdrawn.load(Relaxed) => "<tenon.Request: withdrawn>",
            Some(Err(_)) => "<tenon.Request: failed>",
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.inner.get_mut().and_then(Option::take).into_iter().for_each(wait::dispose);
    }
}

fn call(callback: &Py<PyAny>, request: &Bound<'_, Request>) {
    let py = request.py();
    if let Err(error) = callback.call1(py, (request,)) {
        error.write_unraisable(py, Some(callback.bind(py)));
    }
}

/// A `tenon.Received` of this source and count, or `None`.
#[inline]
pub(crate) fn received(py: Python<'_>, received: Option<(usize, usize)>) -> PyResult<Py<PyAny>> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some((source, count)) = received else { return Ok(py.None()) };
    CLASS.import(py, "tenon", "Received")?.call1((source, count)).map(Bound::unbind)
}
