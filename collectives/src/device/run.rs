//! Runs a plan on every segment of a call, like the host's executor and under its rules, except that
//! copies and reductions complete later too. A lane starts no step until the last of those has.

use std::collections::VecDeque;
use std::sync::Arc;

use tenon_cpu_kernels::Op;
use tenon_engine::Io;
use tenon_plans::{MAX_PIPELINE_DEPTH, Plan, Range, SEGMENT_SHIFT, Step};
use tenon_transport_core::{Memory, Result};

use super::flows::{Receiving, Sending};
use super::port::{Direction, Port, Slot, Turn, whole};
use super::task::Shop;
use crate::executor::{Layout, Segment, Span};

/// The default size of one block of one segment. A step costs far more than on the host, and a
/// byte far less, so it is larger than there.
pub(crate) fn piece(plan: &Plan) -> usize {
    ((8 << 20) / plan.blocks.max(1)).clamp(64 << 10, 2 << 20)
}

#[derive(Default)]
struct Lane {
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
    lanes: VecDeque<Lane>,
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
    lane_bytes: usize,
}

impl Run {
    pub(crate) fn new(port: &Arc<Port>, plan: Arc<Plan>, layout: Layout) -> Result<Self> {
        let lane_bytes = (plan.scratch * layout.segment(0).cell).next_multiple_of(256);
        let needed = lane_bytes * layout.segments.min(MAX_PIPELINE_DEPTH);
        let (scratch, turn) = (needed > 0).then(|| port.reserve(needed)).transpose()?.unzip();
        let map = Map { plan, layout, scratch, lane_bytes };
        Ok(Self { lanes: VecDeque::new(), started: 0, turn, map })
    }

    /// Returns whether all segments are complete.
    pub(super) fn advance(&mut self, shop: &mut Shop, io: &mut Io<'_>) -> Result<bool> {
        if self.started == 0
            && !(shop.may_begin()? && self.turn.as_ref().is_none_or(Turn::has_come))
        {
            shop.polls = true;
            return Ok(false);
        }
        let segments = self.map.layout.segments;
        while self.started < segments && self.lanes.len() < MAX_PIPELINE_DEPTH {
            let (index, segment) = (self.started, self.map.layout.segment(self.started));
            self.lanes.push_back(Lane { index, segment, ..Lane::default() });
            self.started += 1;
        }
        for lane in &mut self.lanes {
            self.map.step(lane, shop, io)?;
        }
        let steps = self.map.plan.steps.len();
        while self.lanes.front().is_some_and(|lane| lane.next == steps && lane.computing.is_none())
        {
            self.lanes.pop_front();
            if self.started < segments {
                io.yield_now();
            }
        }
        let done = self.started == segments && self.lanes.is_empty();
        if done {
            self.turn = None;
        }
        Ok(done)
    }
}

impl Map {
    fn locate(&self, lane: &Lane, range: &Range) -> Span {
        self.layout.locate(&lane.segment, range, |_| {
            let scratch = self.scratch.as_ref().map(whole).unwrap_or_default();
            scratch.part(lane.index % MAX_PIPELINE_DEPTH * self.lane_bytes, self.lane_bytes)
        })
    }

    /// Starts the steps of one lane until one must wait.
    fn step(&self, lane: &mut Lane, shop: &mut Shop, io: &mut Io<'_>) -> Result<()> {
        let segment = lane.index as u64;
        let tag = |nth: usize| segment << SEGMENT_SHIFT | nth as u64;
        loop {
            if let Some(slot) = &mut lane.computing
                && shop.is_idle(slot)?
                && let Some(slot) = lane.computing.take()
            {
                shop.give_back(slot);
            }
            let step = self.plan.steps.get(lane.next).filter(|_| lane.computing.is_none());
            match step {
                Some(&Step::Send { peer, nth, ref from }) => {
                    let from = self.locate(lane, from);
                    lane.sends.push(Sending::start(shop, io, peer, tag(nth), from)?);
                }
                Some(&Step::Recv { peer, nth, ref into }) => {
                    let into = self.locate(lane, into);
                    lane.receives.push(Receiving::start(
                        shop,
                        io,
                        (Some(peer), tag(nth)),
                        None,
                        into,
                    )?);
                }
                Some(&Step::RecvReduce { peer, nth, ref with, ref into }) => {
                    let (with, into) = (Some(self.locate(lane, with)), self.locate(lane, into));
                    lane.receives.push(Receiving::start(
                        shop,
                        io,
                        (Some(peer), tag(nth)),
                        with,
                        into,
                    )?);
                }
                Some(Step::Join) => {
                    if !lane.carry_on(shop, io)? {
                        return Ok(());
                    }
                }
                Some(step) if self.compute(lane, step, shop)? => {}
                _ => return lane.carry_on(shop, io).map(drop),
            }
            lane.next += 1;
        }
    }

    /// Queues a copy or a reduction, unless it must wait for a queue.
    fn compute(&self, lane: &mut Lane, step: &Step, shop: &mut Shop) -> Result<bool> {
        let averages = shop.arithmetic.as_ref().is_some_and(|rule| rule.op == Op::Average);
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
            ranges.iter().map(|range| self.locate(lane, range).address()).collect();
        let (form, into) = (into.form, self.locate(lane, into));
        if into.len() == 0 {
            return Ok(true);
        }
        let Some(slot) = shop.take(Direction::In) else { return Ok(false) };
        let slot = lane.computing.insert(slot);
        // SAFETY: the rules. The caller's buffers are aligned, and cells hold whole elements.
        // A wide range starts at an even cell, and so is aligned for `f32`.
        unsafe {
            match step {
                Step::Copy { .. } => slot.queue.copy(into.address(), operands[0], into.len())?,
                Step::Merge { .. } => {
                    let forms = ranges.iter().map(|range| range.form);
                    let operands: Vec<_> = operands.into_iter().zip(forms).collect();
                    shop.merge(slot, &operands, (into, form))?;
                }
                _ => shop.fold(slot, &operands, into, !matches!(step, Step::Reduce { .. }))?,
            }
        }
        Ok(true)
    }
}

impl Lane {
    /// Advances its messages, and returns whether none is left.
    fn carry_on(&mut self, shop: &mut Shop, io: &mut Io<'_>) -> Result<bool> {
        remove_done(&mut self.receives, |flow| flow.advance(shop, io))?;
        remove_done(&mut self.sends, |flow| flow.advance(shop, io))?;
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
