//! One call on an accelerator's memory, as the engine sees it, and the means that its parts share.

use std::sync::Arc;

use tenon_cpu_kernels::{Form, Op};
use tenon_engine::{Io, Task};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::flows::{Receiving, Sending};
use super::staging::{Direction, Reach, Slot, StagingBuffers};
use super::transfers::{Body, Ticket, Transfers};
use super::{Compute, DevicePath, Fold, Mark, Merge, Routine, Run};
use crate::executor::{Received, Span};

/// The streams of an operation's buffers. One in the host's memory has none.
#[derive(Default)]
pub(crate) struct Streams {
    pub(crate) input: Option<Arc<dyn Compute>>,
    pub(crate) output: Option<Arc<dyn Compute>>,
}

/// How a call reduces.
pub(crate) struct Arithmetic {
    pub(crate) routine: Routine,
    pub(crate) op: Op,
    pub(crate) widened: bool,
}

/// What the parts of a call work with. It notes why they wait, so that the engine can be told.
pub(super) struct TaskState {
    pub(super) staging: Arc<StagingBuffers>,
    pub(super) transfers: Transfers,
    pub(super) element_size: usize,
    pub(super) is_collective: bool,
    pub(super) arithmetic: Option<Arithmetic>,
    /// Where the caller's streams were at the call, until they have got there.
    marks: Vec<Box<dyn Mark>>,
    /// Whether this advance has moved anything on.
    worked: bool,
    /// Whether it has met something to wait for that no transfer will announce.
    pub(super) polls: bool,
}

impl TaskState {
    /// Whether the caller's memory may be touched yet.
    pub(super) fn may_begin(&mut self) -> Result<bool> {
        while let Some(mark) = self.marks.last() {
            if !mark.is_reached()? {
                self.polls = true;
                return Ok(false);
            }
            self.marks.pop();
        }
        Ok(true)
    }

    pub(super) fn listen(
        &mut self,
        io: &mut Io<'_>,
        from: Option<usize>,
        tag: u64,
    ) -> Result<Ticket> {
        self.transfers.recv(io, from, tag, Body::blank())
    }

    /// The path for a message from `peer`, once nothing here could hold its chunks up.
    pub(super) fn choose(&mut self, peer: usize, theirs: &Reach) -> Result<Option<DevicePath>> {
        let path = self.staging.choose(peer, theirs)?;
        self.polls |= path.is_none();
        let path = if self.may_begin()? { path } else { None };
        Ok(path.inspect(|&path| self.staging.note_path(peer, path)))
    }

    pub(super) fn take(&mut self, direction: Direction) -> Option<Slot> {
        let slot = self.staging.take(direction);
        (self.worked, self.polls) = (self.worked || slot.is_some(), true);
        slot
    }

    pub(super) fn give_back(&mut self, slot: Slot) {
        self.worked = true;
        self.staging.give_back(slot);
    }

    pub(super) fn is_idle(&mut self, slot: &mut Slot) -> Result<bool> {
        slot.queue.is_idle().inspect(|idle| self.polls |= !idle)
    }

    /// Queues the reduction of `operands`, and if it is the `last`, completes it.
    ///
    /// # Safety
    /// As for [`Queue::fold`](super::Queue::fold).
    pub(super) unsafe fn fold(
        &mut self,
        slot: &mut Slot,
        operands: &[u64],
        into: Span,
        last: bool,
    ) -> Result<()> {
        let Some(Arithmetic { ref routine, op, widened }) = self.arithmetic else { return Ok(()) };
        let divisor = (last && op == Op::Average).then_some(self.staging.members.len());
        let (into, len) = (into.address(), into.len());
        // SAFETY: the caller's promise.
        unsafe {
            match *operands {
                // As on the host, a lone operand keeps even the payloads of its NaNs.
                [only] if divisor.is_none() && only == into => Ok(()),
                [only] if divisor.is_none() => slot.queue.copy(into, only, len),
                _ => slot.queue.fold(&Fold { routine, op, widened, divisor, operands, into, len }),
            }
        }
    }

    /// Queues the merge of `operands`.
    ///
    /// # Safety
    /// As for [`Queue::merge`](super::Queue::merge).
    pub(super) unsafe fn merge(
        &mut self,
        slot: &mut Slot,
        operands: &[(u64, Form)],
        (into, form): (Span, Form),
    ) -> Result<()> {
        let Some(Arithmetic { ref routine, op, .. }) = self.arithmetic else { return Ok(()) };
        let count = into.len() / (self.element_size * form.width());
        let (into, ranks) = ((into.address(), form), self.staging.members.len());
        // SAFETY: the caller's promise.
        unsafe { slot.queue.merge(&Merge { routine, op, ranks, operands, into, count }) }
    }
}

