//! The counters from which a launch's blocks claim their tiles. A launch leaves its counter at zero.
//!
//! Launches that run at once must not share one. Eager calls are ordered by their streams, unless
//! several threads make them on a per-thread stream. Graphs may be replayed on any stream at any
//! time. So each call takes the next counter of a ring, and captured calls have a ring of their own.

use tenon_transport_core::Result;

use crate::runtime::Event;
use crate::{GpuBuffer, Stream};

/// The counters of each ring.
const RING: usize = 8192;

pub(super) struct Counters {
    rings: GpuBuffer<u64>,
    /// The place in each ring of the next call: eager, and then captured.
    next: [usize; 2],
}

impl Counters {
    pub(super) fn new(stream: &Stream) -> Result<Self> {
        let (rings, cleared) = (stream.zeros(2 * RING)?, Event::new(stream.gpu())?);
        // The first launch may be a graph's, on a stream that does not wait for this one.
        cleared.record(stream).and_then(|()| cleared.synchronize())?;
        Ok(Self { rings, next: [0; 2] })
    }

    /// The address of a counter for a call that is about to be queued on `stream`.
    pub(super) fn take(&mut self, stream: &Stream) -> Result<u64> {
        let ring = usize::from(stream.is_capturing()?);
        let place = self.next[ring];
        self.next[ring] = (place + 1) % RING;
        Ok(self.rings.address() + ((ring * RING + place) * size_of::<u64>()) as u64)
    }
}
