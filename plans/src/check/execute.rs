//! The checker's last pass: runs all plans on symbolic values, and checks the results.
//!
//! It assumes the worst of the transport in both ways. To find deadlocks, no message is buffered: a
//! join passes only once the peers have started the matching steps. To check a barrier, any message
//! may be buffered: a completed send tells a rank nothing about the receiver.

use std::rc::Rc;

use super::memory::Memory;
use super::messages::{End, Matches};
use super::value::{Results, Value};
use super::{BrokenRule, Call, Rule, Violation, require};
use crate::{Area, Collective, Form, Range, Step};

/// The ranks that one rank knows to have entered the barrier, a bit for each. Empty in other
/// collectives.
#[derive(Clone, Default)]
struct Arrivals(Rc<Vec<u64>>);

impl Arrivals {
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
    unmatched: Vec<usize>,
    /// Receives since the last join.
    receives: Vec<usize>,
    /// For each receive whose send has started, by step: the index of its first block in `sent`.
    incoming: Vec<u32>,
    arrivals: Arrivals,
    /// The arrivals that it knew of at each of its signals.
    signals: Vec<Arrivals>,
    /// The ranks to try again when this one has moved.
    waiters: Vec<usize>,
}

struct Execution<'a> {
    call: &'a Call<'a>,
    matches: &'a Matches,
    memory: Memory<'a>,
    ranks: Vec<Rank>,
    /// The value of every block that has been sent, in the order of the sends.
    sent: Vec<Value>,
    /// In a barrier, the arrivals that the sender of each entry in `sent` knew of.
    sent_arrivals: Vec<Arrivals>,
}

pub(super) fn check(call: &Call<'_>, matches: &Matches) -> Result<(), Violation> {
    let rank = |rank| Rank {
        incoming: vec![0; call.plan(rank).steps.len()],
        arrivals: match call.collective {
            Collective::Barrier => Arrivals::only(rank, call.ranks()),
            _ => Arrivals::default(),
        },
        ..Rank::default()
    };
    let ranks = (0..call.ranks()).map(rank).collect();
    let mut execution = Execution {
        call,
        matches,
        memory: Memory::new(call),
        ranks,
        sent: Vec::new(),
        sent_arrivals: Vec::new(),
    };

    let mut runnable: Vec<_> = (0..call.ranks()).rev().collect();
    while let Some(rank) = runnable.pop() {
        let before = execution.ranks[rank].next;
        execution.advance(rank)?;
        if execution.ranks[rank].next > before {
            runnable.append(&mut execution.ranks[rank].waiters);
        }
    }
    (0..call.ranks()).try_for_each(|rank| execution.has_finished(rank))?;
    let results = Results::new(call);
    (0..call.ranks())
        .try_for_each(|rank| execution.check_result(rank, &results).map_err(|b| b.on_rank(rank)))
}

