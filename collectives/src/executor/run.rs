//! Runs a plan on every segment of a call.
//!
//! A few segments are in flight at once, each in a lane with its own scratch, so that one can be
//! on the wire while another is reduced. Segments start and retire in order.
//!
//! Memory is sound to touch for three reasons, to which the `unsafe` blocks refer as "the rules":
//! the caller's buffers outlive the task's time in the engine; lanes cover disjoint bytes; and no
//! plan writes its input or a peer's slot, lets a written range overlap another in use, or reads a
//! slot before its signal. [`check`](tenon_plans::check()) verifies the last of these.

use std::cell::Cell;
use std::sync::Arc;

use tenon_cpu_kernels::rows::copy_past_cache;
use tenon_cpu_kernels::{CACHEABLE_BYTES, copy};
use tenon_engine::{Io, Task};
use tenon_plans::{
    Area, Collective, MAX_MERGE_OPERANDS, MAX_PIPELINE_DEPTH, Plan, PlanSpec, Range, SEGMENT_SHIFT,
    Step,
};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::layout::Segment;
use super::publisher::Publisher;
use super::{Layout, Span};
use crate::reduction::Kernel;

/// The most segments that one advance retires before other tasks get a turn.
const TURN: usize = 16;

#[derive(Default)]
struct Lane {
    index: usize,
    segment: Segment,
    /// The next step to start.
    next: Cell<usize>,
    in_flight: Cell<usize>,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[allow(dead_code, reason = "used through spans")] [u8; 64]);

pub(crate) struct Run {
    pub(crate) plan_spec: PlanSpec,
    pub(crate) plan: Arc<Plan>,
    pub(crate) layout: Layout,
    pub(crate) kernel: Kernel,
    ranks: usize,
    lanes: [Lane; MAX_PIPELINE_DEPTH],
    started: usize,
    retired: usize,
    /// The board's round for segment zero, once it has been claimed.
    first_round: Option<u64>,
    /// Kept from call to call, so that a warm one allocates nothing.
    storage: Vec<CacheLine>,
    scratch: Span,
    lane_bytes: usize,
    publisher: Publisher,
}

