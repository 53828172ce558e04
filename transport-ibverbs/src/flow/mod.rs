//! The bookkeeping of one connection, with no I/O: who may write what, and when to say so.
//!
//! Every message is an RDMA write with an immediate. It takes a slot of this side's send queue and
//! a receive of the other side's, and the stream's bytes take room in the other side's ring too.
//! Each immediate gives back all the receives and room that its sender owes. A side with nothing to
//! send gives them back in an empty write, once they come to a quarter of the whole.
//!
//! That write needs a receive itself, so the last one is kept for a write that gives receives back.
//! Whoever spends it thus enables the other side to answer, and the two cannot both run dry.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;

use tenon_transport_core::{Error, ErrorKind, Result};

/// The bytes of a ring.
pub(crate) const RING: usize = 1 << 20;
/// The receives that each side keeps posted.
pub(crate) const RECEIVES: u32 = 256;
/// The slots of the send queue.
pub(crate) const SENDS: u32 = 256;
/// Spent receives are posted again this many at a time.
pub(crate) const REFILL: u32 = 16;
/// Slots are freed by asking for a completion once in this many requests.
const SIGNAL_EVERY: u32 = 32;
/// The most bytes of puts under way, which is what the stream may have to wait behind.
const PUT_WINDOW: u64 = 4 << 20;

// The immediate: a flag for a put, then the receives given back, then the bytes of ring.
const PUT: u32 = 1 << 31;
const BYTE_BITS: u32 = 21;
const _: () = assert!(RING < 1 << BYTE_BITS && RECEIVES < PUT >> BYTE_BITS);

/// Where a write's bytes come from and go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cargo {
    /// From the connection's own copy into the ring.
    Copied,
    /// From a caller's buffer into the ring.
    Borrowed,
    /// From a caller's buffer into one of the other side's.
    Put,
}

/// A write that has been paid for, and must now be posted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    /// Where in the ring it goes, unless it is a put.
    pub offset: usize,
    pub len: usize,
    pub immediate: u32,
    pub signalled: bool,
}

/// What the completion of a signalled request frees.
struct Mark {
    slots: u32,
    released: u64,
}

pub(crate) struct Flow {
    // Sending.
    slots: u32,
    unsignalled: u32,
    marks: VecDeque<Mark>,
    credits: u32,
    room: usize,
    tail: usize,
    borrowed: u64,
    released: u64,
    // Receiving.
    head: usize,
    unread: usize,
    landed: u64,
    spent_receives: u32,
    owed_receives: u32,
    owed_bytes: usize,
}

impl Flow {
    pub(crate) fn new() -> Self {
        Self {
            slots: SENDS,
            unsignalled: 0,
            marks: VecDeque::with_capacity(SENDS as usize),
            credits: RECEIVES,
            room: RING,
            tail: 0,
            borrowed: 0,
            released: 0,
            head: 0,
            unread: 0,
            landed: 0,
            spent_receives: 0,
            owed_receives: 0,
            owed_bytes: 0,
        }
    }

    /// The most bytes that the next write may carry.
    #[inline]
    pub(crate) fn allowance(&self, cargo: Cargo) -> usize {
        match cargo {
            _ if self.slots == 0 || self.credits < 2 => 0,
            Cargo::Put => PUT_WINDOW.saturating_sub(self.borrowed - self.released) as usize,
            Cargo::Copied | Cargo::Borrowed => self.room.min(RING - self.tail),
        }
    }

    /// Pays for a write of as much of `wanted` as is allowed, if any is.
    #[inline]
    pub(crate) fn write(&mut self, cargo: Cargo, wanted: usize) -> Option<Ticket> {
        let len = wanted.min(self.allowance(cargo));
        (len > 0).then(|| self.spend(cargo, len))
    }

    /// Pays for an empty write, if enough is owed to call for one and it may be sent.
    #[inline]
    pub(crate) fn update(&mut self) -> Option<Ticket> {
        let due = (self.owed_receives >= RECEIVES / 4 && self.credits >= 1)
            || (self.owed_bytes >= RING / 4 && self.credits >= 2);
        (due && self.slots > 0).then(|| self.spend(Cargo::Copied, 0))
    }

