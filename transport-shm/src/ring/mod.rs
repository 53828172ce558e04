//! A ring of bytes with one producer and one consumer, and their protocol for sleeping.
//!
//! The bytes from `head` up to `tail` belong to the consumer, and the rest to the producer. Each
//! side keeps a private copy of its own cursor and validates the other's, so no value that a peer
//! stores can make it access memory outside the ring.
//!
//! A side that is about to sleep sets its `asleep` flag and then reads the other's cursor. A side
//! that moves its cursor then reads the other's flag. Both have a full fence in between, so at
//! least one sees the other's store, and no wake-up is lost.
//!
//! `tests/models.rs` compiles this file with loom's atomics, and checks both protocols.

mod mapped;

use std::io::IoSlice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;
use tenon_transport_core::{Error, ErrorKind, Result};

pub(crate) use self::mapped::SharedRing;
use crate::atomic::{AtomicU64, fence};

/// A ring's shared state. All zeroes is an empty ring.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Cursors {
    tail: CachePadded<AtomicU64>,
    head: CachePadded<AtomicU64>,
    consumer_asleep: CachePadded<AtomicU64>,
    producer_asleep: CachePadded<AtomicU64>,
    /// For the consumer's watcher: the last `tail` at which the consumer found nothing.
    empty_at: CachePadded<AtomicU64>,
    /// For the producer's watcher: one more than the `head` at which the producer found no room, or
    /// zero if it is not blocked.
    blocked_at: CachePadded<AtomicU64>,
}

/// The memory of a ring: a shared mapping, or loom's cells in the models.
pub(crate) trait Storage: Clone {
    /// A power of two.
    const CAPACITY: usize;
    /// Each side publishes its cursor after this many bytes, so that both can work at once.
    const STRIDE: usize;

    fn cursors(&self) -> &Cursors;

    /// # Safety
    /// The bytes must lie within the capacity, and belong to the caller.
    unsafe fn write(&self, offset: usize, bytes: &[u8]);

    /// # Safety
    /// The bytes must lie within the capacity, and belong to the caller while the result lives.
    unsafe fn read(&self, offset: usize, len: usize) -> &[u8];
}

/// Makes one side's ends of two rings.
///
/// # Safety
/// `outgoing` must be new and get no other producer, and `incoming` no other consumer.
pub(crate) unsafe fn ends<S: Storage>(
    outgoing: S,
    incoming: S,
) -> (Producer<S>, Consumer<S>, Watcher<S>) {
    let producer = Producer { ring: outgoing.clone(), tail: 0, head: 0, blocked: false };
    let consumer = Consumer { ring: incoming.clone(), head: 0, published: 0, tail: 0 };
    (producer, consumer, Watcher { outgoing, incoming })
}

/// Stores a cursor, and calls `wake` if the other side has gone to sleep.
#[inline]
fn publish(cursor: &AtomicU64, value: u64, asleep: &AtomicU64, wake: &mut impl FnMut()) {
    cursor.store(value, Release);
    fence(SeqCst);
    if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
        wake();
    }
}

/// The number of bytes between two cursors. Fails if that exceeds the capacity, which only a faulty
/// peer can cause.
#[inline]
fn distance<S: Storage>(head: u64, tail: u64) -> Result<usize> {
    let used = usize::try_from(tail.wrapping_sub(head)).ok().filter(|&used| used <= S::CAPACITY);
    used.ok_or_else(|| Error::new(ErrorKind::Protocol, "the peer has corrupted the ring"))
}

pub(crate) struct Producer<S> {
    ring: S,
    tail: u64,
    /// The consumer's cursor when last read.
    head: u64,
    blocked: bool,
}

