//! The state that all devices of a network share: the clock, and the bytes of every connection.

use std::collections::VecDeque;
use std::io::{IoSlice, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fastrand::Rng;
use tenon_transport_core::{Error, ErrorKind, Memory, PairId, Result};

use super::puts::Puts;
use super::random::{Faults, Path};

/// How many faults of each kind a [`Network`](super::Network) has injected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Injected {
    /// Writes that took less than there was room for.
    pub short_writes: u64,
    /// Reads that gave less than had arrived and would fit.
    pub short_reads: u64,
    /// Reads and writes that could have moved bytes, and moved none.
    pub refusals: u64,
    /// Writes that found the buffer full.
    pub full_buffers: u64,
    /// Pieces lent in place.
    pub loans: u64,
    /// Bytes that were put, and so passed through no stream.
    pub bytes_put: u64,
}

#[derive(Default)]
pub(super) struct State {
    pub seed: u64,
    pub now: Duration,
    pub injected: Injected,
    /// For each device that may be asleep, the socket that wakes it.
    pub wakers: Vec<Option<Arc<UnixStream>>>,
    /// Indexed by address. A dropped pair keeps its entry, so that no address is used twice.
    pub ends: Vec<End>,
    /// Whether devices register memory and put.
    pub puts: bool,
    /// Whether devices register an accelerator's memory too.
    pub reaches_devices: bool,
    /// The registered buffers, indexed by remote key.
    pub buffers: Vec<Weak<Memory>>,
}

/// One side of a connection, and the direction that leads to it.
pub(super) struct End {
    pub device: usize,
    pub id: PairId,
    pub peer: Option<usize>,
    pub closed: bool,
    /// Whether the device's next poll must report it.
    pub ready: bool,
    pub path: Path,
    pub reader: Faults,
    pub writer: Faults,
    pub inbox: VecDeque<u8>,
    /// How much of the inbox may be read.
    pub arrived: usize,
    /// The due time and length of each write in the rest of the inbox.
    pub in_flight: VecDeque<(Duration, usize)>,
    /// Whether the writer has found the inbox full since it was last read.
    pub overflowed: bool,
    pub puts: Puts,
}

impl End {
    /// An unconnected end, whose properties are drawn from `rng`.
    pub(super) fn new(device: usize, id: PairId, rng: &mut Rng) -> Self {
        Self {
            device,
            id,
            peer: None,
            closed: false,
            ready: false,
            path: Path::draw(rng),
            reader: Faults::draw(rng),
            writer: Faults::draw(rng),
            inbox: VecDeque::new(),
            arrived: 0,
            in_flight: VecDeque::new(),
            overflowed: false,
            puts: Puts::default(),
        }
    }

    /// Makes readable the writes that are due. A write that jitter let overtake an earlier one
    /// waits for it, so the stream stays in order.
    pub(super) fn deliver_due(&mut self, now: Duration) {
        while let Some(&(_, len)) = self.in_flight.front().filter(|&&(due, _)| due <= now) {
            self.in_flight.pop_front();
            self.arrived += len;
            self.ready = true;
        }
    }
}

impl State {
    pub(super) fn ends_of(&mut self, device: usize) -> impl Iterator<Item = &mut End> {
        self.ends.iter_mut().filter(move |end| end.device == device && !end.closed)
    }

    /// When the device will next have something to report, if that is known.
    pub(super) fn next_event(&mut self, device: usize) -> Option<Duration> {
        let now = self.now;
        let next = |end: &mut End| match end.ready {
            true => Some(now),
            false => end.in_flight.front().map(|&(due, _)| due.max(now)),
        };
        self.ends_of(device).filter_map(next).min()
    }

    pub(super) fn mark_ready(&mut self, end: usize) {
        self.ends[end].ready = true;
        self.wake(end);
    }

    fn wake(&mut self, end: usize) {
        if let Some(wake_sender) = self.wakers[self.ends[end].device].take() {
            // If the socket is full, the device has a wake-up pending already.
            let _ = (&*wake_sender).write(&[0]);
        }
    }

    /// Makes a call move nothing. The end is marked ready, or nothing would make the caller try
    /// again.
    fn refuse(&mut self, end: usize) -> usize {
        self.injected.refusals += 1;
        self.mark_ready(end);
        0
    }

    pub(super) fn send(&mut self, from: usize, slices: &[IoSlice<'_>]) -> usize {
        let listens = |&to: &usize| self.ends[to].peer == Some(from) && !self.ends[to].closed;
        let wanted: usize = slices.iter().map(|slice| slice.len()).sum();
        let Some(to) = self.ends[from].peer.filter(listens).filter(|_| wanted > 0) else {
            return 0;
        };
        let end = &mut self.ends[to];
        let possible = wanted.min(end.path.capacity - end.inbox.len());
        if possible == 0 {
            end.overflowed = true;
            self.injected.full_buffers += 1;
            return 0;
        }
        let count = end.writer.allow(possible);
        if count == 0 {
            return self.refuse(from);
        }
        self.injected.short_writes += u64::from(count < possible);
        let goal = end.inbox.len() + count;
        for slice in slices {
            end.inbox.extend(&slice[..slice.len().min(goal - end.inbox.len())]);
        }
        end.in_flight.push_back((end.path.transmit(count, self.now, &mut end.writer.rng), count));
        self.wake(to);
        count
    }

    pub(super) fn receive(&mut self, at: usize, into: &mut [u8]) -> Result<usize> {
        let Some(peer) = self.ends[at].peer else { return Ok(0) };
        if self.ends[peer].closed && self.ends[at].inbox.is_empty() {
            return Err(Error::new(ErrorKind::Transport, "the peer closed it"));
        }
        let end = &mut self.ends[at];
        let possible = into.len().min(end.arrived);
        if possible == 0 {
            return Ok(0);
        }
        let count = end.reader.allow(possible);
        if count == 0 {
            return Ok(self.refuse(at));
        }
        self.injected.short_reads += u64::from(count < possible);
        end.inbox.read_exact(&mut into[..count])?;
        end.arrived -= count;
        if std::mem::take(&mut end.overflowed) {
            self.mark_ready(peer);
        }
        Ok(count)
    }
}
