//! The host's executor: runs a plan on every segment of a call.
//!
//! A few segments are active at once, each with its own scratch, so that one can be on the wire
//! while another is reduced. Segments start and retire in order.
//!
//! The `unsafe` blocks rely on *the executor's invariants*:
//!
//! - The caller's buffers stay valid for as long as the task is in the engine.
//! - Active segments cover disjoint bytes.
//! - No plan writes its input or a peer's slot, writes a range that overlaps another in use, or
//!   reads a peer's slot before its signal. [`check`](tenon_plans::check()) verifies this.

use std::cell::Cell;
use std::sync::Arc;

use tenon_cpu_kernels::copy;
use tenon_cpu_kernels::rows::copy_past_cache;
use tenon_engine::{Io, Task};
use tenon_plans::{
    Area, Collective, MAX_MERGE_OPERANDS, MAX_PIPELINE_DEPTH, Plan, PlanSpec, Range, SEGMENT_SHIFT,
    Step,
};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::layout::Segment;
use super::slot_writer::SlotWriter;
use super::{Layout, Span};
use crate::reduction::Kernel;

/// About as much output as one rank's share of the caches can keep until its call ends. The start
/// of a larger one is evicted before anyone reads it, so that is written past the caches.
const CACHEABLE_BYTES: usize = 8 << 20;

/// The most segments that one call of `advance` retires before it yields to other tasks.
const SEGMENTS_PER_ADVANCE: usize = 16;

/// A segment that has started and not yet retired.
#[derive(Default)]
struct ActiveSegment {
    index: usize,
    segment: Segment,
    /// The next step to start.
    next: Cell<usize>,
    /// How many of its sends and receives are incomplete.
    in_flight: Cell<usize>,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[allow(dead_code, reason = "used through spans")] [u8; 64]);

/// The engine's task for one collective call. A group reuses it from call to call.
pub(crate) struct Run {
    pub(crate) plan_spec: PlanSpec,
    pub(crate) plan: Arc<Plan>,
    pub(crate) layout: Layout,
    pub(crate) kernel: Kernel,
    ranks: usize,
    active_segments: [ActiveSegment; MAX_PIPELINE_DEPTH],
    started: usize,
    retired: usize,
    /// Each segment takes one round of shared scratch. This is the first, once they are claimed.
    first_round: Option<u64>,
    /// The memory of `scratch`. It is kept from call to call, so that a warm call allocates
    /// nothing.
    storage: Vec<CacheLine>,
    scratch: Span,
    /// The bytes of `scratch` that each active segment has.
    scratch_stride: usize,
    slot_writer: SlotWriter,
}

impl Run {
    pub(crate) fn new(plan_spec: PlanSpec, plan: Arc<Plan>, ranks: usize) -> Self {
        let (layout, kernel, active_segments, storage, scratch) = Default::default();
        let (started, retired, first_round, scratch_stride) = (0, 0, None, 0);
        Self {
            plan_spec,
            plan,
            layout,
            kernel,
            ranks,
            active_segments,
            started,
            retired,
            first_round,
            storage,
            scratch,
            scratch_stride,
            slot_writer: SlotWriter::default(),
        }
    }

    /// Gets ready to run, once the plan and the layout are set.
    #[inline]
    pub(crate) fn rewind(&mut self) -> Result<()> {
        (self.started, self.retired, self.first_round) = (0, 0, None);
        if self.plan.scratch > 0 {
            let lines =
                (self.plan.scratch * self.layout.segment(0).cell).div_ceil(size_of::<CacheLine>());
            let needed = lines * self.layout.segments.min(self.plan.pipeline_depth);
            if self.storage.len() < needed {
                self.grow(needed)?;
            }
            self.scratch_stride = lines * size_of::<CacheLine>();
            self.scratch =
                Span::new(self.storage.as_mut_ptr().cast(), needed * size_of::<CacheLine>());
        }
        Ok(())
    }

