//! Runs all plans on symbols, over a wire that buffers nothing.
//!
//! A join passes only once the peers have started the matching steps. Yet a rank learns nothing
//! from its sends, since a real wire may well buffer them.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::memory::Memory;
use super::messages::{End, Matches};
use super::value::{Results, Value};
use super::{Breach, Call, Flaw, Rule, require};
use crate::{Area, Collective, Form, Range, Step};

/// The ranks that are known to have made the call, a bit for each. Empty except in a barrier.
#[derive(Clone, Default)]
struct Heard(Rc<Vec<u64>>);

impl Heard {
    fn only(rank: usize, ranks: usize) -> Self {
        let mut words = vec![0; ranks.div_ceil(64)];
        words[rank / 64] = 1 << (rank % 64);
        Self(Rc::new(words))
    }

    fn learn(&mut self, other: &Self) {
        if !self.0.is_empty() {
            let words = Rc::make_mut(&mut self.0).iter_mut().zip(&*other.0);
            words.for_each(|(word, other)| *word |= other);
        }
    }

    fn lacks(&self, rank: usize) -> bool {
        self.0.get(rank / 64).is_some_and(|word| word >> (rank % 64) & 1 == 0)
    }
}

#[derive(Default)]
struct Rank {
    /// The step to start next.
    next: usize,
    /// Transfers since the last join whose matching steps may not have started.
    unmet: Vec<usize>,
    /// Receives since the last join.
    receives: Vec<usize>,
    /// Messages, by the step that receives them.
    inbox: FxHashMap<usize, (Vec<Value>, Heard)>,
    heard: Heard,
    /// What it had heard at each of its signals.
    signals: Vec<Heard>,
    /// The ranks to try again when this one has moved.
    waiters: Vec<usize>,
}

struct Walk<'a> {
    call: &'a Call<'a>,
    matches: &'a Matches,
    memory: Memory<'a>,
    ranks: Vec<Rank>,
}

pub(super) fn check(call: &Call<'_>, matches: &Matches) -> Result<(), Flaw> {
    let rank = |rank| match call.collective {
        Collective::Barrier => Rank { heard: Heard::only(rank, call.ranks()), ..Rank::default() },
        _ => Rank::default(),
    };
    let ranks = (0..call.ranks()).map(rank).collect();
    let mut walk = Walk { call, matches, memory: Memory::new(call), ranks };

    let mut runnable: Vec<_> = (0..call.ranks()).rev().collect();
    while let Some(rank) = runnable.pop() {
        let before = walk.ranks[rank].next;
        walk.advance(rank)?;
        if walk.ranks[rank].next > before {
            runnable.append(&mut walk.ranks[rank].waiters);
        }
    }
    (0..call.ranks()).try_for_each(|rank| walk.has_finished(rank))?;
    let results = Results::new(call);
    (0..call.ranks()).try_for_each(|rank| walk.judge(rank, &results).map_err(|b| b.by(rank)))
}

