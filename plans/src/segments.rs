//! Cuts a call into segments, each of which runs the plan once. Every rank computes the same cut.
//!
//! Where all elements are treated alike, a segment is a run of the buffer, divided evenly into the
//! plan's blocks. Where there is a block for each rank, a segment is the same run of every block.

use crate::{Algorithm, Collective, Partials, Plan, SHARED_SLOT_BYTES, Workload};

/// The default size of one block of one segment, and so of most messages.
const PIECE: usize = 512 << 10;
/// With many blocks, pieces shrink to keep a segment to this, which bounds scratch memory ...
const SEGMENT: usize = 2 << 20;
/// ... but not below this.
const SMALLEST_PIECE: usize = 16 << 10;
/// A plan that widens keeps whole pieces in scratch, so they are smaller, but still too large for
/// TCP to send eagerly, which costs a copy whenever one arrives early. Its segments may be twice as
/// large, so that this holds on up to 15 ranks.
const WIDENED_PIECE: usize = 272 << 10;
const CACHE_LINE: usize = 64;

/// How one call is cut into segments.
#[derive(Clone, Copy, Debug)]
pub struct Segmentation {
    /// How many blocks a run of the buffer is divided into; zero where each rank has a block.
    pub stripes: usize,
    /// Stripes start at multiples of this many bytes.
    pub unit: usize,
    /// The most bytes in one block of one segment.
    pub piece: usize,
    /// The number of segments.
    pub segments: usize,
}

impl Segmentation {
    /// Cuts `len` bytes: the whole buffer if it is striped, and otherwise its largest block. `piece`
    /// is the `segment_size` setting, if the user gave one.
    #[inline]
    pub fn new(
        workload: &Workload,
        algorithm: Algorithm,
        plan: &Plan,
        len: usize,
        piece: Option<usize>,
    ) -> Self {
        let element = workload.element_size.max(1);
        let stripes = if workload.collective.has_block_per_rank() { 0 } else { plan.blocks };
        let unit = if element.is_power_of_two() { element.max(CACHE_LINE) } else { element };
        // In an uneven all-to-all no rank knows the others' counts.
        let whole = (workload.collective == Collective::AllToAll && workload.uneven)
            || is_never_cut(workload.collective, algorithm);
        let most = match plan.shared_cells {
            0 if workload.partials != Partials::Native => piece.unwrap_or_else(|| {
                (2 * SEGMENT / plan.blocks).clamp(SMALLEST_PIECE, WIDENED_PIECE)
            }),
            0 => piece.unwrap_or_else(|| PIECE.min(SMALLEST_PIECE.max(SEGMENT / plan.blocks))),
            1 => piece.unwrap_or(SHARED_SLOT_BYTES).min(SHARED_SLOT_BYTES),
            cells => piece.unwrap_or(SHARED_SLOT_BYTES).min(SHARED_SLOT_BYTES / cells),
        };
        let (piece, segments) = if whole || len <= most {
            (len, 1)
        } else {
            let unit = if most >= unit { unit } else { element };
            let piece = (most / unit).max(1) * unit;
            (piece, len.div_ceil(piece * stripes.max(1)))
        };
        Self { stripes, unit, piece, segments }
    }
}

impl Plan {
    /// How many segments a call of even blocks is cut into, with the default `segment_size`.
    pub fn segments(&self, workload: &Workload, algorithm: Algorithm) -> usize {
        let blocks = if workload.collective.has_block_per_rank() { self.blocks.max(1) } else { 1 };
        Segmentation::new(workload, algorithm, self, workload.bytes / blocks, None).segments
    }
}

/// Whether a plan sends runs of the ranks' blocks, which lie end to end only while they are whole.
#[inline]
pub(crate) fn is_never_cut(collective: Collective, algorithm: Algorithm) -> bool {
    (collective, algorithm) == (Collective::AllGather, Algorithm::RecursiveDoubling)
}