/// Dropping it waits for its work on the accelerator, so `job` comes before the memory of `state`.
pub(crate) struct DeviceTask {
    job: Job,
    state: TaskState,
    received: Option<Received>,
    /// The engine may advance a task again before it acts on an error, which leaves flows half done.
    failure: Option<Error>,
}

enum Job {
    Plan(Box<Run>),
    Unposted { tag: u32, send: Option<(usize, Span)>, receive: Option<(Option<usize>, Span)> },
    Posted(Option<Sending>, Option<Receiving>),
}

impl DeviceTask {
    pub(crate) fn collective(
        staging: Arc<StagingBuffers>,
        marks: Vec<Box<dyn Mark>>,
        element_size: usize,
        run: Run,
        arithmetic: Option<Arithmetic>,
    ) -> Self {
        let mut task = Self::new(staging, marks, element_size, Job::Plan(Box::new(run)));
        task.state.arithmetic = arithmetic;
        task
    }

    pub(crate) fn message(
        staging: Arc<StagingBuffers>,
        marks: Vec<Box<dyn Mark>>,
        element_size: usize,
        tag: u32,
        send: Option<(usize, Span)>,
        receive: Option<(Option<usize>, Span)>,
    ) -> Self {
        Self::new(staging, marks, element_size, Job::Unposted { tag, send, receive })
    }

    fn new(
        staging: Arc<StagingBuffers>,
        marks: Vec<Box<dyn Mark>>,
        element_size: usize,
        job: Job,
    ) -> Self {
        let (transfers, arithmetic, worked, polls) = Default::default();
        let is_collective = matches!(job, Job::Plan(_));
        let state = TaskState {
            staging,
            transfers,
            element_size,
            is_collective,
            arithmetic,
            marks,
            worked,
            polls,
        };
        Self { job, state, received: None, failure: None }
    }

    pub(crate) fn received(&self) -> Option<Received> {
        self.received
    }

    fn work(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let state = &mut self.state;
        match &mut self.job {
            Job::Plan(run) => run.advance(state, io),
            // They are posted before the stream has caught up, so that they match in the order of
            // the calls.
            &mut Job::Unposted { tag, send, receive } => {
                let tag = tag.into();
                let send = send.map(|(to, span)| Sending::start(state, io, to, tag, span));
                let receive = receive
                    .map(|(from, span)| Receiving::start(state, io, (from, tag), None, span));
                self.job = Job::Posted(send.transpose()?, receive.transpose()?);
                self.work(io)
            }
            Job::Posted(send, receive) => {
                if let Some(flow) = send
                    && flow.advance(state, io)?
                {
                    *send = None;
                }
                if let Some(flow) = receive
                    && flow.advance(state, io)?
                {
                    let (from, len) = flow.outcome();
                    self.received =
                        Some(Received { source: from, count: len / state.element_size.max(1) });
                    *receive = None;
                }
                Ok(send.is_none() && receive.is_none())
            }
        }
    }
}

// SAFETY: notes are boxed, and a chunk's slot is its own, with no work queued, during its transfer.
unsafe impl Task for DeviceTask {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        (self.state.worked, self.state.polls) = (false, false);
        self.failure.clone().map_or(Ok(()), Err)?;
        let done = self.work(io).inspect_err(|error| self.failure = Some(error.clone()))?;
        if self.state.worked && !done {
            io.yield_now();
        } else if self.state.polls && !done {
            io.poll_later();
        }
        Ok(done)
    }

    fn receives_message(&self) -> bool {
        self.received.is_some() || matches!(self.job, Job::Posted(_, Some(_)))
    }

    fn is_on_accelerator(&self) -> bool {
        true
    }

    fn source(&self, transfer: usize) -> &[u8] {
        self.state.transfers.source(transfer)
    }

    fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        self.state.transfers.target(transfer)
    }

    fn device_bytes(&self, transfer: usize) -> Option<*const [u8]> {
        self.state.transfers.device_bytes(transfer)
    }

    fn local_cause(&self) -> Option<&'static str> {
        let is_behind = self.state.marks.iter().any(|mark| matches!(mark.is_reached(), Ok(false)));
        is_behind.then_some("its own GPU has not run what was queued on the stream before the call")
    }

    fn completed(&mut self, transfer: usize, peer: usize, len: usize) {
        if !self.state.transfers.completed(transfer, peer, len) {
            let message = format!("rank {peer} sent a short chunk; run one build of Tenon");
            self.failure.get_or_insert(Error::new(ErrorKind::Protocol, message).blaming([peer]));
        }
    }
}
