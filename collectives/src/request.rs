//! An operation in flight on buffers that it owns.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tenon_engine::{Finished, Pending, Task};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::device::DeviceTask;
use crate::executor::{Pinned, Received, Transfer};

/// An operation that goes on while the caller computes, and then gives its buffers back: by
/// [`wait`](Self::wait), by [`test`](Self::test), or by `.await` on any executor.
///
/// A wait that times out leaves the request pending and the group usable; await `&mut request` to
/// be able to try again. Dropping the request is safe at any moment, as `select!` needs: a receive
/// is withdrawn, and a message that it had matched goes to the next receive. Anything else runs on,
/// and leaving the job waits for it unless it has timed out before. A matched receive into a GPU's memory cannot give its message
/// back, so dropping that fails the group.
///
/// ```
/// # use tenon::Op;
/// # fn compute() {}
/// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
/// let mut request = world.start_all_reduce(vec![1.0f32; 1024], Op::Sum);
/// compute();
/// let sums = request.wait()?;
/// # Ok(()) }
/// ```
#[must_use = "a request holds the result, and any error"]
pub struct Request<B: Send + 'static> {
    state: State,
    buffers: Option<Pinned<B>>,
    timeout: Duration,
    received: Option<Received>,
}

enum State {
    /// The engine may be using the buffers.
    InFlight(Pending),
    Over(Result<()>),
}

impl<B: Send + 'static> Request<B> {
    pub(crate) fn new(buffers: Pinned<B>, pending: Result<Pending>, timeout: Duration) -> Self {
        let state = pending.map_or_else(|error| State::Over(Err(error)), State::InFlight);
        Self { state, buffers: Some(buffers), timeout, received: None }
    }

    /// Waits for at most the group's timeout, and returns the buffers.
    pub fn wait(&mut self) -> Result<B> {
        self.wait_timeout(self.timeout)
    }

    /// Waits for at most `limit`, and returns the buffers.
    pub fn wait_timeout(&mut self, limit: Duration) -> Result<B> {
        let is_whole_timeout = limit >= self.timeout;
        let wait = |pending: &mut Pending| {
            pending.wait(limit).inspect_err(|error| {
                if is_whole_timeout && error.kind() == ErrorKind::Timeout {
                    pending.note_timeout();
                }
            })
        };
        self.drive(|pending| wait(pending).map(Some))?.ok_or_else(spent)
    }

    /// Moves the operation on without waiting, and returns the buffers if it is complete.
    pub fn test(&mut self) -> Result<Option<B>> {
        self.drive(|pending| pending.poll(None))
    }

    /// What a completed receive got.
    pub fn received(&self) -> Option<Received> {
        self.received
    }

    /// Takes the buffers back from an operation that has failed, or withdraws a receive that
    /// nothing has matched. Returns `None` while they are in use.
    pub fn reclaim(&mut self) -> Option<B> {
        if let State::InFlight(pending) = &mut self.state {
            pending.withdraw().then_some(())?;
            self.state = State::Over(Ok(()));
        }
        self.buffers.take().map(Pinned::into_inner)
    }

    fn drive(
        &mut self,
        step: impl FnOnce(&mut Pending) -> Result<Option<Finished>>,
    ) -> Result<Option<B>> {
        if let State::InFlight(pending) = &mut self.state
            && let Some(Finished { task, result }) =
                step(pending).map_err(|error| pending.attribute(error))?
        {
            self.received = received_by(&*task);
            self.state = State::Over(result);
        }
        match &self.state {
            State::InFlight(_) => Ok(None),
            State::Over(Err(error)) => Err(error.clone()),
            State::Over(Ok(())) => self.reclaim().map(Some).ok_or_else(spent),
        }
    }
}

/// The methods of a [`Request`] that are for the bindings of other languages.
pub trait RequestExt<B> {
    /// Like [`Request::test`], and has `waker` woken when it is worth calling again. If the group's
    /// timeout passes first, the operation ends as a blocking call would.
    ///
    /// # Errors
    /// If the operation has failed or timed out, or has already given its buffers back.
    fn watch(&mut self, waker: &Waker) -> Result<Option<B>>;

    /// Whether the operation is still running. If it is, an error was only about a wait for it.
    fn is_in_flight(&self) -> bool;
}

impl<B: Send + 'static> RequestExt<B> for Request<B> {
    fn watch(&mut self, waker: &Waker) -> Result<Option<B>> {
        let waker = Some((waker, self.timeout));
        self.drive(|pending| pending.poll(waker).or_else(|error| pending.cancel(error).map(Some)))
    }

    fn is_in_flight(&self) -> bool {
        matches!(self.state, State::InFlight(_))
    }
}

/// What `task` got, if it was a receive.
pub(crate) fn received_by(task: &dyn Task) -> Option<Received> {
    let task = task as &dyn Any;
    match task.downcast_ref::<Transfer>() {
        Some(transfer) => transfer.received,
        None => task.downcast_ref::<DeviceTask>()?.received(),
    }
}

pub(crate) fn spent() -> Error {
    Error::new(ErrorKind::InvalidArgument, "this request has already given its buffers back")
}

impl<B: Send + 'static> Future for Request<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let waker = Some((context.waker(), self.timeout));
        let poll =
            |pending: &mut Pending| pending.poll(waker).inspect_err(|_| pending.note_timeout());
        self.drive(poll).transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

// The buffers are boxed, so moving the request does not move them.
impl<B: Send + 'static> Unpin for Request<B> {}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        if let State::InFlight(pending) = &mut self.state {
            pending.abandon(Box::new(self.buffers.take()));
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("in_flight", &self.is_in_flight()).finish_non_exhaustive()
    }
}
