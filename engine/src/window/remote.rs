//! The puts and signals of a window that leave by a conduit, and so need no engine on their target.
//!
//! Puts take the lanes in turn, and a signal follows them down every lane. A slice is first copied
//! to the stage, behind the window's data, which is reused whenever all writes have ended.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tenon_transport_core::rma::{ProxyFifo, RmaChannel};
use tenon_transport_core::{Memory, Result};

use crate::communicator::{Communicator, RmaEndpoint};
use crate::rma::{Bytes, Layout, blame};
use crate::task::{Io, Task, Work};
use crate::wire::Call;

/// With several lanes, a large put changes lane after this many bytes.
const STRIPE: usize = 256 << 10;

pub(super) struct Remote {
    pub(super) rma: RmaEndpoint,
    pub(super) block: Memory,
    pub(super) layout: Layout,
    pub(super) call: Call,
    pub(super) timeout: Duration,
    /// The puts so far.
    pub(super) turn: usize,
    /// The bytes of the stage that are in use.
    pub(super) staged: usize,
}

/// Offsets are the block's.
#[derive(Clone)]
enum Request {
    Put { to: usize, queue: usize, offset: usize, source: Range<usize> },
    Write { to: usize, queue: usize, offset: usize, value: u64 },
    Flush,
}

impl Remote {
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
            self.turn += 1;
            let (queue, offset) = (self.turn % self.layout.queues, data + offset + at);
            let source = source.start + at..source.end.min(source.start + at + stripe);
            self.submit(communicator, Request::Put { to, queue, offset, source })?;
        }
        Ok(())
    }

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

    pub(super) fn flush(&mut self, communicator: &Communicator) -> Result<()> {
        self.submit(communicator, Request::Flush).map(|()| self.staged = 0)
    }

    fn stage(&mut self, communicator: &Communicator, bytes: &[u8]) -> Result<Range<usize>> {
        if self.staged + bytes.len() > self.layout.stage.len() {
            self.flush(communicator)?;
        }
        let start = self.layout.stage.start + self.staged;
        assert!(start + bytes.len() <= self.layout.stage.end.min(self.block.len()));
        // SAFETY: the bytes are in the stage, to which nothing refers, and no write is reading them.
        unsafe { self.block.as_ptr().add(start).copy_from(bytes.as_ptr(), bytes.len()) };
        self.staged += bytes.len();
        Ok(start..start + bytes.len())
    }

    /// Only a request that must wait enters the engine, for its deadlines and failures.
    fn submit(&self, communicator: &Communicator, request: Request) -> Result<()> {
        let rma_channel = self.rma.rma_channel();
        if !communicator.is_inherited()
            && rma_channel.proxy_fifo().is_some_and(|fifo| request.offer(fifo))
        {
            return self.rma.check();
        }
        let task = Box::new(PostToFifo { rma_channel: rma_channel.clone(), request });
        communicator.run(Work { call: self.call, collective: false, task }, self.timeout).result
    }
}

impl Request {
    fn offer(&self, fifo: &dyn ProxyFifo) -> bool {
        match self.clone() {
            Self::Put { to, queue, offset, source } => fifo.try_put(to, queue, offset, source),
            Self::Write { to, queue, offset, value } => fifo.try_write(to, queue, offset, value),
            Self::Flush => fifo.is_flushed(),
        }
    }
}

struct PostToFifo {
    rma_channel: Arc<dyn RmaChannel>,
    request: Request,
}

// SAFETY: it makes no transfers.
unsafe impl Task for PostToFifo {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let done = self.rma_channel.proxy_fifo().is_some_and(|fifo| self.request.offer(fifo));
        // Afterwards, since a write that failed has ended too.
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