    /// Pays for the empty write that opens a connection.
    pub(crate) fn greet(&mut self) -> Ticket {
        self.spend(Cargo::Copied, 0)
    }

    #[inline]
    fn spend(&mut self, cargo: Cargo, len: usize) -> Ticket {
        debug_assert!(self.slots > 0, "the send queue would overflow");
        debug_assert!(self.credits > 0, "the peer would have no receive");
        self.slots -= 1;
        self.credits -= 1;
        self.unsignalled += 1;

        let offset = self.tail;
        let mut immediate = self.owed_receives << BYTE_BITS | self.owed_bytes as u32;
        (self.owed_receives, self.owed_bytes) = (0, 0);
        if cargo == Cargo::Put {
            immediate |= PUT;
        } else {
            (self.tail, self.room) = ((self.tail + len) % RING, self.room - len);
        }
        // A caller waits to have its buffer back, and no later request is sure to come.
        let borrows = cargo != Cargo::Copied;
        self.borrowed += if borrows { len as u64 } else { 0 };
        let signalled = borrows || self.unsignalled == SIGNAL_EVERY;
        if signalled {
            let slots = std::mem::take(&mut self.unsignalled);
            self.marks.push_back(Mark { slots, released: self.borrowed });
        }
        Ticket { offset, len, immediate, signalled }
    }

    /// The oldest signalled request has completed, and with it all those before.
    pub(crate) fn completed(&mut self) {
        debug_assert!(!self.marks.is_empty(), "a completion that nobody asked for");
        if let Some(Mark { slots, released }) = self.marks.pop_front() {
            (self.slots, self.released) = (self.slots + slots, released);
        }
    }

    /// A write of `len` bytes has arrived.
    #[inline]
    pub(crate) fn arrived(&mut self, immediate: u32, len: usize) -> Result<()> {
        let receives = (immediate & !PUT) >> BYTE_BITS;
        let bytes = (immediate % (1 << BYTE_BITS)) as usize;
        let streamed = if immediate & PUT == 0 { len } else { 0 };
        let tail = (self.head + self.unread) % RING;
        let fault = if self.credits + receives > RECEIVES || self.room + bytes > RING {
            "gave back more credit than it had been given"
        } else if self.spent_receives + self.owed_receives == RECEIVES {
            "wrote with no credit"
        } else if streamed > (RING - self.unread - self.owed_bytes).min(RING - tail) {
            "wrote past its room in the ring"
        } else {
            self.credits += receives;
            self.room += bytes;
            self.unread += streamed;
            self.landed += (len - streamed) as u64;
            self.spent_receives += 1;
            return Ok(());
        };
        Err(Error::new(ErrorKind::Protocol, format!("the peer {fault}")))
    }

    /// Whether [`REFILL`] receives must be posted now, before any other write.
    #[inline]
    pub(crate) fn refill(&mut self) -> bool {
        let due = self.spent_receives >= REFILL;
        if due {
            self.spent_receives -= REFILL;
            self.owed_receives += REFILL;
        }
        due
    }

    /// Where in the ring the next unread bytes lie. It is at most a quarter of the ring, so that
    /// the other side refills one part while this one reads another.
    #[inline]
    pub(crate) fn readable(&self) -> Range<usize> {
        self.head..self.head + self.unread.min(RING - self.head).min(RING / 4)
    }

    /// Frees the first `count` of the readable bytes.
    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        let count = count.min(self.readable().len());
        self.head = (self.head + count) % RING;
        self.unread -= count;
        self.owed_bytes += count;
    }

    /// The bytes of callers' buffers that the card has finished with.
    pub(crate) fn released(&self) -> u64 {
        self.released
    }

    /// The bytes that the other side has put.
    pub(crate) fn landed(&self) -> u64 {
        self.landed
    }
}
