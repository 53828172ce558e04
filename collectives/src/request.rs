//! An operation in flight on buffers that it owns.
//!
//! [`Request`] is generic over its buffers, but only holds them. The logic is in [`Tracker`], which
//! is compiled once.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tenon_engine::{Communicator, Finished, Pending, Task};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::device_slot::DeviceSlot;
use crate::executor::{Pinned, Received, Transfer};

/// An operation that goes on while the caller computes, and then gives its buffers back: by
/// [`wait`](Self::wait), by [`test`](Self::test), or by `.await` on any executor.
///
/// A wait that times out leaves the request pending and the group usable; await `&mut request` to
/// be able to try again. Dropping the request is safe at any moment, as `select!` needs: a receive
/// is withdrawn, and a message that it had matched goes to the next receive. A send whose wait has
/// lasted the group's whole timeout is [withdrawn](Self::withdraw) if it still can be. Anything else
/// runs on, and leaving the job waits for it unless it has timed out before. A matched receive into
/// a GPU's memory cannot give its message back, so dropping that fails the group.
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
    tracker: Tracker,
    buffers: Option<Pinned<B>>,
}

/// A request without its buffers. Its waits return whether the operation has completed.
struct Tracker {
    state: State,
    timeout: Duration,
    received: Option<Received>,
    /// What a call on a GPU runs on, while it is in flight. It is dropped after `state`.
    device: Option<DeviceSlot>,
}

enum State {
    /// The engine may be using the buffers.
    InFlight(Pending),
    /// The operation could not start, and the caller has not been given the error yet. If the
    /// request is dropped now, its group is left to report that.
    Refused(Error, Communicator),
    Over(Result<()>),
}

impl Tracker {
    fn new(
        pending: Result<Pending>,
        group: &Communicator,
        timeout: Duration,
        device: Option<DeviceSlot>,
    ) -> Self {
        let state = match pending.map_err(|error| (error, group.share())) {
            Ok(pending) => State::InFlight(pending),
            Err((error, Ok(group))) => State::Refused(error, group),
            Err((error, Err(_))) => State::Over(Err(error)),
        };
        Self { state, timeout, received: None, device }
    }

    fn wait(&mut self, limit: Duration) -> Result<bool> {
        let is_whole_timeout = limit >= self.timeout;
        self.drive(|pending| {
            pending.wait(limit).map(Some).inspect_err(|error| {
                if is_whole_timeout && error.kind() == ErrorKind::Timeout {
                    pending.note_timeout();
                }
            })
        })
    }

    fn test(&mut self) -> Result<bool> {
        self.drive(|pending| pending.poll(None))
    }

    /// Polls as a future does: a timeout leaves the operation in flight.
    fn poll(&mut self, waker: &Waker) -> Result<bool> {
        let waker = Some((waker, self.timeout));
        self.drive(|pending| pending.poll(waker).inspect_err(|_| pending.note_timeout()))
    }

    /// Like [`poll`](Self::poll), but a timeout cancels the operation.
    fn watch(&mut self, waker: &Waker) -> Result<bool> {
        let waker = Some((waker, self.timeout));
        self.drive(|pending| pending.poll(waker).or_else(|error| pending.cancel(error).map(Some)))
    }

    /// Withdraws a receive that nothing has matched. Returns whether the buffers are free.
    fn release(&mut self) -> bool {
        if let State::InFlight(pending) = &mut self.state {
            if !pending.withdraw() {
                return false;
            }
            (self.state, self.device) = (State::Over(Ok(())), None);
        }
        true
    }

    /// Withdraws a send or a receive that nothing has matched. Returns whether it did.
    fn withdraw(&mut self) -> Result<bool> {
        if let State::InFlight(pending) = &mut self.state
            && pending.withdraw_message(self.timeout).map_err(|error| pending.attribute(error))?
        {
            (self.state, self.device) = (State::Over(Ok(())), None);
            return Ok(true);
        }
        self.test().map(|_| false)
    }

    /// Calls `step` if the operation is in flight, and records the outcome if that ends it.
    fn drive(
        &mut self,
        step: impl FnOnce(&mut Pending) -> Result<Option<Finished>>,
    ) -> Result<bool> {
        if let State::InFlight(pending) = &mut self.state
            && let Some(Finished { task, result }) =
                step(pending).map_err(|error| pending.attribute(error))?
        {
            self.received = received_by(&*task);
            drop(task);
            (self.state, self.device) = (State::Over(result), None);
        }
        match &self.state {
            State::InFlight(_) => Ok(false),
            State::Refused(error, group) => {
                let error = group.reported(error.clone());
                self.state = State::Over(Err(error.clone()));
                Err(error)
            }
            State::Over(result) => result.clone().map(|()| true),
        }
    }
}