impl Run {
    pub(crate) fn new(plan_spec: PlanSpec, plan: Arc<Plan>, ranks: usize) -> Self {
        let (layout, kernel, lanes, storage, scratch) = Default::default();
        let (started, retired, first_round, lane_bytes) = (0, 0, None, 0);
        Self {
            plan_spec,
            plan,
            layout,
            kernel,
            ranks,
            lanes,
            started,
            retired,
            first_round,
            storage,
            scratch,
            lane_bytes,
            publisher: Publisher::default(),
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
            self.lane_bytes = lines * size_of::<CacheLine>();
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

    /// The bytes of a range that is not on the board.
    #[inline(always)]
    fn local(&self, lane: &Lane, range: &Range) -> Span {
        self.layout.locate(&lane.segment, range, |_| self.lane_scratch(lane))
    }

    #[inline]
    fn lane_scratch(&self, lane: &Lane) -> Span {
        self.scratch
            .part((lane.index & (self.plan.pipeline_depth - 1)) * self.lane_bytes, self.lane_bytes)
    }

    #[inline]
    fn round(&self, lane: &Lane) -> u64 {
        self.first_round.unwrap_or(0) + lane.index as u64
    }

    #[inline(always)]
    fn anywhere(&self, lane: &Lane, range: &Range, io: &Io<'_>) -> Span {
        self.layout.locate(&lane.segment, range, |area| match area {
            Area::Shared(rank) => {
                let len = self.plan.shared_cells * lane.segment.cell;
                io.slot(rank, self.round(lane), len)
                    .map_or(Span::default(), |start| Span::new(start, len))
            }
            _ => self.lane_scratch(lane),
        })
    }

    /// Starts the steps of one lane until one must wait.
    #[inline]
    fn step(&self, lane: &Lane, io: &mut Io<'_>) -> Result<()> {
        while let Some(step) = self.plan.steps.get(lane.next.get()) {
            let transfer = lane.next.get() * MAX_PIPELINE_DEPTH + lane.index % MAX_PIPELINE_DEPTH;
            let tag = |nth: usize| (lane.index as u64) << SEGMENT_SHIFT | nth as u64;
            match *step {
                Step::Send { peer, nth, ref from } => {
                    io.send(transfer, peer, tag(nth), self.local(lane, from).len())?;
                    lane.in_flight.update(|count| count + 1);
                }
                Step::Recv { peer, nth, ref into }
                | Step::RecvReduce { peer, nth, ref into, .. } => {
                    io.recv(transfer, Some(peer), tag(nth), self.local(lane, into).len())?;
                    lane.in_flight.update(|count| count + 1);
                }
                Step::Join if lane.in_flight.get() > 0 => break,
                Step::Join => {}
                Step::Signal { phase } => io.shared_scratch().signal(self.round(lane), phase)?,
                Step::Wait { peer, phase } => {
                    if !io.shared_scratch().arrived(peer, self.round(lane), phase)? {
                        break;
                    }
                }
                _ => self.compute(lane, step, io),
            }
            lane.next.update(|next| next + 1);
        }
        Ok(())
    }

    #[inline]
    fn compute(&self, lane: &Lane, step: &Step, io: &mut Io<'_>) {
        let count = |io: &mut Io<'_>, range: &Range, len| {
            if let Area::Shared(rank) = range.area {
                io.shared_scratch().count(rank, len);
            }
        };
        match step {
            Step::Copy { from, into } => {
                let (source, target) =
                    (self.anywhere(lane, from, io), self.anywhere(lane, into, io));
                // SAFETY: the rules.
                let (target, source) = unsafe { (target.write(), source.read()) };
                match into.area {
                    Area::Shared(_) => self.publisher.publish(target, source),
                    Area::Output if self.output_is_cold() => copy_past_cache(target, source),
                    _ => copy(target, source),
                }
                count(io, from, source.len());
            }
            Step::Reduce { from, with, into } => {
                // SAFETY: the rules.
                self.reduce(lane, with, into, 0, unsafe { self.local(lane, from).read() });
            }
            Step::Finish(range) => {
                if let Some(reducer) = self.kernel.pairwise() {
                    // SAFETY: the rules.
                    reducer.finish(unsafe { self.local(lane, range).write() }, self.ranks);
                }
            }
            Step::Fold { operands, into } => {
                let operand = |index: usize| {
                    let range = &operands[index];
                    // SAFETY: the rules; the operand that is also the target is not borrowed.
                    (range != into).then(|| unsafe { self.anywhere(lane, range, io).read() })
                };
                let target = self.local(lane, into);
                // SAFETY: the rules.
                self.kernel.fold(unsafe { target.write() }, operands.len(), operand);
                operands.iter().for_each(|range| count(io, range, target.len()));
            }
            Step::Merge { operands, into } => self.merge(lane, operands, into),
            _ => {}
        }
    }

    // Not inlined, which keeps it out of the way of the plans that do not widen.
    #[inline(never)]
    fn merge(&self, lane: &Lane, operands: &[Range], into: &Range) {
        let Some(reducer) = self.kernel.pairwise() else { return };
        let mut found = [(None, into.form); MAX_MERGE_OPERANDS];
        for (found, range) in found.iter_mut().zip(operands) {
            // SAFETY: the rules; the operand that is also the target is not borrowed.
            let bytes = (!range.coincides(into)).then(|| unsafe { self.local(lane, range).read() });
            *found = (bytes, range.form);
        }
        // SAFETY: the rules.
        let target = unsafe { self.local(lane, into).write() };
        reducer.merge((target, into.form), &found[..operands.len()], self.ranks);
    }

    /// Whether the output is too large for the caches, and not brought into them by being read.
    #[inline]
    fn output_is_cold(&self) -> bool {
        let PlanSpec { collective, in_place, .. } = self.plan_spec;
        self.layout.output_len() > CACHEABLE_BYTES
            && !(in_place && (collective.reduces() || collective == Collective::AllToAll))
    }

    /// Reduces `piece` with the bytes of `with` at `offset`, into the same bytes of `into`.
    #[inline]
    fn reduce(&self, lane: &Lane, with: &Range, into: &Range, offset: usize, piece: &[u8]) {
        let Some(reducer) = self.kernel.pairwise() else { return };
        let part = |range| self.local(lane, range).part(offset, piece.len());
        // SAFETY: the rules; `with` is borrowed only where it is not `into`.
        unsafe {
            if with == into {
                reducer.accumulate(part(into).write(), piece);
            } else {
                reducer.combine(part(into).write(), part(with).read(), piece);
            }
        }
    }

    #[inline]
    fn transfer(&self, transfer: usize) -> (&Lane, &Step) {
        (
            &self.lanes[transfer % MAX_PIPELINE_DEPTH],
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
        self.lanes[index % MAX_PIPELINE_DEPTH] =
            Lane { index, segment: self.layout.segment(index), ..Lane::default() };
        let lane = &self.lanes[index % MAX_PIPELINE_DEPTH];
        if self.plan.shared_cells > 0 && !io.shared_scratch().acquire(self.round(lane))? {
            return Ok(false);
        }
        self.step(lane, io)?;
        self.started += 1;
        Ok(true)
    }

    /// Carries on the segments in flight, and returns whether that retired one.
    #[inline]
    fn resume_segments(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let oldest = self.retired;
        for index in oldest..self.started {
            let lane = &self.lanes[index % MAX_PIPELINE_DEPTH];
            self.step(lane, io)?;
            if index == self.retired && lane.next.get() == self.plan.steps.len() {
                self.retired += 1;
                if self.plan.shared_cells > 0 {
                    io.shared_scratch().retire()?;
                }
            }
        }
        Ok(self.retired > oldest)
    }
}

// SAFETY: a step's range is fixed while it is in flight, and the rules keep other steps off it.
unsafe impl Task for Run {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        if self.plan.shared_cells > 0 && self.started == 0 {
            let rounds = self.layout.segments as u64;
            let first = *self.first_round.get_or_insert_with(|| io.shared_scratch().claim(rounds));
            if !io.shared_scratch().enter(first)? {
                return Ok(false);
            }
        }
        let turn_ends = self.retired + TURN;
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
            // SAFETY: the rules.
            (lane, Step::Send { from, .. }) => unsafe { self.local(lane, from).read() },
            _ => &[],
        }
    }

    fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        match self.transfer(transfer) {
            // SAFETY: the rules.
            (lane, Step::Recv { into, .. }) => Some(unsafe { self.local(lane, into).write() }),
            _ => None,
        }
    }

    fn absorb(&mut self, transfer: usize, offset: usize, piece: &[u8]) {
        if let (lane, Step::RecvReduce { with, into, .. }) = self.transfer(transfer) {
            self.reduce(lane, with, into, offset, piece);
        }
    }

    fn completed(&mut self, transfer: usize, _: usize, _: usize) {
        self.lanes[transfer % MAX_PIPELINE_DEPTH].in_flight.update(|count| count - 1);
    }
}
