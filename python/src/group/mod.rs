//! The class `Group`: its state and locking. The methods that Python sees are in `methods`.

mod bytes;
mod methods;

use std::mem::take;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use tenon::{Error, ErrorKind, Result};
use tenon_collectives::ext::{DeviceSlot, GroupExt};
use tenon_engine::Communicator;

use crate::argument::Arg;
use crate::call::{Call, Submitted, is_collective};
use crate::error::{describe, invalid, raise};
use crate::gpu::{Cap, Queue, Site, StreamArg};
use crate::mutex::{InterruptibleMutex, lock};
use crate::{exit, request, wait};

/// Ranks that communicate: the whole world, or a part of it.
///
/// All members must make the same collective calls in the same order. If they do not, or if one
/// fails, passes a bad argument or is interrupted, the group fails: every call on it, on every
/// member, raises the first cause. Threads take turns at collectives. A send or receive waits for
/// no other thread.
///
/// With `async_op=True` a call returns a `Request` at once. Counts are in elements.
///
/// A plain call on a GPU's arrays is queued on their stream, or on `stream`, and returns before it
/// has run. If it fails, a later call or `check` raises.
#[pyclass(frozen, weakref, module = "tenon")]
pub(crate) struct Group {
    group: InterruptibleMutex<Option<tenon::Group>>,
    /// For calls such as `abort`, which must not wait for the lock on `group`. Like `timeout`, it
    /// is locked only with the GIL.
    communicator: Mutex<Option<Arc<Communicator>>>,
    /// Idle handles for sends and receives, each of which borrows one. Locked only with the GIL.
    message_handles: Mutex<Vec<tenon::Group>>,
    /// What those share with `group`. Locked only with the GIL.
    device: Mutex<DeviceSlot>,
    timeout: Mutex<Duration>,
    /// Takes the place of `timeout` in collectives, while `tenon.torch` starts one that has its
    /// own.
    collective_timeout: Mutex<Option<Duration>>,
    /// The number of the GPU of the latest call that was on one. Locked only with the GIL.
    gpu: Mutex<Option<usize>>,
    /// The cap on the multiprocessors of its kernels, or zero for none.
    multiprocessors: AtomicU32,
    /// Whether the caller keeps the arrays of enqueued calls alive, as `tenon.torch` does.
    is_caller_keeping_arrays: AtomicBool,
    is_closed: AtomicBool,
    /// Whether `connect`, `grow` or `merge` returned it, so that it stands for this rank's place in a world.
    is_world: bool,
    rank: usize,
    members: Arc<[usize]>,
}

impl Group {
    pub(crate) fn new(group: tenon::Group) -> Result<Self> {
        Ok(Self {
            communicator: Mutex::new(Some(Arc::new(group.communicator().share()?))),
            message_handles: Mutex::default(),
            device: Mutex::new(group.device_slot()),
            timeout: Mutex::new(group.timeout()),
            collective_timeout: Mutex::default(),
            gpu: Mutex::default(),
            multiprocessors: AtomicU32::new(0),
            is_caller_keeping_arrays: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            is_world: false,
            rank: group.rank(),
            members: group.communicator().members().clone(),
            group: InterruptibleMutex::new(Some(group)),
        })
    }

    /// The group of a world that this process has just joined, and will leave at exit.
    pub(crate) fn world(py: Python<'_>, group: tenon::Group) -> PyResult<Self> {
        exit::remember(py, group.communicator().membership())?;
        let mut this = Self::new(group).map_err(|error| raise(py, error))?;
        this.is_world = true;
        Ok(this)
    }

