//! The puts and signals of a window that leave by a conduit, and so need no engine on their target.
//!
//! Puts take the lanes in turn, and a signal follows them down every lane. A slice is first copied
//! to the stage, behind the window's data, which is reused whenever all writes have ended.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tenon_transport_core::rma::{ProxyFifo, RmaChannel};
use tenon_transport_core::{Memory, Result};

use super::state::{Bytes, Layout};
use crate::call::Call;
use crate::channel::Communicator;
use crate::outlet::{RmaEndpoint, blame};
use crate::progress::Work;
use crate::task::{Io, Task};

/// With several lanes, a large put changes lane after this many bytes.
const STRIPE: usize = 256 << 10;

pub(super) struct Remote {
    pub(super) outlet: RmaEndpoint,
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
    Put { to: usize, lane: usize, offset: usize, source: Range<usize> },
    Write { to: usize, lane: usize, offset: usize, value: u64 },
    Flush,
}

impl Remote {
    /// Puts bytes into the data of `to`, within bounds that the caller has checked.
    pub(super) fn put(
        &mut self,
        channel: &Communicator,
        to: usize,
        offset: usize,
        bytes: Bytes<'_>,
    ) -> Result<()> {
        let data = self.layout.data.start;
        let source = match bytes {
            Bytes::Own(own) => data + own.start..data + own.end,
            Bytes::Borrowed(bytes) => self.stage(channel, bytes)?,
        };
        let stripe = if self.layout.lanes > 1 { STRIPE } else { source.len().max(1) };
        for at in (0..source.len()).step_by(stripe) {
            self.turn += 1;
            let (lane, offset) = (self.turn % self.layout.lanes, data + offset + at);
            let source = source.start + at..source.end.min(source.start + at + stripe);
            self.submit(channel, Request::Put { to, lane, offset, source })?;
        }
        Ok(())
    }

    pub(super) fn signal(
        &self,
        channel: &Communicator,
        to: usize,
        signal: usize,
        value: u64,
    ) -> Result<()> {
        (0..self.layout.lanes).try_for_each(|lane| {
            let offset = self.layout.signal(channel.rank(), lane, signal);
            self.submit(channel, Request::Write { to, lane, offset, value })
        })
    }

    pub(super) fn flush(&mut self, channel: &Communicator) -> Result<()> {
        self.submit(channel, Request::Flush).map(|()| self.staged = 0)
    }

    fn stage(&mut self, channel: &Communicator, bytes: &[u8]) -> Result<Range<usize>> {
        if self.staged + bytes.len() > self.layout.stage.len() {
            self.flush(channel)?;
        }
        let start = self.layout.stage.start + self.staged;
        assert!(start + bytes.len() <= self.layout.stage.end.min(self.block.len()));
        // SAFETY: the bytes are in the stage, to which nothing refers, and no write is reading them.
        unsafe { self.block.as_ptr().add(start).copy_from(bytes.as_ptr(), bytes.len()) };
        self.staged += bytes.len();
        Ok(start..start + bytes.len())
    }

    /// Only a request that must wait enters the engine, for its deadlines and failures.
    fn submit(&self, channel: &Communicator, request: Request) -> Result<()> {
        let conduit = self.outlet.rma_channel();
        if !channel.is_inherited() && conduit.proxy_fifo().is_some_and(|feed| request.offer(feed)) {
            return self.outlet.check();
        }
        let task = Box::new(Feeding { conduit: conduit.clone(), request });
        channel.run(Work { call: self.call, collective: false, task }, self.timeout).result
    }
}

impl Request {
    fn offer(&self, feed: &dyn ProxyFifo) -> bool {
        match self.clone() {
            Self::Put { to, lane, offset, source } => feed.try_put(to, lane, offset, source),
            Self::Write { to, lane, offset, value } => feed.try_write(to, lane, offset, value),
            Self::Flush => feed.is_flushed(),
        }
    }
}

struct Feeding {
    conduit: Arc<dyn RmaChannel>,
    request: Request,
}

// SAFETY: it makes no transfers.
unsafe impl Task for Feeding {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let done = self.conduit.proxy_fifo().is_some_and(|feed| self.request.offer(feed));
        // Afterwards, since a write that failed has ended too.
        self.conduit.check().map_err(|error| blame(error, &io.context.members))?;
        if !done {
            io.nap();
        }
        Ok(done)
    }

    fn holdup(&self) -> Option<&'static str> {
        Some("its card has not finished its earlier puts")
    }
}
