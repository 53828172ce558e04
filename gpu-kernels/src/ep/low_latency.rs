//! The schedule of low-latency mode: a send kernel and a receive kernel for each call.
//! `kernels/ep_ll.cuh` describes them. A single rank has nothing to send, so there a whole call is
//! one kernel.

use tenon_transport_core::Result;

use super::kernels::{CommonKernels, LowLatencyKernels};
use super::step::{IS_LOCAL, KEEPS_SUMS, Range, Step, TAKES_SUMS};
use super::tables::Stage;
use crate::Stream;

/// Queues low-latency calls. Each method takes what all the steps of its `call` have in common.
pub(super) struct LowLatency<'a> {
    pub(super) stream: &'a Stream,
    pub(super) common: &'a CommonKernels,
    pub(super) kernels: &'a LowLatencyKernels,
    /// This rank as a source, and all the others.
    pub(super) own: Stage,
    pub(super) others: Stage,
}

impl LowLatency<'_> {
    pub(super) fn dispatch(&self, call: Step) -> Result<()> {
        if call.fixed.ranks == 1 {
            return self.send_dispatch(call.and(IS_LOCAL));
        }
        self.send_dispatch(call)?;
        self.receive_dispatch(call)
    }

    pub(super) fn send_dispatch(&self, call: Step) -> Result<()> {
        self.kernels.send_tokens(self.stream, &call.at(self.own.positions, 0))
    }

    pub(super) fn receive_dispatch(&self, call: Step) -> Result<()> {
        self.kernels.receive_tokens(self.stream, &Step { incoming: self.others.parents, ..call })
    }

    pub(super) fn combine(&self, call: Step) -> Result<()> {
        if call.fixed.ranks == 1 {
            return self.common.gather(self.stream, &call.at(self.own.positions, 0));
        }
        self.kernels.send_results(self.stream, &call.at(self.others.positions, 0))?;
        self.receive_results(call)
    }

    /// The caller may reuse its results at once, so this also adds up those of its own tokens.
    pub(super) fn send_combine(&self, call: Step) -> Result<()> {
        let everyone = Range { start: 0, ..self.others.positions };
        self.kernels.send_results(self.stream, &call.and(KEEPS_SUMS).at(everyone, 0))
    }

    pub(super) fn receive_combine(&self, call: Step) -> Result<()> {
        self.receive_results(call.and(TAKES_SUMS))
    }

    fn receive_results(&self, call: Step) -> Result<()> {
        let step = Step { incoming: self.own.children, ..call.at(self.own.positions, 0) };
        self.kernels.receive_results(self.stream, &step)
    }
}