    /// Locks the group, and runs `act` without the GIL.
    #[inline]
    pub(crate) fn with<T: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut tenon::Group) -> Result<T> + Send,
    ) -> PyResult<T> {
        let own_timeout = *lock(&self.collective_timeout);
        self.blocking(py, |timeout| {
            let mut held = self.group.lock()?;
            let group = held.as_mut().filter(|_| !self.is_closed()).ok_or_else(closed)?;
            group.set_timeout(own_timeout.unwrap_or(timeout));
            act(group)
        })
    }

    /// Runs a send or a receive without the GIL, on a handle that no other thread is using.
    fn with_message_handle<T: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut tenon::Group) -> Result<T> + Send,
    ) -> PyResult<T> {
        let idle = lock(&self.message_handles).pop();
        let mut group = match idle {
            Some(group) => group,
            None => {
                let device = lock(&self.device).clone();
                self.with_communicator(py, |own| tenon::Group::for_messages(own, device))?
                    .map_err(|error| raise(py, error))?
            }
        };
        let result = self.blocking(py, |timeout| {
            group.set_timeout(timeout);
            act(&mut group)
        });
        if self.is_closed() {
            wait::dispose(group);
        } else {
            lock(&self.message_handles).push(group);
        }
        result
    }

    /// Runs `body` without the GIL, and gives it the timeout. Closing the group breaks off its
    /// waits, and so does a signal handler that raises, which also fails the group.
    #[inline]
    fn blocking<T: Send>(
        &self,
        py: Python<'_>,
        body: impl FnOnce(Duration) -> Result<T> + Send,
    ) -> PyResult<T> {
        let (timeout, is_closed) = (*lock(&self.timeout), || self.is_closed());
        let (result, raised) = wait::blocking_unless(py, is_closed, || body(timeout));
        if let Some(exception) = &raised
            && result.is_err()
        {
            self.fail(exception.value(py));
        }
        if is_closed() {
            // A signal handler that closed the group could not lock it, since this thread held it.
            self.release(py)?;
        }
        match raised {
            Some(exception) => Err(exception),
            None => result.map_err(|error| raise(py, if is_closed() { closed() } else { error })),
        }
    }

    /// Fails the group if the arguments of the call `name` are wrong, so that no peer waits.
    #[inline]
    pub(crate) fn checked<T>(&self, py: Python<'_>, name: &str, parsed: Result<T>) -> PyResult<T> {
        parsed.or_else(|error| {
            Err(raise(py, self.with_communicator(py, |own| own.reject(name, error))?))
        })
    }

    /// Runs `act` without the GIL, even while another thread has locked the group.
    fn with_communicator<T: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&Communicator) -> T + Send,
    ) -> PyResult<T> {
        let communicator = lock(&self.communicator).clone().ok_or_else(|| raise(py, closed()))?;
        Ok(py.detach(move || act(&communicator)))
    }

    /// Fails the group, since `exception` keeps this rank from making the calls that it should.
    fn fail(&self, exception: &Bound<'_, PyAny>) {
        let (me, what) = (self.members[self.rank], describe(exception));
        let error = Error::new(ErrorKind::Aborted, format!("rank {me} raised {what:.2000}"));
        let _ = self.with_communicator(exception.py(), |communicator| {
            communicator.fail(error.blaming([me]))
        });
    }

    fn release(&self, py: Python<'_>) -> PyResult<()> {
        self.is_closed.store(true, Relaxed);
        let others = self.take_other_handles();
        wait::blocking(py, move || {
            drop(others);
            let group = self.group.lock().ok().and_then(|mut held| held.take());
            group.map_or(Ok(()), tenon::Group::close)
        })
    }

    fn take_other_handles(&self) -> (Option<Arc<Communicator>>, Vec<tenon::Group>, DeviceSlot) {
        let (handles, device) =
            (take(&mut *lock(&self.message_handles)), take(&mut *lock(&self.device)));
        (lock(&self.communicator).take(), handles, device)
    }

    #[inline]
    fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// The exception for a bad argument of the call `name`, once the peers are sure to hear of it.
    #[cold]
    fn refuse(&self, py: Python<'_>, name: &str, error: Error) -> PyErr {
        let refused =
            self.with_communicator(py, |own| own.refuse(name, is_collective(name), error));
        refused.map_or_else(|closed| closed, |error| raise(py, error))
    }

    /// Makes the call `name`. `parse` takes its arrays through the site that it is given.
    #[inline]
    fn call(
        &self,
        py: Python<'_>,
        name: &str,
        (async_op, stream): (Arg<bool>, Arg<Option<StreamArg>>),
        parse: impl FnOnce(&mut Site) -> Result<Call>,
    ) -> PyResult<Py<PyAny>> {
        let parsed = async_op.named("async_op").and_then(|is_async| {
            let mut site = self.site(is_async, stream)?;
            Ok((is_async, parse(&mut site)?, self.open(py, site)?))
        });
        let (is_async, call, queue) = parsed.map_err(|error| self.refuse(py, name, error))?;
        self.submit(py, name, is_async, call, queue)
    }

    /// A request holds its own arrays.
    #[inline]
    fn site(&self, is_async: bool, stream: Arg<Option<StreamArg>>) -> Result<Site> {
        let is_kept = is_async || self.is_caller_keeping_arrays.load(Relaxed);
        Ok(Site::new(stream)?.keeping_arrays(!is_kept))
    }

    /// The queue of a call, if that is on a GPU.
    #[inline]
    fn open(&self, py: Python<'_>, site: Site) -> Result<Option<Queue>> {
        let queue = site.open(py, self.cap())?;
        if let Some(queue) = &queue {
            *lock(&self.gpu) = Some(queue.stream().gpu().ordinal());
        }
        Ok(queue)
    }

    #[inline]
    fn cap(&self) -> Cap {
        self.multiprocessors.load(Relaxed).try_into().ok()
    }

    #[inline]
    fn submit(
        &self,
        py: Python<'_>,
        name: &str,
        is_async: bool,
        mut call: Call,
        queue: Option<Queue>,
    ) -> PyResult<Py<PyAny>> {
        // SAFETY: a blocking call is done with its buffers when it returns, and those of one that
        // is enqueued are the queue's to keep.
        let _owners = (!is_async).then(|| unsafe {
            (call.buffer.take_owner(), call.input.as_mut().map(|input| input.take_owner()))
        });
        let stream = queue.as_ref().map(Queue::stream);
        let submit = |group: &mut tenon::Group| call.submit(group, name, is_async, stream);
        let submitted = match is_collective(name) {
            true => self.with(py, submit)?,
            false => self.with_message_handle(py, submit)?,
        };
        match submitted {
            Submitted::Complete(received) => request::received(py, received),
            Submitted::Started(request) => Py::new(py, request).map(Py::into_any),
        }
    }

    fn rank_and_size(&self) -> (usize, usize) {
        (self.rank, self.members.len())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        wait::dispose((self.take_other_handles(), self.group.get_mut().and_then(Option::take)));
    }
}

fn closed() -> Error {
    invalid("this group has been closed")
}
