//! The size of the rings through which collectives and messages pass, and how a call is cut to fit
//! them. Every rank works these out alike. `kernels/collective.cuh` explains the terms.

// These mirror `collective.cuh`.
const SLOTS: usize = 2;
const HEADER_BYTES: usize = 128;
const SIGNALS: usize = 2;

/// The bytes that a group's incoming rings should take. Slots shrink to keep to this, and then
/// workers become fewer.
const BUDGET: usize = 32 << 20;
const SLOT_BYTES: [usize; 2] = [32 << 10, 128 << 10];
/// The most workers that move a collective's data, and a message's. NCCL needs as many blocks to
/// fill NVLink.
const COLLECTIVE_WORKERS: usize = 32;
const MESSAGE_WORKERS: usize = 16;
/// A slice is not made smaller than this just to give more workers a share.
const GRAIN: usize = 4 << 10;

/// One set of rings in a channel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rings {
    /// The workers that move data.
    pub(super) workers: usize,
    /// 1 if a worker before those compares neighbours' calls, and otherwise 0.
    pub(super) checkers: usize,
    peers: usize,
    pub(super) slot_bytes: usize,
    /// The most bytes of one block in a slice.
    widest: usize,
}

impl Rings {
    /// For the collectives of `ranks` ranks. `segment_size` is that setting.
    pub(super) fn for_collectives(ranks: usize, segment_size: Option<usize>) -> Self {
        let peers = (ranks - 1).max(1);
        let each = BUDGET / (peers * SLOTS);
        let slot_bytes =
            (1 << (each / COLLECTIVE_WORKERS).max(1).ilog2()).clamp(SLOT_BYTES[0], SLOT_BYTES[1]);
        let workers = (each / slot_bytes).clamp(1, COLLECTIVE_WORKERS);
        Self::new(workers, 1, peers, slot_bytes, segment_size)
    }

    /// For the messages between two ranks.
    pub(super) fn for_messages(segment_size: Option<usize>) -> Self {
        Self::new(MESSAGE_WORKERS, 0, 1, SLOT_BYTES[1], segment_size)
    }

    fn new(
        workers: usize,
        checkers: usize,
        peers: usize,
        slot_bytes: usize,
        segment_size: Option<usize>,
    ) -> Self {
        let widest = segment_size.map_or(slot_bytes, |size| size.clamp(1, slot_bytes));
        Self { workers, checkers, peers, slot_bytes, widest: widest.next_multiple_of(16) }
    }

    pub(super) fn all_workers(&self) -> usize {
        self.checkers + self.workers
    }

    /// The size of the incoming rings. Their outgoing copies follow, and are as large.
    pub(super) fn incoming_bytes(&self) -> usize {
        self.all_workers() * self.peers * SLOTS * (HEADER_BYTES + self.slot_bytes)
    }

    pub(super) fn signals(&self) -> usize {
        self.all_workers() * SIGNALS
    }

    /// The most bytes of one block in a slice. With `widens`, a slot must hold twice that.
    pub(super) fn widest(&self, widens: bool) -> usize {
        self.widest.min(self.slot_bytes / if widens { 2 } else { 1 })
    }

    /// The width of the slices that share `bytes` of each block among the workers.
    pub(super) fn width(&self, bytes: usize, widens: bool) -> usize {
        bytes.div_ceil(self.workers).max(1).next_multiple_of(GRAIN).min(self.widest(widens))
    }

    /// The workers of a call of so many `slices`, the checker included.
    pub(super) fn workers_for(&self, slices: usize) -> usize {
        self.checkers + slices.clamp(1, self.workers)
    }
}