impl<B: Send + 'static> Request<B> {
    pub(crate) fn new(
        buffers: Pinned<B>,
        pending: Result<Pending>,
        group: &Communicator,
        timeout: Duration,
        device: Option<DeviceSlot>,
    ) -> Self {
        Self { tracker: Tracker::new(pending, group, timeout, device), buffers: Some(buffers) }
    }

    /// Waits for at most the group's timeout, and returns the buffers.
    ///
    /// # Errors
    /// - `Timeout` if the operation is still in flight. It goes on, and can be waited for again.
    /// - The [operation's own error](crate::Group#errors), after which
    ///   [`reclaim`](Self::reclaim) returns the buffers.
    /// - `InvalidArgument` if the buffers have been returned already.
    pub fn wait(&mut self) -> Result<B> {
        self.wait_timeout(self.tracker.timeout)
    }

    /// Waits for at most `limit`, and returns the buffers.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    pub fn wait_timeout(&mut self, limit: Duration) -> Result<B> {
        let is_complete = self.tracker.wait(limit);
        self.buffers_if(is_complete)?.ok_or_else(already_returned)
    }

    /// Makes progress without waiting, and returns the buffers if the operation is complete.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait), except that it never times out.
    pub fn test(&mut self) -> Result<Option<B>> {
        let is_complete = self.tracker.test();
        self.buffers_if(is_complete)
    }

    /// What a completed receive got.
    pub fn received(&self) -> Option<Received> {
        self.tracker.received
    }

    /// Takes the buffers back from an operation that has failed, or withdraws a receive that
    /// nothing has matched. Returns `None` while they are in use.
    pub fn reclaim(&mut self) -> Option<B> {
        if self.tracker.release() { self.buffers.take().map(Pinned::into_inner) } else { None }
    }

    /// Takes back a send or a receive that nothing has matched, and returns its buffers. The message
    /// of a withdrawn send is never received, and the others keep their order.
    ///
    /// `None` means that it is too late: the message is delivered, and [`wait`](Self::wait) returns
    /// the buffers as usual. That is always so of a small send, which leaves without waiting for its
    /// receive. Withdrawing any other send takes a round trip to the receiver's engine, which
    /// answers even while its rank computes.
    ///
    /// ```
    /// # use tenon::Operation;
    /// # fn example(world: &mut tenon::Group, cache: Vec<u8>) -> tenon::Result<()> {
    /// let mut request = world.start(Operation::send(cache, 1));
    /// let cache = match request.withdraw()? {
    ///     Some(never_received) => never_received,
    ///     None => request.wait()?,
    /// };
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// - `Timeout` if the receiver does not answer within the group's timeout. The request stays
    ///   pending, and another call says how it has ended.
    /// - `InvalidArgument` for a collective, a `send_recv` or a send from a GPU's memory, all of
    ///   which go on, and if the buffers have been returned already.
    /// - The [operation's own error](crate::Group#errors), after which
    ///   [`reclaim`](Self::reclaim) returns the buffers.
    pub fn withdraw(&mut self) -> Result<Option<B>> {
        if self.buffers.is_none() {
            return Err(already_returned());
        }
        Ok(if self.tracker.withdraw()? { self.reclaim() } else { None })
    }

    fn buffers_if(&mut self, is_complete: Result<bool>) -> Result<Option<B>> {
        if !is_complete? {
            return Ok(None);
        }
        match self.reclaim() {
            None => Err(already_returned()),
            buffers => Ok(buffers),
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
        let is_complete = self.tracker.watch(waker);
        self.buffers_if(is_complete)
    }

    fn is_in_flight(&self) -> bool {
        matches!(self.tracker.state, State::InFlight(_))
    }
}

/// What `task` got, if it was a receive.
pub(crate) fn received_by(task: &dyn Task) -> Option<Received> {
    match (task as &dyn Any).downcast_ref::<Transfer>() {
        Some(transfer) => transfer.received,
        None => task.received_on_accelerator().map(|(source, count)| Received { source, count }),
    }
}

pub(crate) fn already_returned() -> Error {
    Error::new(ErrorKind::InvalidArgument, "this request has already given its buffers back")
}

impl<B: Send + 'static> Future for Request<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let is_complete = self.tracker.poll(context.waker());
        self.buffers_if(is_complete).transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

// The buffers are boxed, so moving the request does not move them.
impl<B: Send + 'static> Unpin for Request<B> {}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        match &mut self.tracker.state {
            State::InFlight(pending) => pending.abandon(Box::new(self.buffers.take())),
            State::Refused(_, group) => group.note_lost_work(),
            State::Over(_) => {}
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("in_flight", &self.is_in_flight()).finish_non_exhaustive()
    }
}
