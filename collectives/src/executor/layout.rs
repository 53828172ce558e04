//! Cuts a call into segments, and finds the bytes of each block in each.
//!
//! Where all elements are treated alike, a segment is a run of the buffer, divided evenly into the
//! plan's blocks. Where there is a block for each rank, a segment is the same run of every block.
//! Every rank computes the same segments. All figures are in bytes.

use tenon_engine::SLOT_BYTES;

use super::Span;
use crate::plan::{Algorithm, Area, Collective, Demand, Partials, Plan, Range};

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

/// One of the caller's buffers.
#[derive(Default)]
pub(crate) struct Side {
    pub(crate) span: Span,
    /// Where each block starts, and where the last ends. Empty if all blocks have one size.
    pub(crate) offsets: Vec<usize>,
    /// The offset that the buffer starts at: not zero if it holds only this rank's block.
    pub(crate) origin: usize,
}

#[derive(Default)]
pub(crate) struct Layout {
    input: Side,
    output: Side,
    /// The size of the whole buffer if it is striped, and otherwise of its largest block.
    len: usize,
    /// How many blocks a run of the buffer is divided into; zero where each rank has a block.
    stripes: usize,
    piece: usize,
    /// Stripes start at multiples of this.
    unit: usize,
    pub(crate) segments: usize,
}

/// Where one segment lies.
#[derive(Clone, Copy, Default)]
pub(crate) struct Segment {
    start: usize,
    len: usize,
    /// The size of its largest block, and of a cell in scratch or on the board.
    pub(crate) cell: usize,
}

/// Whether a plan sends runs of the ranks' blocks, which lie end to end only while they are whole.
#[inline]
pub(crate) fn is_never_cut(collective: Collective, algorithm: Algorithm) -> bool {
    (collective, algorithm) == (Collective::AllGather, Algorithm::RecursiveDoubling)
}

/// How many segments a call of even blocks has by default.
pub(crate) fn segments(demand: &Demand, algorithm: Algorithm, plan: &Plan) -> usize {
    let blocks = if demand.collective.has_block_per_rank() { plan.blocks.max(1) } else { 1 };
    let mut layout = Layout { len: demand.bytes / blocks, ..Layout::default() };
    layout.cut(demand, algorithm, plan, None);
    layout.segments
}

impl Layout {
    #[inline]
    pub(crate) fn new(input: Side, output: Side, len: usize) -> Self {
        Self { input, output, len, ..Self::default() }
    }

    /// Moves the layout onto other buffers of the same sizes.
    #[inline]
    pub(crate) fn rebase(&mut self, input: Span, output: Span) {
        (self.input.span, self.output.span) = (input, output);
    }

    #[inline]
    pub(crate) fn output_len(&self) -> usize {
        self.output.span.len()
    }

    /// Chooses the segments.
    #[inline]
    pub(crate) fn cut(
        &mut self,
        demand: &Demand,
        algorithm: Algorithm,
        plan: &Plan,
        piece: Option<usize>,
    ) {
        let element = demand.element_size.max(1);
        self.stripes = if demand.collective.has_block_per_rank() { 0 } else { plan.blocks };
        self.unit = if element.is_power_of_two() { element.max(CACHE_LINE) } else { element };
        // In an uneven all-to-all no rank knows the others' counts.
        let whole = (demand.collective == Collective::AllToAll && demand.uneven)
            || is_never_cut(demand.collective, algorithm);
        let most = match plan.board {
            0 if demand.partials != Partials::Native => piece.unwrap_or_else(|| {
                (2 * SEGMENT / plan.blocks).clamp(SMALLEST_PIECE, WIDENED_PIECE)
            }),
            0 => piece.unwrap_or_else(|| PIECE.min(SMALLEST_PIECE.max(SEGMENT / plan.blocks))),
            1 => piece.unwrap_or(SLOT_BYTES).min(SLOT_BYTES),
            cells => piece.unwrap_or(SLOT_BYTES).min(SLOT_BYTES / cells),
        };
        (self.piece, self.segments) = if whole || self.len <= most {
            (self.len, 1)
        } else {
            let unit = if most >= self.unit { self.unit } else { element };
            let piece = (most / unit).max(1) * unit;
            (piece, self.len.div_ceil(piece * self.stripes.max(1)))
        };
    }

    #[inline]
    pub(crate) fn segment(&self, index: usize) -> Segment {
        let most = self.piece * self.stripes.max(1);
        let (start, len) = (index * most, most.min(self.len - index * most));
        let cell = match self.stripes {
            0 | 1 => len,
            stripes => len.div_ceil(stripes).next_multiple_of(self.unit).min(self.piece),
        };
        Segment { start, len, cell }
    }

    /// Where a range's blocks would start in a buffer of all blocks, and their size.
    #[inline(always)]
    fn extent(&self, side: &Side, segment: &Segment, range: &Range) -> (usize, usize) {
        let (first, last) = (range.block, range.block + range.len);
        if self.stripes > 0 {
            let start = (first * segment.cell).min(segment.len);
            (segment.start + start, (last * segment.cell).min(segment.len) - start)
        } else if side.offsets.is_empty() {
            (first * self.len + segment.start, range.len * segment.len)
        } else {
            let end = side.offsets[last];
            let start = end.min(side.offsets[first] + segment.start);
            (start, segment.len.min(end - start))
        }
    }

    /// The bytes of `range`. `cells` gives an area that is not the caller's.
    #[inline(always)]
    pub(crate) fn locate(
        &self,
        segment: &Segment,
        range: &Range,
        cells: impl FnOnce(Area) -> Span,
    ) -> Span {
        let side = if range.area == Area::Input { &self.input } else { &self.output };
        let (offset, len) = self.extent(side, segment, range);
        match range.area {
            Area::Input | Area::Output => side.span.part(offset - side.origin, len),
            area => cells(area).part(range.cell * segment.cell, len * range.form.width()),
        }
    }
}
