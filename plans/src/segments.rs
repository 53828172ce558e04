//! Cuts a call into segments, each of which runs the plan once. Every rank computes the same cut.
//!
//! A collective such as allreduce is *striped*: a segment is a contiguous part of the buffer,
//! divided evenly into the plan's blocks. In a collective with a block for each rank, such as
//! all-gather, a segment takes the same range of bytes from every rank's block.

use crate::{Algorithm, Collective, Partials, Plan, SHARED_SLOT_BYTES, Workload};

/// The default size of one block of one segment, and so of most messages.
const BLOCK_BYTES: usize = 512 << 10;
/// With many blocks, each shrinks to keep a segment to this size, which bounds scratch memory.
const SEGMENT_BYTES: usize = 2 << 20;
/// Blocks do not shrink below this size, however many there are.
const MIN_BLOCK_BYTES: usize = 16 << 10;
/// The default size of a block in a plan that widens. Such a plan keeps whole blocks in scratch, so
/// they are smaller. They are still above the size that TCP sends eagerly, which costs a copy
/// whenever a message arrives early. Its segments may be twice as large, so that this holds on up
/// to 15 ranks.
const WIDENED_BLOCK_BYTES: usize = 272 << 10;
const CACHE_LINE: usize = 64;

/// How one call is cut into segments.
#[derive(Clone, Copy, Debug)]
pub struct Segmentation {
    /// How many blocks a striped segment is divided into. Zero if each rank has its own block.
    pub stripes: usize,
    /// Stripes start at multiples of this many bytes.
    pub unit: usize,
    /// The most bytes in one block of one segment.
    pub block_bytes: usize,
    /// The number of segments.
    pub segments: usize,
}

impl Segmentation {
    /// Cuts `len` bytes: the whole buffer if it is striped, and otherwise its largest block.
    /// `block_bytes` is the `segment_size` setting, if the user gave one.
    #[inline]
    pub fn new(
        workload: &Workload,
        algorithm: Algorithm,
        plan: &Plan,
        len: usize,
        block_bytes: Option<usize>,
    ) -> Self {
        let element = workload.element_size.max(1);
        let stripes = if workload.collective.has_block_per_rank() { 0 } else { plan.blocks };
        let unit = if element.is_power_of_two() { element.max(CACHE_LINE) } else { element };
        // In an uneven all-to-all no rank knows the others' counts.
        let whole = (workload.collective == Collective::AllToAll && workload.uneven)
            || is_never_cut(workload.collective, algorithm);
        let most = match plan.shared_cells {
            0 if workload.partials != Partials::Native => block_bytes.unwrap_or_else(|| {
                (2 * SEGMENT_BYTES / plan.blocks).clamp(MIN_BLOCK_BYTES, WIDENED_BLOCK_BYTES)
            }),
            0 => block_bytes.unwrap_or_else(|| {
                BLOCK_BYTES.min(MIN_BLOCK_BYTES.max(SEGMENT_BYTES / plan.blocks))
            }),
            1 => block_bytes.unwrap_or(SHARED_SLOT_BYTES).min(SHARED_SLOT_BYTES),
            cells => block_bytes.unwrap_or(SHARED_SLOT_BYTES).min(SHARED_SLOT_BYTES / cells),
        };
        let (block_bytes, segments) = if whole || len <= most {
            (len, 1)
        } else {
            let unit = if most >= unit { unit } else { element };
            let block_bytes = (most / unit).max(1) * unit;
            (block_bytes, len.div_ceil(block_bytes * stripes.max(1)))
        };
        Self { stripes, unit, block_bytes, segments }
    }
}

impl Plan {
    /// How many segments a call of even blocks is cut into, with the default `segment_size`.
    pub fn segments(&self, workload: &Workload, algorithm: Algorithm) -> usize {
        let blocks = if workload.collective.has_block_per_rank() { self.blocks.max(1) } else { 1 };
        Segmentation::new(workload, algorithm, self, workload.bytes / blocks, None).segments
    }
}

/// Whether the call must run as one segment. Such a plan sends several ranks' blocks in one
/// message, and they are contiguous only while they are whole.
#[inline]
pub(crate) fn is_never_cut(collective: Collective, algorithm: Algorithm) -> bool {
    (collective, algorithm) == (Collective::AllGather, Algorithm::RecursiveDoubling)
}
