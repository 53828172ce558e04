//! Cuts a call into segments, and finds the bytes of each block in each.
//!
//! Where all elements are treated alike, a segment is a run of the buffer, divided evenly into the
//! plan's blocks. Where there is a block for each rank, a segment is the same run of every block.
//! Every rank computes the same segments. All figures are in bytes.

use tenon_plans::{Algorithm, Area, Plan, Range, Segmentation, Workload};

use super::Span;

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
        workload: &Workload,
        algorithm: Algorithm,
        plan: &Plan,
        piece: Option<usize>,
    ) {
        let Segmentation { stripes, unit, piece, segments } =
            Segmentation::new(workload, algorithm, plan, self.len, piece);
        (self.stripes, self.unit, self.piece, self.segments) = (stripes, unit, piece, segments);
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