impl Execution<'_> {
    /// Takes the steps of `rank` until one must wait.
    fn advance(&mut self, rank: usize) -> Result<(), Violation> {
        let call = self.call;
        while let Some(step) = call.plan(rank).steps.get(self.ranks[rank].next) {
            let index = self.ranks[rank].next;
            if let Some(peer) = self.awaited(rank, step) {
                self.ranks[peer].waiters.push(rank);
                break;
            }
            self.start(rank, index, step).map_err(|broken| call.violation(broken, rank, index))?;
            if matches!(step, Step::Join) {
                for position in 0..self.ranks[rank].receives.len() {
                    let index = self.ranks[rank].receives[position];
                    self.deliver(rank, index)
                        .map_err(|broken| call.violation(broken, rank, index))?;
                }
                self.ranks[rank].receives.clear();
            }
            self.ranks[rank].next += 1;
        }
        Ok(())
    }

    /// A peer that must take another step before `step` can pass, if there is one.
    fn awaited(&mut self, rank: usize, step: &Step) -> Option<usize> {
        match *step {
            Step::Wait { peer, phase } => {
                (self.ranks[peer].signals.len() <= phase.into()).then_some(peer)
            }
            Step::Join => loop {
                let &transfer = self.ranks[rank].unmatched.last()?;
                let peer = End::of(&self.call.plan(rank).steps[transfer])?.peer;
                if Some(self.ranks[peer].next as u32) <= self.matches[rank][transfer] {
                    return Some(peer);
                }
                self.ranks[rank].unmatched.pop();
            },
            _ => None,
        }
    }

    fn start(&mut self, rank: usize, index: usize, step: &Step) -> Result<(), BrokenRule> {
        let (memory, ranks, size) = (&mut self.memory, &mut self.ranks, self.call.ranks());
        match step {
            Step::Send { peer, from, .. } => {
                if let Some(receive) = self.matches[rank][index] {
                    ranks[*peer].incoming[receive as usize] = self.sent.len() as u32;
                }
                for block in 0..from.len {
                    self.sent.push(memory.read(rank, from, block)?);
                    if self.call.collective == Collective::Barrier {
                        self.sent_arrivals.push(ranks[rank].arrivals.clone());
                    }
                }
                ranks[rank].unmatched.push(index);
                memory.reserve(rank, from, index, false)
            }
            Step::Recv { into, .. } | Step::RecvReduce { into, .. } => {
                if let Step::RecvReduce { with, .. } = step
                    && with != into
                {
                    memory.reserve(rank, with, index, false)?;
                }
                ranks[rank].unmatched.push(index);
                ranks[rank].receives.push(index);
                memory.reserve(rank, into, index, true)
            }
            Step::Join => {
                memory.join(rank);
                Ok(())
            }
            // The first pass has checked that an operand either is `into` or does not overlap it,
            // so these steps can work a block at a time.
            Step::Copy { from, into } => (0..into.len).try_for_each(|block| {
                memory.write(rank, into, block, memory.read(rank, from, block)?)
            }),
            Step::Reduce { from, with, into } => (0..into.len).try_for_each(|block| {
                let value =
                    memory.read(rank, from, block)?.reduce(memory.read(rank, with, block)?)?;
                memory.write(rank, into, block, value)
            }),
            Step::Finish(range) => (0..range.len).try_for_each(|block| {
                memory.write(rank, range, block, memory.read(rank, range, block)?.finish(size)?)
            }),
            Step::Fold { operands, into } => (0..into.len).try_for_each(|block| {
                let mut total = Value::default();
                for (source, operand) in operands.iter().enumerate() {
                    let value = memory.read(rank, operand, block)?;
                    total = total.fold(value, source, into.block + block)?;
                }
                memory.write(rank, into, block, total.finish(size)?)
            }),
            Step::Merge { operands, into } => (0..into.len).try_for_each(|block| {
                let mut total = Value::default();
                for operand in operands {
                    total = total.reduce(memory.read(rank, operand, block)?)?;
                }
                memory.write(rank, into, block, total.store(into.form, self.call)?)
            }),
            Step::Signal { phase } => {
                let Rank { arrivals, signals, .. } = &mut ranks[rank];
                signals.push(arrivals.clone());
                memory.signal(rank, *phase)
            }
            &Step::Wait { peer, phase } => {
                let theirs = ranks[peer].signals[usize::from(phase)].clone();
                ranks[rank].arrivals.learn(&theirs);
                memory.see(rank, peer, phase);
                Ok(())
            }
        }
    }

    /// Completes a receive, at its join.
    fn deliver(&mut self, rank: usize, index: usize) -> Result<(), BrokenRule> {
        let first = self.ranks[rank].incoming[index] as usize;
        if let Some(arrivals) = self.sent_arrivals.get(first) {
            self.ranks[rank].arrivals.learn(arrivals);
        }
        let (with, into) = match &self.call.plan(rank).steps[index] {
            Step::Recv { into, .. } => (None, into),
            Step::RecvReduce { with, into, .. } => (Some(with), into),
            _ => return Ok(()),
        };
        for block in 0..into.len {
            let mut value = self.sent[first + block];
            if let Some(with) = with {
                value = value.reduce(self.memory.read(rank, with, block)?)?;
            }
            self.memory.write(rank, into, block, value)?;
        }
        Ok(())
    }

    /// Checks that `rank` is not deadlocked, and has left no transfer in flight.
    fn has_finished(&mut self, rank: usize) -> Result<(), Violation> {
        let (call, next) = (self.call, self.ranks[rank].next);
        let stuck = call.plan(rank).steps.get(next).and_then(|step| self.awaited(rank, step));
        let (index, detail) = match (stuck, self.ranks[rank].unmatched.first()) {
            (Some(peer), _) => {
                let theirs = self.ranks[peer].next;
                (next, format!("it waits for ever for rank {peer}, which stops at step {theirs}"))
            }
            (None, Some(&transfer)) => (transfer, "no join follows it".into()),
            (None, None) => return Ok(()),
        };
        Err(call.violation(BrokenRule(Rule::Progress, detail), rank, index))
    }

    /// Checks the result of `rank`.
    fn check_result(&self, rank: usize, results: &Results<'_>) -> Result<(), BrokenRule> {
        if self.call.collective == Collective::Barrier {
            for peer in 0..self.call.ranks() {
                let has_arrived = !self.ranks[rank].arrivals.lacks(peer);
                require!(has_arrived, Barrier, "it can leave before rank {peer} has arrived");
            }
            return Ok(());
        }
        for block in (0..self.call.blocks).filter(|&block| self.call.is_in_result(rank, block)) {
            let cell =
                Range { area: Area::Output, cell: block, block, len: 1, form: Form::Element };
            results.check_result(rank, block, self.memory.read(rank, &cell, 0)?)?;
        }
        Ok(())
    }
}
