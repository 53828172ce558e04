//! Runs a plan on every segment of a call, like the host's executor and under its invariants,
//! except that copies and reductions complete later too. A segment starts no step until the last of
//! those has.

use std::collections::VecDeque;
use std::sync::Arc;

use tenon_cpu_kernels::Op;
use tenon_engine::Io;
use tenon_plans::{MAX_PIPELINE_DEPTH, Plan, Range, SEGMENT_SHIFT, Step};
use tenon_transport_core::{Memory, Result};

use super::flows::{Receiving, Sending};
use super::staging::{Direction, Slot, StagingBuffers, Turn, whole};
use super::task::TaskState;
use crate::executor::{Layout, Segment, Span};

/// The default size of one block of one segment. A step costs far more than on the host, and a
/// byte far less, so it is larger than there.
pub(crate) fn block_bytes(plan: &Plan) -> usize {
    ((8 << 20) / plan.blocks.max(1)).clamp(64 << 10, 2 << 20)
}

#[derive(Default)]
struct ActiveSegment {
    index: usize,
    segment: Segment,
    /// The next step to start.
    next: usize,
    sends: Vec<Sending>,
    receives: Vec<Receiving>,
    /// The slot on whose queue a copy or a reduction is running.
    computing: Option<Slot>,
}

pub(crate) struct Run {
    /// Oldest first. Dropping them waits for their work, so they come before `map`.
    active_segments: VecDeque<ActiveSegment>,
    started: usize,
    /// Its place in the line for scratch memory, until it is complete.
    turn: Option<Turn>,
    map: Map,
}

/// What to do, and where.
struct Map {
    plan: Arc<Plan>,
    layout: Layout,
    scratch: Option<Memory>,
    scratch_stride: usize,
}

impl Run {
    pub(crate) fn new(
        staging: &Arc<StagingBuffers>,
        plan: Arc<Plan>,
        layout: Layout,
    ) -> Result<Self> {
        let scratch_stride = (plan.scratch * layout.segment(0).cell).next_multiple_of(256);
        let needed = scratch_stride * layout.segments.min(MAX_PIPELINE_DEPTH);
        let (scratch, turn) = (needed > 0).then(|| staging.reserve(needed)).transpose()?.unzip();
        let map = Map { plan, layout, scratch, scratch_stride };
        Ok(Self { active_segments: VecDeque::new(), started: 0, turn, map })
    }

    /// Returns whether all segments are complete.
    pub(super) fn advance(&mut self, state: &mut TaskState, io: &mut Io<'_>) -> Result<bool> {
        if self.started == 0
            && !(state.may_begin()? && self.turn.as_ref().is_none_or(Turn::has_come))
        {
            state.polls = true;
            return Ok(false);
        }
        let segments = self.map.layout.segments;
        while self.started < segments && self.active_segments.len() < MAX_PIPELINE_DEPTH {
            let (index, segment) = (self.started, self.map.layout.segment(self.started));
            self.active_segments.push_back(ActiveSegment {
                index,
                segment,
                ..ActiveSegment::default()
            });
            self.started += 1;
        }
        for active in &mut self.active_segments {
            self.map.step(active, state, io)?;
        }
        let steps = self.map.plan.steps.len();
        while self
            .active_segments
            .front()
            .is_some_and(|active| active.next == steps && active.computing.is_none())
        {
            self.active_segments.pop_front();
            if self.started < segments {
                io.yield_now();
            }
        }
        let done = self.started == segments && self.active_segments.is_empty();
        if done {
            self.turn = None;
        }
        Ok(done)
    }
}

impl Map {
    fn locate(&self, active: &ActiveSegment, range: &Range) -> Span {
        self.layout.locate(&active.segment, range, |_| {
            let scratch = self.scratch.as_ref().map(whole).unwrap_or_default();
            scratch
                .part(active.index % MAX_PIPELINE_DEPTH * self.scratch_stride, self.scratch_stride)
        })
    }

