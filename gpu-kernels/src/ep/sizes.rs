//! The sizes of an exchange's slots and scratch memory on a GPU. In throughput mode they are the
//! host's. A low-latency dispatch has the chunks and workspaces of `kernels/ep_ll.cuh`.

use tenon_ep::Mode;
use tenon_ep::backend::ExchangePlan;
use tenon_ep::layout::{ChunkHeader, LINE, Pick, TokenFormat};
use tenon_transport_core::Result;

use super::step::{BlockScratch, Destination, RecordHead, RecordRow, Target};
use crate::invalid;

/// `BATCH` of `ep_ll.cuh`.
pub(super) const BATCH: usize = 8;
/// The bytes that a lane moves at a time.
pub(super) const PIECE: usize = 16;
/// The most blocks of a kernel whose workspaces are in device memory.
pub(super) const SPILLED_BLOCKS: usize = 16;
/// The shared memory that a block may have on every supported GPU, and the most that one takes.
pub(super) const LEAST_SHARED_BYTES: usize = 64 << 10;
const MOST_SHARED_BYTES: usize = 96 << 10;

/// All are in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// In a dispatch, the start of the records in their chunk.
    pub(super) records_at: usize,
    /// In a dispatch, the start of a token in its record.
    pub(super) token_at: usize,
    pub(super) slot: usize,
    /// The rings, and then as much again to stage chunks in.
    pub(super) window: usize,
    /// What a low-latency call keeps between its two kernels.
    pub(super) kept: usize,
    /// One block's workspace in a low-latency dispatch.
    pub(super) workspace: usize,
    /// The shared memory that a block may take.
    shared_limit: usize,
}

impl Sizes {
    /// Fails if `plan` is too large for the kernels. The GPU gives a block up to `shared_bytes`.
    pub(super) fn new(plan: &ExchangePlan, shared_bytes: usize) -> Result<Self> {
        let (layout, ranks, header) = (plan.layout, plan.paths.size(), size_of::<ChunkHeader>());
        let (picks, counts) = (layout.chunk * layout.top_k, ranks * plan.counts_stride);
        let mut sizes = Self {
            records_at: header,
            token_at: layout.token_at,
            slot: layout.slot(),
            window: plan.window_bytes,
            kept: 0,
            workspace: 0,
            shared_limit: shared_bytes.min(MOST_SHARED_BYTES),
        };
        if plan.mode == Mode::LowLatency {
            let row_counts = (plan.counts_stride - 1) * size_of::<u32>();
            let routing = size_of::<RecordHead>() + layout.top_k * size_of::<RecordRow>();
            sizes.records_at = header + row_counts.next_multiple_of(LINE);
            sizes.token_at = routing.next_multiple_of(LINE);
            let record = sizes.record(layout.plain).max(sizes.record(layout.fp8));
            sizes.slot = layout.slot().max(sizes.records_at + layout.chunk * record);
            sizes.window = (plan.window_bytes / layout.slot()).saturating_mul(sizes.slot);
            sizes.kept = sizes.slot;
            let tables = BATCH * layout.top_k * size_of::<Target>()
                + ranks * size_of::<Destination>()
                + picks * size_of::<Pick>()
                + (picks + 3 * counts + ranks) * size_of::<u32>();
            sizes.workspace = tables.next_multiple_of(LINE);
        }

        // Kernels count all of these in 32 bits. Warps of 32 lanes cut a row into the most parts.
        let parts = (ranks * layout.chunk).saturating_mul(layout.plain.values.div_ceil(32 * PIECE));
        if [parts, counts, sizes.slot / LINE, plan.max_rows].iter().any(|&n| n > i32::MAX as usize)
        {
            return Err(invalid(
                "that is too many tokens for a GPU; lower `max_tokens` or `chunk`",
            ));
        }
        Ok(sizes)
    }

    /// A record of a dispatch.
    pub(super) fn record(&self, format: TokenFormat) -> usize {
        self.token_at + format.len.next_multiple_of(LINE)
    }

    /// Whether the workspaces are too large for shared memory, and so are in device memory.
    pub(super) fn spills(&self) -> bool {
        size_of::<BlockScratch>() + self.workspace > self.shared_limit
    }

    /// The device memory for workspaces.
    pub(super) fn spilled(&self) -> usize {
        if self.spills() { SPILLED_BLOCKS * self.workspace } else { 0 }
    }

    /// The shared memory of a block that has a workspace.
    pub(super) fn shared(&self) -> usize {
        size_of::<BlockScratch>() + if self.spills() { 0 } else { self.workspace }
    }
}
