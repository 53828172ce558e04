//! The schedule of throughput mode. It follows the host's pipeline of rounds, but handles all the
//! sources of a [`Stage`] in one step.

use tenon_ep::backend::pipeline;
use tenon_transport_core::Result;

use super::kernels::{CommonKernels, ThroughputKernels};
use super::step::Step;
use super::tables::Stage;
use crate::Stream;

/// Queues calls in rounds. Each method takes what all the steps of its `call` have in common.
pub(super) struct Throughput<'a> {
    pub(super) stream: &'a Stream,
    pub(super) common: &'a CommonKernels,
    pub(super) kernels: &'a ThroughputKernels,
    pub(super) stages: [Stage; 3],
}

impl Throughput<'_> {
    /// Adds up this rank's rows for each expert of each rank.
    pub(super) fn count(&self, call: Step) -> Result<()> {
        self.kernels.count(self.stream, &call)
    }

    /// The rest of a dispatch, once the ranks have exchanged their counts.
    pub(super) fn dispatch(&self, call: Step) -> Result<()> {
        self.kernels.arrange(self.stream, &call)?;
        for turn in pipeline(call.rounds as usize) {
            for (round, stage) in turn.into_iter().zip(self.stages) {
                round.map_or(Ok(()), |round| self.pass_down(call, stage, round))?;
            }
        }
        self.kernels.pad(self.stream, &call)
    }

    pub(super) fn combine(&self, call: Step) -> Result<()> {
        for turn in pipeline(call.rounds as usize) {
            for (round, &stage) in turn.into_iter().zip(self.stages.iter().rev()) {
                round.map_or(Ok(()), |round| self.pass_up(call, stage, round))?;
            }
        }
        Ok(())
    }

    /// Takes a round of tokens from the parents to the children.
    fn pass_down(&self, call: Step, stage: Stage, round: usize) -> Result<()> {
        let Stage { positions, parents: incoming, children: outgoing } = stage;
        let step = Step { incoming, outgoing, ..call.at(positions, round) };
        self.kernels.wait(self.stream, &step)?;
        self.kernels.route(self.stream, &step)?;
        self.kernels.scatter(self.stream, &step)?;
        self.kernels.send(self.stream, &step)
    }

    /// Takes a round of results from the children to the parents.
    fn pass_up(&self, call: Step, stage: Stage, round: usize) -> Result<()> {
        let Stage { positions, parents: outgoing, children: incoming } = stage;
        let step = Step { incoming, outgoing, ..call.at(positions, round) };
        self.kernels.wait(self.stream, &step)?;
        self.common.gather(self.stream, &step)?;
        self.kernels.send(self.stream, &step)
    }
}
