//! What a device has done, for tests that assert on costs rather than on times.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The totals of one device, over all its pairs.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    /// Work requests posted to the send queues of connections.
    pub requests: Counter,
    /// Those that asked for a completion.
    pub signalled: Counter,
    /// Those that carried their bytes inline.
    pub inlined: Counter,
    /// The calls that posted them.
    pub doorbells: Counter,
    /// Bytes that the CPU copied to send them.
    pub copied_in: Counter,
    /// Bytes that the CPU copied out of a ring. Those that were lent do not count.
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

    /// Writers hold the device's lock, so this needs no atomic addition.
    #[inline]
    pub(crate) fn add(&self, count: usize) {
        self.0.store(self.get() + count as u64, Relaxed);
    }
}
