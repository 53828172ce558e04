//! Credit-based flow control for one connection, with no I/O.
//!
//! Every message is an RDMA write with an immediate. It uses a slot of this side's send queue and
//! one of the peer's posted receives. Bytes of the stream also use room in the peer's ring. The
//! immediate of each write returns, as credits, all the receives and ring bytes that its sender has
//! freed. A side with nothing to send returns them in an empty write, once they come to a quarter
//! of the total.
//!
//! That empty write uses a receive itself, so a side spends its last credit only on a write that
//! returns receives. The peer can then always answer, and the two cannot both run out.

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
/// One request in this many is signalled. Its completion frees the slots of all those before it.
const SIGNAL_EVERY: u32 = 32;
/// The most bytes of puts in flight. It bounds how long a write to the stream can be queued behind
/// them.
const PUT_WINDOW: u64 = 4 << 20;

// From its top bit down, the immediate holds a flag that marks a put, the receives returned, and
// the ring bytes returned.
const PUT: u32 = 1 << 31;
const BYTE_BITS: u32 = 21;
const _: () = assert!(RING < 1 << BYTE_BITS && RECEIVES < PUT >> BYTE_BITS);

/// Where a write's bytes come from and go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteKind {
    /// From this side's send ring into the peer's receive ring.
    Copied,
    /// From a caller's registered buffer into the peer's receive ring.
    Borrowed,
    /// From a caller's registered buffer into one of the peer's.
    Put,
}

/// A write whose slot, credit and room have been reserved, and which must now be posted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reservation {
    /// Where in the ring it goes, unless it is a put.
    pub offset: usize,
    pub len: usize,
    pub immediate: u32,
    pub signalled: bool,
}

/// What the completion of a signalled request frees.
struct Signalled {
    slots: u32,
    released: u64,
}

pub(crate) struct Flow {
    /// The free slots of the send queue.
    slots: u32,
    /// The requests since the last signalled one.
    unsignalled: u32,
    /// The signalled requests that have not completed, oldest first.
    in_flight: VecDeque<Signalled>,
    /// The peer's posted receives that this side may still use.
    credits: u32,
    /// The free bytes of the peer's ring.
    room: usize,
    /// Where in the peer's ring the next write goes.
    tail: usize,
    /// The total bytes posted from callers' buffers.
    borrowed: u64,
    /// How many of those bytes have completed.
    released: u64,

    /// Where in this side's ring the unread bytes start.
    head: usize,
    unread: usize,
    /// The total bytes that the peer has put.
    landed: u64,
    /// The receives that the peer has used, and that have not been posted again.
    spent_receives: u32,
    /// The receives that have been posted again, and not yet returned to the peer as credits.
    owed_receives: u32,
    /// The bytes that have been read, and not yet returned to the peer as room.
    owed_bytes: usize,
}

impl Flow {
    pub(crate) fn new() -> Self {
        Self {
            slots: SENDS,
            unsignalled: 0,
            in_flight: VecDeque::with_capacity(SENDS as usize),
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

    /// The most bytes that the next write of this kind may carry.
    #[inline]
    pub(crate) fn allowance(&self, kind: WriteKind) -> usize {
        match kind {
            _ if self.slots == 0 || self.credits < 2 => 0,
            WriteKind::Put => PUT_WINDOW.saturating_sub(self.borrowed - self.released) as usize,
            WriteKind::Copied | WriteKind::Borrowed => self.room.min(RING - self.tail),
        }
    }

    /// Reserves a write of up to `wanted` bytes. `None` if not one byte can be written now.
    #[inline]
    pub(crate) fn write(&mut self, kind: WriteKind, wanted: usize) -> Option<Reservation> {
        let len = wanted.min(self.allowance(kind));
        (len > 0).then(|| self.reserve(kind, len))
    }

    /// Reserves an empty write that returns credits, if enough are owed and it can be sent now.
    #[inline]
    pub(crate) fn update(&mut self) -> Option<Reservation> {
        let due = (self.owed_receives >= RECEIVES / 4 && self.credits >= 1)
            || (self.owed_bytes >= RING / 4 && self.credits >= 2);
        (due && self.slots > 0).then(|| self.reserve(WriteKind::Copied, 0))
    }

    /// Reserves the empty write that ends the handshake.
    pub(crate) fn reserve_first(&mut self) -> Reservation {
        self.reserve(WriteKind::Copied, 0)
    }

    #[inline]
    fn reserve(&mut self, kind: WriteKind, len: usize) -> Reservation {
        debug_assert!(self.slots > 0, "the send queue would overflow");
        debug_assert!(self.credits > 0, "the peer would have no receive");
        self.slots -= 1;
        self.credits -= 1;
        self.unsignalled += 1;

        let offset = self.tail;
        let mut immediate = self.owed_receives << BYTE_BITS | self.owed_bytes as u32;
        (self.owed_receives, self.owed_bytes) = (0, 0);
        if kind == WriteKind::Put {
            immediate |= PUT;
        } else {
            (self.tail, self.room) = ((self.tail + len) % RING, self.room - len);
        }
        // A write from a caller's buffer is always signalled: the caller waits to have the buffer
        // back, and there may be no later request whose completion would cover this one.
        let borrows = kind != WriteKind::Copied;
        self.borrowed += if borrows { len as u64 } else { 0 };
        let signalled = borrows || self.unsignalled == SIGNAL_EVERY;
        if signalled {
            let slots = std::mem::take(&mut self.unsignalled);
            self.in_flight.push_back(Signalled { slots, released: self.borrowed });
        }
        Reservation { offset, len, immediate, signalled }
    }

    /// Notes that the oldest signalled request has completed, and with it all those before it.
    pub(crate) fn completed(&mut self) {
        debug_assert!(!self.in_flight.is_empty(), "a completion that nobody asked for");
        if let Some(Signalled { slots, released }) = self.in_flight.pop_front() {
            (self.slots, self.released) = (self.slots + slots, released);
        }
    }

    /// Notes that a write of `len` bytes has arrived. Fails if the peer has broken the rules of
    /// flow control.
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

    /// Whether the caller must post [`REFILL`] receives now. It must do so before its next write,
    /// which returns their credits to the peer.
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