impl Walk<'_> {
    /// Takes the steps of `rank` until one must wait.
    fn advance(&mut self, rank: usize) -> Result<(), Flaw> {
        let call = self.call;
        for (index, step) in call.plan(rank).steps.iter().enumerate().skip(self.ranks[rank].next) {
            if let Some(peer) = self.awaited(rank, step) {
                self.ranks[peer].waiters.push(rank);
                break;
            }
            self.start(rank, index, step).map_err(|breach| call.flaw(breach, rank, index))?;
            if *step == Step::Join {
                for index in std::mem::take(&mut self.ranks[rank].receives) {
                    self.deliver(rank, index).map_err(|breach| call.flaw(breach, rank, index))?;
                }
            }
            self.ranks[rank].next += 1;
        }
        Ok(())
    }

    /// A peer that must move before `step` can pass.
    fn awaited(&mut self, rank: usize, step: &Step) -> Option<usize> {
        match *step {
            Step::Wait { peer, phase } => {
                (self.ranks[peer].signals.len() <= phase.into()).then_some(peer)
            }
            Step::Join => loop {
                let &transfer = self.ranks[rank].unmet.last()?;
                let peer = End::of(&self.call.plan(rank).steps[transfer])?.peer;
                if Some(self.ranks[peer].next) <= self.matches[rank][transfer] {
                    return Some(peer);
                }
                self.ranks[rank].unmet.pop();
            },
            _ => None,
        }
    }

    fn start(&mut self, rank: usize, index: usize, step: &Step) -> Result<(), Breach> {
        let (memory, ranks, size) = (&mut self.memory, &mut self.ranks, self.call.ranks());
        match step {
            Step::Send { peer, from, .. } => {
                let message = (memory.read(rank, from)?, ranks[rank].heard.clone());
                ranks[*peer].inbox.extend(self.matches[rank][index].map(|step| (step, message)));
                ranks[rank].unmet.push(index);
                memory.lend(rank, from, index, false)
            }
            Step::Recv { into, .. } | Step::RecvReduce { into, .. } => {
                if let Step::RecvReduce { with, .. } = step
                    && with != into
                {
                    memory.lend(rank, with, index, false)?;
                }
                ranks[rank].unmet.push(index);
                ranks[rank].receives.push(index);
                memory.lend(rank, into, index, true)
            }
            Step::Join => {
                memory.join(rank);
                Ok(())
            }
            Step::Copy { from, into } => memory.write(rank, into, memory.read(rank, from)?),
            Step::Reduce { from, with, into } => {
                let values = reduce(memory.read(rank, from)?, memory.read(rank, with)?)?;
                memory.write(rank, into, values)
            }
            Step::Finish(range) => {
                let values = memory.read(rank, range)?.into_iter().map(|value| value.finish(size));
                memory.write(rank, range, values.collect::<Result<_, _>>()?)
            }
            Step::Fold { operands, into } => {
                let mut totals = vec![Value::default(); into.len];
                for (source, operand) in operands.iter().enumerate() {
                    let values = memory.read(rank, operand)?.into_iter().zip(into.block..);
                    for (total, (value, block)) in totals.iter_mut().zip(values) {
                        *total = total.fold(value, source, block)?;
                    }
                }
                let totals = totals.into_iter().map(|total| total.finish(size));
                memory.write(rank, into, totals.collect::<Result<_, _>>()?)
            }
            Step::Merge { operands, into } => {
                let mut totals = vec![Value::default(); into.len];
                for operand in operands {
                    totals = reduce(totals, memory.read(rank, operand)?)?;
                }
                let totals = totals.into_iter().map(|total| total.store(into.form, self.call));
                memory.write(rank, into, totals.collect::<Result<_, _>>()?)
            }
            Step::Signal { phase } => {
                let Rank { heard, signals, .. } = &mut ranks[rank];
                signals.push(heard.clone());
                memory.signal(rank, *phase)
            }
            &Step::Wait { peer, phase } => {
                let theirs = ranks[peer].signals[usize::from(phase)].clone();
                ranks[rank].heard.learn(&theirs);
                memory.see(rank, peer, phase);
                Ok(())
            }
        }
    }

    /// Completes a receive, at its join.
    fn deliver(&mut self, rank: usize, index: usize) -> Result<(), Breach> {
        let (values, heard) = self.ranks[rank].inbox.remove(&index).unwrap_or_default();
        self.ranks[rank].heard.learn(&heard);
        match &self.call.plan(rank).steps[index] {
            Step::Recv { into, .. } => self.memory.write(rank, into, values),
            Step::RecvReduce { with, into, .. } => {
                let values = reduce(values, self.memory.read(rank, with)?)?;
                self.memory.write(rank, into, values)
            }
            _ => Ok(()),
        }
    }

    fn has_finished(&mut self, rank: usize) -> Result<(), Flaw> {
        let (call, next) = (self.call, self.ranks[rank].next);
        let stuck = call.plan(rank).steps.get(next).and_then(|step| self.awaited(rank, step));
        let (index, detail) = match (stuck, self.ranks[rank].unmet.first()) {
            (Some(peer), _) => {
                let theirs = self.ranks[peer].next;
                (next, format!("it waits for ever for rank {peer}, which stops at step {theirs}"))
            }
            (None, Some(&transfer)) => (transfer, "no join follows it".into()),
            (None, None) => return Ok(()),
        };
        Err(call.flaw(Breach(Rule::Progress, detail), rank, index))
    }

    fn judge(&self, rank: usize, results: &Results<'_>) -> Result<(), Breach> {
        if self.call.collective == Collective::Barrier {
            for peer in 0..self.call.ranks() {
                let heard = !self.ranks[rank].heard.lacks(peer);
                require!(heard, Barrier, "it can leave before rank {peer} has arrived");
            }
            return Ok(());
        }
        for block in (0..self.call.blocks).filter(|&block| self.call.is_due(rank, block)) {
            let cell =
                Range { area: Area::Output, cell: block, block, len: 1, form: Form::Element };
            results.judge(rank, block, self.memory.read_cell(rank, &cell)?)?;
        }
        Ok(())
    }
}

fn reduce(left: Vec<Value>, right: Vec<Value>) -> Result<Vec<Value>, Breach> {
    left.into_iter().zip(right).map(|(left, right)| left.reduce(right)).collect()
}
