//! The engine's handle on a connection.
//!
//! A call that could move nothing drains the completion queues first, since the engine may wait on
//! one pair without polling the device.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use tenon_transport_core::{Buffer, Lend, Memory, Pair, PairId, Put, Result};
use tenon_verbs::{Nic, RemoteBuffer};

use crate::address::decode_remote_key;
use crate::buffer;
use crate::connection::{Connection, Token};
use crate::counters::Counters;
use crate::flow::{Cargo, Flow};
use crate::hub::{Hub, Shared};

pub(crate) struct IbverbsPair {
    hub: Shared,
    token: Token,
    nic: Arc<Nic>,
    counters: Arc<Counters>,
    /// Starts with the connection's inbox.
    inbox: Memory,
    /// The counts of [`Put`], as last returned.
    released: u64,
    landed: u64,
}

impl IbverbsPair {
    pub(crate) fn new(
        shared: &Shared,
        nic: &Arc<Nic>,
        counters: &Arc<Counters>,
        id: PairId,
    ) -> Result<Self> {
        let mut hub = shared.lock()?;
        let token = hub.add(id)?;
        let inbox = hub.connection(token).memory().clone();
        let (nic, counters) = (nic.clone(), counters.clone());
        Ok(Self { hub: shared.clone(), token, nic, counters, inbox, released: 0, landed: 0 })
    }

    /// The next unread bytes. A failure shows only once all that came before it has been read.
    #[inline]
    fn unread(&self, hub: &mut Hub) -> Result<&[u8]> {
        let connection = hub.refresh(self.token, |it| !it.flow().readable().is_empty());
        let range = connection.flow().readable();
        if range.is_empty() {
            connection.check()?;
        }
        // SAFETY: the range lies in the inbox, and completions have shown that it is written. The
        // peer may write there again only once it is consumed, which ends the borrow.
        Ok(unsafe { std::slice::from_raw_parts(self.inbox.as_ptr().add(range.start), range.len()) })
    }

    fn send_from(
        &self,
        source: &dyn Buffer,
        range: Range<usize>,
        place: Option<(RemoteBuffer, usize)>,
    ) -> Result<usize> {
        if range.is_empty() {
            return Ok(0);
        }
        let source = buffer::region(source, &range, self.nic.domain())?;
        let cargo = if place.is_some() { Cargo::Put } else { Cargo::Borrowed };
        self.hub
            .lock()?
            .refresh(self.token, |it| it.has_room(cargo))
            .send_from(source, range, place)
    }
}

impl Pair for IbverbsPair {
    fn address(&self) -> Vec<u8> {
        let address = self.hub.lock().map(|mut hub| hub.connection(self.token).address().encode());
        address.unwrap_or_default()
    }

    fn connect(&mut self, remote: &[u8]) -> Result<()> {
        self.hub.lock()?.connect(self.token, remote)
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        self.hub.lock()?.refresh(self.token, |it| it.has_room(Cargo::Copied)).send(bytes)
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        let mut hub = self.hub.lock()?;
        let unread = self.unread(&mut hub)?;
        let count = unread.len().min(into.len());
        into[..count].copy_from_slice(&unread[..count]);
        self.counters.copied_out.add(count);
        hub.connection(self.token).consume(count);
        Ok(count)
    }

    fn lender(&mut self) -> Option<&mut dyn Lend> {
        Some(self)
    }

    fn putter(&mut self) -> Option<&mut dyn Put> {
        Some(self)
    }
}

impl Lend for IbverbsPair {
    fn peek(&mut self) -> Result<&[u8]> {
        self.unread(&mut *self.hub.lock()?)
    }

    fn consume(&mut self, count: usize) {
        if let Ok(mut hub) = self.hub.lock() {
            hub.connection(self.token).consume(count);
        }
    }
}

// SAFETY: both counts grow only by completions, which a reliable queue pair delivers in order, and
// every write has its own on the side where it lands. A put is checked against its target's bounds.
// Dropping the pair destroys the queue pair, through which alone either side's writes pass.
unsafe impl Put for IbverbsPair {
    fn try_send_from(&mut self, source: &dyn Buffer, range: Range<usize>) -> Result<usize> {
        self.send_from(source, range, None)
    }

    fn try_put(
        &mut self,
        source: &dyn Buffer,
        range: Range<usize>,
        remote_key: &[u8],
        offset: usize,
    ) -> Result<usize> {
        let target = decode_remote_key(remote_key, offset, range.len())?;
        self.send_from(source, range, Some((target, offset)))
    }

    fn released(&mut self) -> Result<u64> {
        tally(self.hub.lock()?.refresh(self.token, |_| false), Flow::released, &mut self.released)
    }

    fn landed(&mut self) -> Result<u64> {
        tally(self.hub.lock()?.refresh(self.token, |_| false), Flow::landed, &mut self.landed)
    }
}

/// Reads a count. As in the stream, a failure shows only once all that came before it has.
fn tally(connection: &Connection, count: fn(&Flow) -> u64, last: &mut u64) -> Result<u64> {
    let count = count(connection.flow());
    if std::mem::replace(last, count) == count {
        connection.check()?;
    }
    Ok(count)
}

impl Drop for IbverbsPair {
    fn drop(&mut self) {
        if let Ok(mut hub) = self.hub.lock() {
            hub.remove(self.token);
        }
    }
}