    #[cold]
    fn grow(&mut self, lines: usize) -> Result<()> {
        (self.storage, self.scratch) = Default::default();
        self.storage.try_reserve_exact(lines).map_err(|_| {
            let bytes = lines.saturating_mul(size_of::<CacheLine>());
            let message = format!(
                "cannot allocate {bytes} bytes of scratch memory; free some, or lower `segment_size`"
            );
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        self.storage.resize(lines, CacheLine([0; 64]));
        Ok(())
    }

    /// The bytes of a range that is not in shared scratch.
    #[inline(always)]
    fn local(&self, active: &ActiveSegment, range: &Range) -> Span {
        self.layout.locate(&active.segment, range, |_| self.scratch_of(active))
    }

    #[inline]
    fn scratch_of(&self, active: &ActiveSegment) -> Span {
        self.scratch.part(
            (active.index & (self.plan.pipeline_depth - 1)) * self.scratch_stride,
            self.scratch_stride,
        )
    }

    #[inline]
    fn round(&self, active: &ActiveSegment) -> u64 {
        self.first_round.unwrap_or(0) + active.index as u64
    }

    /// The bytes of a range in any area, shared scratch included.
    #[inline(always)]
    fn anywhere(&self, active: &ActiveSegment, range: &Range, io: &Io<'_>) -> Span {
        self.layout.locate(&active.segment, range, |area| match area {
            Area::Shared(rank) => {
                let len = self.plan.shared_cells * active.segment.cell;
                io.slot(rank, self.round(active), len)
                    .map_or(Span::default(), |start| Span::new(start, len))
            }
            _ => self.scratch_of(active),
        })
    }

    /// Starts the steps of one segment until one must wait.
    #[inline]
    fn step(&self, active: &ActiveSegment, io: &mut Io<'_>) -> Result<()> {
        while let Some(step) = self.plan.steps.get(active.next.get()) {
            let transfer =
                active.next.get() * MAX_PIPELINE_DEPTH + active.index % MAX_PIPELINE_DEPTH;
            let tag = |nth: usize| (active.index as u64) << SEGMENT_SHIFT | nth as u64;
            match *step {
                Step::Send { peer, nth, ref from } => {
                    io.send(transfer, peer, tag(nth), self.local(active, from).len())?;
                    active.in_flight.update(|count| count + 1);
                }
                Step::Recv { peer, nth, ref into }
                | Step::RecvReduce { peer, nth, ref into, .. } => {
                    io.recv(transfer, Some(peer), tag(nth), self.local(active, into).len())?;
                    active.in_flight.update(|count| count + 1);
                }
                Step::Join if active.in_flight.get() > 0 => break,
                Step::Join => {}
                Step::Signal { phase } => io.shared_scratch().signal(self.round(active), phase)?,
                Step::Wait { peer, phase } => {
                    if !io.shared_scratch().arrived(peer, self.round(active), phase)? {
                        break;
                    }
                }
                _ => self.compute(active, step, io),
            }
            active.next.update(|next| next + 1);
        }
        Ok(())
    }

    /// Runs a step that only copies or reduces.
    #[inline]
    fn compute(&self, active: &ActiveSegment, step: &Step, io: &mut Io<'_>) {
        let count = |io: &mut Io<'_>, range: &Range, len| {
            if let Area::Shared(rank) = range.area {
                io.shared_scratch().count(rank, len);
            }
        };
        match step {
            Step::Copy { from, into } => {
                let (source, target) =
                    (self.anywhere(active, from, io), self.anywhere(active, into, io));
                // SAFETY: the executor's invariants.
                let (target, source) = unsafe { (target.write(), source.read()) };
                match into.area {
                    Area::Shared(_) => self.slot_writer.copy_to_slot(target, source),
                    Area::Output if self.output_is_cold() => copy_past_cache(target, source),
                    _ => copy(target, source),
                }
                count(io, from, source.len());
            }
            Step::Reduce { from, with, into } => {
                // SAFETY: the executor's invariants.
                self.reduce(active, with, into, 0, unsafe { self.local(active, from).read() });
            }
            Step::Finish(range) => {
                if let Some(reducer) = self.kernel.pairwise() {
                    // SAFETY: the executor's invariants.
                    reducer.finish(unsafe { self.local(active, range).write() }, self.ranks);
                }
            }
            Step::Fold { operands, into } => {
                let operand = |index: usize| {
                    let range = &operands[index];
                    // SAFETY: the executor's invariants; an operand that is the target is not
                    // borrowed.
                    (range != into).then(|| unsafe { self.anywhere(active, range, io).read() })
                };
                let target = self.local(active, into);
                // SAFETY: the executor's invariants.
                self.kernel.fold(unsafe { target.write() }, operands.len(), operand);
                operands.iter().for_each(|range| count(io, range, target.len()));
            }
            Step::Merge { operands, into } => self.merge(active, operands, into),
            _ => {}
        }
    }

    // Not inlined, which keeps it out of the way of the plans that do not widen.
    #[inline(never)]
    fn merge(&self, active: &ActiveSegment, operands: &[Range], into: &Range) {
        let Some(reducer) = self.kernel.pairwise() else { return };
        let mut found = [(None, into.form); MAX_MERGE_OPERANDS];
        for (found, range) in found.iter_mut().zip(operands) {
            // SAFETY: the executor's invariants; an operand that is the target is not borrowed.
            let bytes =
                (!range.coincides(into)).then(|| unsafe { self.local(active, range).read() });
            *found = (bytes, range.form);
        }
        // SAFETY: the executor's invariants.
        let target = unsafe { self.local(active, into).write() };
        reducer.merge((target, into.form), &found[..operands.len()], self.ranks);
    }

    /// Whether to write the output with non-temporal stores: it is too large for the caches, and
    /// the plan does not read it first.
    #[inline]
    fn output_is_cold(&self) -> bool {
        let PlanSpec { collective, in_place, .. } = self.plan_spec;
        self.layout.output_len() > CACHEABLE_BYTES
            && !(in_place && (collective.reduces() || collective == Collective::AllToAll))
    }

    /// Reduces `chunk` with the bytes of `with` at `offset`, into the same bytes of `into`.
    #[inline]
    fn reduce(
        &self,
        active: &ActiveSegment,
        with: &Range,
        into: &Range,
        offset: usize,
        chunk: &[u8],
    ) {
        let Some(reducer) = self.kernel.pairwise() else { return };
        let part = |range| self.local(active, range).part(offset, chunk.len());
        // SAFETY: the executor's invariants; `with` is borrowed only where it is not `into`.
        unsafe {
            if with == into {
                reducer.accumulate(part(into).write(), chunk);
            } else {
                reducer.combine(part(into).write(), part(with).read(), chunk);
            }
        }
    }

    /// The segment and the step that [`step`](Self::step) encoded in the number of a transfer.
    #[inline]
    fn transfer(&self, transfer: usize) -> (&ActiveSegment, &Step) {
        (
            &self.active_segments[transfer % MAX_PIPELINE_DEPTH],
            &self.plan.steps[transfer / MAX_PIPELINE_DEPTH],
        )
    }

    /// Starts the next segment, if there is one and there is room for it.
    #[inline]
    fn start_segment(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let index = self.started;
        if index == self.layout.segments || index == self.retired + self.plan.pipeline_depth {
            return Ok(false);
        }
        self.active_segments[index % MAX_PIPELINE_DEPTH] = ActiveSegment {
            index,
            segment: self.layout.segment(index),
            ..ActiveSegment::default()
        };
        let active = &self.active_segments[index % MAX_PIPELINE_DEPTH];
        if self.plan.shared_cells > 0 && !io.shared_scratch().acquire(self.round(active))? {
            return Ok(false);
        }
        self.step(active, io)?;
        self.started += 1;
        Ok(true)
    }

    /// Continues the active segments, and returns whether one retired.
    #[inline]
    fn resume_segments(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let oldest = self.retired;
        for index in oldest..self.started {
            let active = &self.active_segments[index % MAX_PIPELINE_DEPTH];
            self.step(active, io)?;
            if index == self.retired && active.next.get() == self.plan.steps.len() {
                self.retired += 1;
                if self.plan.shared_cells > 0 {
                    io.shared_scratch().retire()?;
                }
            }
        }
        Ok(self.retired > oldest)
    }
}

// SAFETY: a step's range is fixed while it is in flight, and the invariants keep other steps off it.
unsafe impl Task for Run {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        if self.plan.shared_cells > 0 && self.started == 0 {
            let rounds = self.layout.segments as u64;
            let first = *self.first_round.get_or_insert_with(|| io.shared_scratch().claim(rounds));
            if !io.shared_scratch().enter(first)? {
                return Ok(false);
            }
        }
        let turn_ends = self.retired + SEGMENTS_PER_ADVANCE;
        while self.start_segment(io)? | self.resume_segments(io)? {
            if self.retired == self.layout.segments {
                return Ok(true);
            }
            if self.retired >= turn_ends {
                io.yield_now();
            }
            if self.retired >= turn_ends || self.started == self.layout.segments {
                break;
            }
        }
        Ok(false)
    }

    fn is_brief(&self) -> bool {
        self.plan.shared_cells > 0 && self.layout.segments == 1
    }

    fn source(&self, transfer: usize) -> &[u8] {
        match self.transfer(transfer) {
            // SAFETY: the executor's invariants.
            (active, Step::Send { from, .. }) => unsafe { self.local(active, from).read() },
            _ => &[],
        }
    }

    fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        match self.transfer(transfer) {
            // SAFETY: the executor's invariants.
            (active, Step::Recv { into, .. }) => Some(unsafe { self.local(active, into).write() }),
            _ => None,
        }
    }

    fn absorb(&mut self, transfer: usize, offset: usize, chunk: &[u8]) {
        if let (active, Step::RecvReduce { with, into, .. }) = self.transfer(transfer) {
            self.reduce(active, with, into, offset, chunk);
        }
    }

    fn completed(&mut self, transfer: usize, _: usize, _: usize) {
        self.active_segments[transfer % MAX_PIPELINE_DEPTH].in_flight.update(|count| count - 1);
    }
}