impl<S: Storage> Producer<S> {
    /// Writes as much as fits, and returns how much that was.
    pub(crate) fn write(
        &mut self,
        slices: &[IoSlice<'_>],
        mut wake: impl FnMut(),
    ) -> Result<usize> {
        let cursors = self.ring.cursors();
        let wanted: usize = slices.iter().map(|slice| slice.len()).sum();
        let mut room = S::CAPACITY - distance::<S>(self.head, self.tail)?;
        if room < wanted {
            self.head = cursors.head.load(Acquire);
            room = S::CAPACITY - distance::<S>(self.head, self.tail)?;
        }
        if std::mem::replace(&mut self.blocked, room < wanted) || self.blocked {
            cursors.blocked_at.store(if self.blocked { self.head + 1 } else { 0 }, Relaxed);
        }
        let (mut written, mut unpublished) = (0, 0);
        for slice in slices {
            let mut rest = &slice[..slice.len().min(room - written)];
            while !rest.is_empty() {
                let offset = self.tail as usize % S::CAPACITY;
                let piece;
                (piece, rest) = rest.split_at(rest.len().min(S::CAPACITY - offset).min(S::STRIDE));
                // SAFETY: the piece ends within the capacity, and within the room up to `head`.
                unsafe { self.ring.write(offset, piece) };
                self.tail += piece.len() as u64;
                written += piece.len();
                unpublished += piece.len();
                if unpublished >= S::STRIDE {
                    publish(&cursors.tail, self.tail, &cursors.consumer_asleep, &mut wake);
                    unpublished = 0;
                }
            }
        }
        if unpublished > 0 {
            publish(&cursors.tail, self.tail, &cursors.consumer_asleep, &mut wake);
        }
        Ok(written)
    }
}

pub(crate) struct Consumer<S> {
    ring: S,
    head: u64,
    published: u64,
    /// The producer's cursor when last read.
    tail: u64,
}

impl<S: Storage> Consumer<S> {
    /// The next bytes, up to the end of the ring or a stride.
    pub(crate) fn peek(&mut self) -> Result<&[u8]> {
        if self.head == self.tail {
            let cursors = self.ring.cursors();
            let tail = cursors.tail.load(Acquire);
            if distance::<S>(self.head, tail)? == 0 {
                cursors.empty_at.store(tail, Relaxed);
            }
            self.tail = tail;
        }
        let offset = self.head as usize % S::CAPACITY;
        let len = ((self.tail - self.head) as usize).min(S::CAPACITY - offset).min(S::STRIDE);
        // SAFETY: the bytes end within the capacity and before `tail`, and only `consume`, which
        // needs the borrow to have ended, hands them back.
        Ok(unsafe { self.ring.read(offset, len) })
    }

    /// Frees `count` bytes. The producer is told only once a whole stride is free. That cannot
    /// block it for ever: if it finds the ring full, more than a stride is still waiting to be
    /// consumed.
    pub(crate) fn consume(&mut self, count: usize, mut wake: impl FnMut()) {
        self.head = self.tail.min(self.head.saturating_add(count as u64));
        if self.head - self.published >= S::STRIDE as u64 {
            let cursors = self.ring.cursors();
            publish(&cursors.head, self.head, &cursors.producer_asleep, &mut wake);
            self.published = self.head;
        }
    }
}

/// Watches one side's two rings on behalf of its device.
pub(crate) struct Watcher<S> {
    outgoing: S,
    incoming: S,
}

impl<S: Storage> Watcher<S> {
    /// Whether bytes have arrived since the consumer last found none, or room has been freed since
    /// the producer last found none.
    #[inline]
    pub(crate) fn can_move(&self) -> bool {
        let (outgoing, incoming) = (self.outgoing.cursors(), self.incoming.cursors());
        let blocked_at = outgoing.blocked_at.load(Relaxed).checked_sub(1);
        incoming.tail.load(Relaxed) != incoming.empty_at.load(Relaxed)
            || blocked_at.is_some_and(|head| outgoing.head.load(Relaxed) != head)
    }

    /// Asks the other side to wake this one, and returns whether it is safe to sleep.
    pub(crate) fn prepare_sleep(&self) -> bool {
        let (outgoing, incoming) = (self.outgoing.cursors(), self.incoming.cursors());
        incoming.consumer_asleep.store(1, Relaxed);
        outgoing.producer_asleep.store(outgoing.blocked_at.load(Relaxed), Relaxed);
        fence(SeqCst);
        !self.can_move()
    }

    /// Withdraws the request to be woken.
    pub(crate) fn finish_sleep(&self) {
        self.incoming.cursors().consumer_asleep.store(0, Relaxed);
        self.outgoing.cursors().producer_asleep.store(0, Relaxed);
    }
}
