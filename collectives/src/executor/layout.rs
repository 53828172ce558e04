//! Finds the bytes that a plan's range names, in a given segment of a call.
//!
//! [`Segmentation`] decides how the call is cut. In a *striped* call, such as an allreduce, a
//! segment is a contiguous part of the buffer, divided evenly into the plan's blocks. Otherwise
//! each rank has a block, and a segment takes the same range of bytes from every block. All figures
//! are in bytes.

use tenon_plans::{Algorithm, Area, Plan, Range, Segmentation, Workload};

use super::Span;
use crate::device::Blocks;

/// One of the caller's buffers.
#[derive(Default)]
pub(crate) struct Side {
    pub(crate) span: Span,
    /// Where each block starts, and where the last ends. Empty if all blocks have one size.
    pub(crate) offsets: Vec<usize>,
    /// Where the buffer would start within a buffer of all blocks. It is zero unless the buffer
    /// holds only this rank's block.
    pub(crate) origin: usize,
}

/// A call's buffers, and how they are cut into segments.
#[derive(Default)]
pub(crate) struct Layout {
    input: Side,
    output: Side,
    /// The size of the whole buffer if it is striped, and otherwise of its largest block.
    len: usize,
    /// How many blocks a run of the buffer is divided into; zero where each rank has a block.
    stripes: usize,
    /// The most bytes in one block of one segment.
    block_bytes: usize,
    /// Stripes start at multiples of this.
    unit: usize,
    pub(crate) segments: usize,
}

/// Where one segment lies.
#[derive(Clone, Copy, Default)]
pub(crate) struct Segment {
    start: usize,
    len: usize,
    /// The size of its largest block, and so of a cell in private or shared scratch.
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
        block_bytes: Option<usize>,
    ) -> Segmentation {
        let cut @ Segmentation { stripes, unit, block_bytes, segments } =
            Segmentation::new(workload, algorithm, plan, self.len, block_bytes);
        (self.stripes, self.unit, self.block_bytes, self.segments) =
            (stripes, unit, block_bytes, segments);
        cut
    }

    /// The size that was cut, and the input and the output, which are a GPU's.
    pub(crate) fn into_blocks(self) -> (usize, Blocks, Blocks) {
        let blocks = |Side { span, offsets, origin }| Blocks {
            address: span.address().wrapping_sub(origin as u64),
            offsets,
        };
        (self.len, blocks(self.input), blocks(self.output))
    }

    #[inline]
    pub(crate) fn segment(&self, index: usize) -> Segment {
        let most = self.block_bytes * self.stripes.max(1);
        let (start, len) = (index * most, most.min(self.len - index * most));
        let cell = match self.stripes {
            0 | 1 => len,
            stripes => len.div_ceil(stripes).next_multiple_of(self.unit).min(self.block_bytes),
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

    /// The bytes of `range`. For a range in private or shared scratch, `cells` gives that whole
    /// area.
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