    /// Starts the steps of one segment until one must wait.
    fn step(
        &self,
        active: &mut ActiveSegment,
        state: &mut TaskState,
        io: &mut Io<'_>,
    ) -> Result<()> {
        let segment = active.index as u64;
        let tag = |nth: usize| segment << SEGMENT_SHIFT | nth as u64;
        loop {
            if let Some(slot) = &mut active.computing
                && state.is_idle(slot)?
                && let Some(slot) = active.computing.take()
            {
                state.give_back(slot);
            }
            let step = self.plan.steps.get(active.next).filter(|_| active.computing.is_none());
            match step {
                Some(&Step::Send { peer, nth, ref from }) => {
                    let from = self.locate(active, from);
                    active.sends.push(Sending::start(state, io, peer, tag(nth), from)?);
                }
                Some(&Step::Recv { peer, nth, ref into }) => {
                    let into = self.locate(active, into);
                    active.receives.push(Receiving::start(
                        state,
                        io,
                        (Some(peer), tag(nth)),
                        None,
                        into,
                    )?);
                }
                Some(&Step::RecvReduce { peer, nth, ref with, ref into }) => {
                    let (with, into) = (Some(self.locate(active, with)), self.locate(active, into));
                    active.receives.push(Receiving::start(
                        state,
                        io,
                        (Some(peer), tag(nth)),
                        with,
                        into,
                    )?);
                }
                Some(Step::Join) => {
                    if !active.carry_on(state, io)? {
                        return Ok(());
                    }
                }
                Some(step) if self.compute(active, step, state)? => {}
                _ => return active.carry_on(state, io).map(drop),
            }
            active.next += 1;
        }
    }

    /// Queues a copy or a reduction, unless it must wait for a queue.
    fn compute(
        &self,
        active: &mut ActiveSegment,
        step: &Step,
        state: &mut TaskState,
    ) -> Result<bool> {
        let averages = state.arithmetic.as_ref().is_some_and(|it| it.op == Op::Average);
        let (ranges, into) = match step {
            Step::Copy { from, into } => (vec![from], into),
            Step::Reduce { from, with, into } => (vec![with, from], into),
            Step::Finish(range) if averages => (vec![range], range),
            Step::Fold { operands, into } | Step::Merge { operands, into } => {
                (operands.iter().collect(), into)
            }
            _ => return Ok(true),
        };
        let operands: Vec<_> =
            ranges.iter().map(|range| self.locate(active, range).address()).collect();
        let (form, into) = (into.form, self.locate(active, into));
        if into.len() == 0 {
            return Ok(true);
        }
        let Some(slot) = state.take(Direction::In) else { return Ok(false) };
        let slot = active.computing.insert(slot);
        // SAFETY: the executor's invariants. The caller's buffers are aligned, and cells hold whole
        // elements. A wide range starts at an even cell, and so is aligned for `f32`.
        unsafe {
            match step {
                Step::Copy { .. } => slot.queue.copy(into.address(), operands[0], into.len())?,
                Step::Merge { .. } => {
                    let forms = ranges.iter().map(|range| range.form);
                    let operands: Vec<_> = operands.into_iter().zip(forms).collect();
                    state.merge(slot, &operands, (into, form))?;
                }
                _ => state.fold(slot, &operands, into, !matches!(step, Step::Reduce { .. }))?,
            }
        }
        Ok(true)
    }
}

impl ActiveSegment {
    /// Advances its messages, and returns whether none is left.
    fn carry_on(&mut self, state: &mut TaskState, io: &mut Io<'_>) -> Result<bool> {
        remove_done(&mut self.receives, |flow| flow.advance(state, io))?;
        remove_done(&mut self.sends, |flow| flow.advance(state, io))?;
        Ok(self.sends.is_empty() && self.receives.is_empty())
    }
}

fn remove_done<T>(
    flows: &mut Vec<T>,
    mut advance: impl FnMut(&mut T) -> Result<bool>,
) -> Result<()> {
    let mut done = Ok(false);
    flows.retain_mut(|flow| {
        if done.is_ok() {
            done = advance(flow);
        }
        !matches!(done, Ok(true))
    });
    done.map(drop)
}
