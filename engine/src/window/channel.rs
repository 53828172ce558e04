//! The puts and signals of a window that leave by an RMA channel, and so need no engine on their
//! target.
//!
//! Puts are striped over the channel's queues. The queues are not ordered with each other, so a
//! signal is written through every one. A slice is first copied to the staging buffer, which lies
//! behind the window's data in registered memory, and is reused once all writes have completed.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tenon_transport_core::rma::{ProxyFifo, RmaChannel};
use tenon_transport_core::{Memory, Result};

use crate::communicator::{Communicator, RmaEndpoint};
use crate::rma::{Bytes, Layout, blame};
use crate::task::{Io, Task, Work};
use crate::wire::Call;

/// With several queues, a large put moves to the next queue after this many bytes.
const STRIPE: usize = 256 << 10;

/// A window's RMA channel, and the state of writing to it.
pub(super) struct ChannelWriter {
    pub(super) rma: RmaEndpoint,
    /// The whole memory of the window on this rank.
    pub(super) block: Memory,
    pub(super) layout: Layout,
    pub(super) call: Call,
    pub(super) timeout: Duration,
    /// How many stripes have been posted, which picks the next queue.
    pub(super) stripes: usize,
    /// How many bytes of the staging buffer are in use.
    pub(super) staged: usize,
}

/// One operation on the proxy FIFO. Offsets count from the start of the block.
#[derive(Clone)]
enum Request {
    Put { to: usize, queue: usize, offset: usize, source: Range<usize> },
    Write { to: usize, queue: usize, offset: usize, value: u64 },
    Flush,
}

impl ChannelWriter {
    /// Puts bytes into the data of `to`, within bounds that the caller has checked.
    pub(super) fn put(
        &mut self,
        communicator: &Communicator,
        to: usize,
        offset: usize,
        bytes: Bytes<'_>,
    ) -> Result<()> {
        let data = self.layout.data.start;
        let source = match bytes {
            Bytes::Own(own) => data + own.start..data + own.end,
            Bytes::Borrowed(bytes) => self.stage(communicator, bytes)?,
        };
        let stripe = if self.layout.queues > 1 { STRIPE } else { source.len().max(1) };
        for at in (0..source.len()).step_by(stripe) {
            self.stripes += 1;
            let (queue, offset) = (self.stripes % self.layout.queues, data + offset + at);
            let source = source.start + at..source.end.min(source.start + at + stripe);
            self.submit(communicator, Request::Put { to, queue, offset, source })?;
        }
        Ok(())
    }

    /// Raises a signal on the member `to`, behind the puts on every queue.
    pub(super) fn signal(
        &self,
        communicator: &Communicator,
        to: usize,
        signal: usize,
        value: u64,
    ) -> Result<()> {
        (0..self.layout.queues).try_for_each(|queue| {
            let offset = self.layout.signal(communicator.rank(), queue, signal);
            self.submit(communicator, Request::Write { to, queue, offset, value })
        })
    }

    /// Waits until every write has completed, which frees the staging buffer.
    pub(super) fn flush(&mut self, communicator: &Communicator) -> Result<()> {
        self.submit(communicator, Request::Flush).map(|()| self.staged = 0)
    }

    /// Copies `bytes` to the staging buffer, and returns where they lie in the block.
    fn stage(&mut self, communicator: &Communicator, bytes: &[u8]) -> Result<Range<usize>> {
        if self.staged + bytes.len() > self.layout.staging.len() {
            self.flush(communicator)?;
        }
        let start = self.layout.staging.start + self.staged;
        assert!(start + bytes.len() <= self.layout.staging.end.min(self.block.len()));
        // SAFETY: the range is in the staging buffer, to which no reference exists, and no write is
        // reading it.
        unsafe { self.block.as_ptr().add(start).copy_from(bytes.as_ptr(), bytes.len()) };
        self.staged += bytes.len();
        Ok(start..start + bytes.len())
    }

    /// Posts a request. Only one that must wait becomes a task, so that it gets the engine's
    /// deadline and sees the group's failure.
    fn submit(&self, communicator: &Communicator, request: Request) -> Result<()> {
        let rma_channel = self.rma.rma_channel();
        if !communicator.is_inherited()
            && rma_channel.proxy_fifo().is_some_and(|fifo| request.try_post(fifo))
        {
            return self.rma.check();
        }
        let task = Box::new(PostToFifo { rma_channel: rma_channel.clone(), request });
        communicator.run(Work { call: self.call, collective: false, task }, self.timeout).result
    }
}

impl Request {
    /// Posts the request if the FIFO has room, or for a flush checks that it is empty. Returns
    /// whether that succeeded.
    fn try_post(&self, fifo: &dyn ProxyFifo) -> bool {
        match self.clone() {
            Self::Put { to, queue, offset, source } => fifo.try_put(to, queue, offset, source),
            Self::Write { to, queue, offset, value } => fifo.try_write(to, queue, offset, value),
            Self::Flush => fifo.is_flushed(),
        }
    }
}

/// A task that retries a request until it succeeds.
struct PostToFifo {
    rma_channel: Arc<dyn RmaChannel>,
    request: Request,
}

// SAFETY: it makes no transfers.
unsafe impl Task for PostToFifo {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let done = self.rma_channel.proxy_fifo().is_some_and(|fifo| self.request.try_post(fifo));
        // Check after the attempt, since a write that failed also counts as flushed.
        self.rma_channel.check().map_err(|error| blame(error, &io.group.members))?;
        if !done {
            io.poll_later();
        }
        Ok(done)
    }

    fn local_cause(&self) -> Option<&'static str> {
        Some("its card has not finished its earlier puts")
    }
}
