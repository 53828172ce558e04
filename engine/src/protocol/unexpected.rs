//! The unexpected messages of one peer: those that arrived before a matching receive was posted.
//!
//! Eager payloads lie end to end in one arena, in order of arrival. Credit keeps the live ones
//! under half of it, so sliding them to the front always makes room, and is rarely needed.

use tenon_transport_core::Result;

use super::{CREDIT_BYTES, MatchQueue, Receivable, cost};
use crate::memory::heap;
use crate::wire::{Envelope, GroupId, Header};

/// An eager message or an RTS that has arrived.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    pub(super) header: Header,
    /// Orders arrivals from different peers.
    pub(super) serial: u64,
    /// Where in the arena the payload of an eager message lies; `None` for an RTS.
    pub(super) offset: Option<usize>,
}

/// The queue of unexpected messages, oldest first.
pub(super) struct Unexpected {
    /// Each is numbered with its frame's ordinal on the link.
    arrivals: MatchQueue<Envelope, Arrival>,
    arena: Vec<u8>,
    /// Where the last payload in the arena ends.
    used: usize,
    /// How many of the arrivals are RTS frames.
    pub(super) rts_count: usize,
}

impl Unexpected {
    pub(super) fn new() -> Result<Self> {
        let arena = heap::zeroed(2 * CREDIT_BYTES)?;
        Ok(Self { arrivals: MatchQueue::default(), arena, used: 0, rts_count: 0 })
    }

    /// Returns the offset of room for a payload that the peer had credit for. Any offset stays
    /// valid only until the next call, which may compact the arena.
    pub(super) fn reserve(&mut self, len: usize) -> usize {
        if self.arrivals.len() == self.rts_count {
            self.used = 0;
        } else if self.used + len > self.arena.len() {
            self.used = 0;
            self.arrivals.for_each_in_order(|arrival| {
                if let Some(offset) = &mut arrival.offset {
                    let len = arrival.header.payload as usize;
                    self.arena.copy_within(*offset..*offset + len, self.used);
                    *offset = self.used;
                    self.used += len;
                }
            });
        }
        self.used += len;
        self.used - len
    }

    pub(super) fn bytes(&mut self, offset: usize, len: usize) -> &mut [u8] {
        &mut self.arena[offset..][..len]
    }

    pub(super) fn push(&mut self, ordinal: u64, arrival: Arrival) {
        self.rts_count += usize::from(arrival.offset.is_none());
        self.arrivals.push(arrival.header.envelope(), ordinal, arrival);
    }

    pub(super) fn headers(&self) -> impl Iterator<Item = &Header> {
        self.arrivals.iter().map(|arrival| &arrival.header)
    }

    /// The ordinal and the header of each RTS.
    pub(super) fn requests(&self) -> impl Iterator<Item = (u64, Header)> {
        let requests = self.arrivals.numbered().filter(|(_, arrival)| arrival.offset.is_none());
        requests.map(|(ordinal, arrival)| (ordinal, arrival.header))
    }

    pub(super) fn oldest(&self, envelope: Envelope) -> Option<(u64, &Header)> {
        self.arrivals.first(envelope).map(|arrival| (arrival.serial, &arrival.header))
    }

    /// Removes the oldest arrival with `envelope`. Its payload stays where it is until the next
    /// [`reserve`](Self::reserve).
    #[inline]
    pub(super) fn take(&mut self, envelope: Envelope) -> Option<Arrival> {
        let arrival = self.arrivals.take(envelope)?;
        match arrival.offset {
            None => self.rts_count -= 1,
            // Reusing the end of the arena spares passing traffic from moving old messages.
            Some(offset) if offset + arrival.header.payload as usize == self.used => {
                self.used = offset
            }
            Some(_) => {}
        }
        Some(arrival)
    }

    /// Drops the arrival with that envelope and ordinal, if it is here and is an RTS.
    pub(super) fn withdraw(&mut self, envelope: Envelope, ordinal: u64) {
        if self.arrivals.get(envelope, ordinal).is_some_and(|arrival| arrival.offset.is_none()) {
            self.arrivals.remove(envelope, ordinal);
            self.rts_count -= 1;
        }
    }

    /// Drops a group's arrivals that are not in `receivable`, and returns the credit that they
    /// held.
    pub(super) fn forget(&mut self, group: GroupId, receivable: Receivable) -> usize {
        let mut credit = 0;
        self.arrivals.retain(|_, arrival| {
            let is_kept = receivable.includes(arrival.header.is_collective());
            match (arrival.header.group == group && !is_kept, arrival.offset) {
                (false, _) => return true,
                (true, Some(_)) => credit += cost(arrival.header.payload as usize),
                (true, None) => self.rts_count -= 1,
            }
            false
        });
        credit
    }
}
