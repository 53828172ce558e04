//! Running totals of a device's work. They show what a call costs in requests, copies and
//! registrations, on any card and without timing it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The totals of one device, over all its pairs.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    /// Work requests posted to the send queues of connections.
    pub requests: Counter,
    /// The requests that asked for a completion.
    pub signalled: Counter,
    /// The requests that carried their bytes inline.
    pub inlined: Counter,
    /// The calls that posted requests, each of which rings the card's doorbell once.
    pub doorbells: Counter,
    /// Bytes that the CPU copied into a ring, to send them.
    pub copied_in: Counter,
    /// Bytes that the CPU copied out of a ring. Those that a reduction read in place do not count.
    pub copied_out: Counter,
    /// Memory regions registered.
    pub registrations: Counter,
}

/// A total that only grows.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// The total so far.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Adds to the total. Callers hold the lock of the device's connections, so a load and a store
    /// are enough.
    #[inline]
    pub(crate) fn add(&self, count: usize) {
        self.0.store(self.get() + count as u64, Relaxed);
    }
}
