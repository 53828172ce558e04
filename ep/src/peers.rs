//! The steps that the back ends of all spaces share: exchanging row counts between the ranks, and
//! making the errors that blame a peer.

use std::sync::Arc;
use std::time::Duration;

use tenon_collectives::ext::{OperationExt, describe};
use tenon_collectives::{Group, Operation};
use tenon_engine::{Call, Communicator};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::Mode;
use crate::error::invalid;
use crate::settings::ExchangePlan;

/// The ranks of an exchange, what they have agreed on, and the call that they are making.
#[derive(Debug)]
#[non_exhaustive]
pub struct Peers {
    /// A handle on the exchange's own group, a duplicate of the one that it was made from. The
    /// back end has the [`Group`], on which it makes the collective calls.
    pub communicator: Communicator,
    /// The sizes and routes that follow from the settings.
    pub plan: Arc<ExchangePlan>,
    /// The call in progress, which every peer must be making too.
    pub call: Call,
    /// The longest that a call waits for a peer.
    pub timeout: Duration,
}

impl Peers {
    /// A copy, for another thread.
    pub(crate) fn share(&self) -> Result<Self> {
        Ok(Self { communicator: self.communicator.share()?, plan: self.plan.clone(), ..*self })
    }

    /// Starts a combine. In throughput mode, a rank that is in a dispatch instead would be
    /// exchanging counts, not reading chunks, so the ranks compare their calls first.
    ///
    /// # Errors
    /// If `group`, which is the exchange's, fails, or a peer is in another call.
    pub fn compare_calls(&self, group: &mut Group) -> Result<()> {
        if self.plan.mode == Mode::Throughput {
            group.set_timeout(self.timeout);
            group.run(Operation::barrier().described_as(self.call))?;
        }
        Ok(())
    }

    /// Puts `name`, the method that failed, in front of `error`, unless that names the call already,
    /// as the errors of the engine's waits do.
    #[cold]
    pub(crate) fn attribute(&self, name: &str, error: Error) -> Error {
        let message = error.to_string();
        let is_named = message.starts_with(name) || message.starts_with(&describe(&self.call));
        if is_named { error } else { error.during(name) }
    }

    /// Tells each rank how many rows to expect, and returns how many rounds there will be.
    ///
    /// `counts` has a block of [`ExchangePlan::counts_stride`] for each rank: a number of tokens,
    /// which is filled in here, and then the rows for each expert there. On return, it holds each
    /// rank's block for this one.
    ///
    /// # Errors
    /// If the group fails, a peer is in another call, or a peer's counts are impossible.
    pub fn exchange_counts(
        &self,
        group: &mut Group,
        tokens: usize,
        counts: &mut [u32],
    ) -> Result<usize> {
        let ExchangePlan { layout, max_tokens, counts_stride, .. } = *self.plan;
        counts.iter_mut().step_by(counts_stride).for_each(|count| *count = tokens as u32);
        group.set_timeout(self.timeout);
        group.run(Operation::all_to_all(&mut *counts).described_as(self.call))?;
        counts.chunks_exact(counts_stride).enumerate().try_fold(1, |rounds, (source, block)| {
            let (tokens, rows) = (block[0] as usize, block[1..].iter().map(|&rows| rows as usize));
            if tokens > max_tokens || rows.sum::<usize>() > tokens * layout.top_k {
                return Err(PeerErrors(&self.communicator).violation(source, Violation::Counts));
            }
            Ok(tokens.div_ceil(layout.chunk).max(rounds))
        })
    }
}

/// The error for an `id` that is not one of so many `experts`.
#[cold]
pub fn unknown_expert(token: usize, id: i64, experts: usize) -> Error {
    invalid(format!(
        "token {token} names expert {id}, but there are {experts}; use an id from 0 to {}, or -1 for none",
        experts - 1
    ))
}

/// A way in which a peer broke the protocol. A peer that runs the same build never does.
#[derive(Clone, Copy, Debug)]
pub enum Violation {
    /// Its counts exceed what the settings allow.
    Counts,
    /// A chunk's header has the wrong source or round, or too many records.
    OutOfOrder,
    /// A pick names a rank outside the group.
    UnknownRank,
    /// It sent more rows for an expert than it had counted.
    Uncounted,
    /// It sent fewer rows than it had counted.
    Missing,
    /// Its results do not match the tokens that were dispatched to it.
    Results,
}

/// Makes the errors that say what a peer did wrong. Ranks are those of the exchange's group.
#[derive(Clone, Copy)]
pub struct PeerErrors<'a>(pub &'a Communicator);

impl PeerErrors<'_> {
    /// The peer `rank` made another call than this rank.
    #[cold]
    pub fn mismatch(self, rank: usize, theirs: &Call, mine: &Call) -> Error {
        let remedy = "all ranks must make the same calls, with handles of the same dispatch";
        self.0.mismatch(rank, &called(theirs), &called(mine), remedy)
    }

    /// The peer `rank` dropped its exchange instead of making the call.
    #[cold]
    pub fn dropped(self, rank: usize, mine: &Call) -> Error {
        let remedy = "all ranks must make the same calls";
        self.0.mismatch(rank, "dropped the exchange", &called(mine), remedy)
    }

    /// The peer `rank` broke the protocol.
    #[cold]
    pub fn violation(self, rank: usize, violation: Violation) -> Error {
        let what = match violation {
            Violation::Counts => "counts that do not add up",
            Violation::OutOfOrder => "a chunk out of order",
            Violation::UnknownRank => "a token for a rank outside the group",
            Violation::Uncounted => "a token that it had not counted",
            Violation::Missing => "fewer tokens than it had counted",
            Violation::Results => "results for other tokens than it was sent",
        };
        let rank = self.0.members()[rank];
        let message =
            format!("rank {rank} sent {what}; check that all ranks run one build of Tenon");
        Error::new(ErrorKind::Protocol, message).blaming([rank])
    }
}

impl std::fmt::Debug for PeerErrors<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PeerErrors").finish_non_exhaustive()
    }
}

fn called(call: &Call) -> String {
    format!("called {}", describe(call))
}
