//! What the ranks of an exchange do alike in every space: swap counts, and put faults into words.

use tenon_collectives::ext::{GroupExt, OperationExt, describe};
use tenon_collectives::{Group, Operation};
use tenon_engine::{Call, Communicator};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::Mode;
use crate::error::invalid;
use crate::settings::ExchangePlan;

/// The ranks of an exchange, and what they have agreed on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Peers {
    /// The exchange's own.
    pub group: Group,
    /// What its settings come to.
    pub plan: ExchangePlan,
    /// The call under way.
    pub call: Call,
}

impl Peers {
    /// Starts a combine. In throughput mode, a rank that is in a dispatch instead would be swapping
    /// counts, not reading chunks, so the ranks compare their calls first.
    pub(crate) fn meet(&mut self) -> Result<()> {
        if self.plan.mode == Mode::Throughput {
            self.group.run(Operation::barrier().described_as(self.call))?;
        }
        Ok(())
    }

    /// Tells each rank how many rows to expect, and returns how many rounds there will be.
    ///
    /// `counts` has a block of [`ExchangePlan::width`] for each rank: a number of tokens, which is filled
    /// in here, and then the rows for each expert there. It ends with the blocks for this rank.
    pub fn exchange_counts(&mut self, tokens: usize, counts: &mut [u32]) -> Result<usize> {
        let ExchangePlan { layout, max_tokens, width, .. } = self.plan;
        counts.iter_mut().step_by(width).for_each(|count| *count = tokens as u32);
        self.group.run(Operation::all_to_all(&mut *counts).described_as(self.call))?;
        counts.chunks_exact(width).enumerate().try_fold(1, |rounds, (source, block)| {
            let (tokens, rows) = (block[0] as usize, block[1..].iter().map(|&rows| rows as usize));
            if tokens > max_tokens || rows.sum::<usize>() > tokens * layout.top_k {
                return Err(
                    PeerErrors(self.group.communicator()).violation(source, Violation::Counts)
                );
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

/// Something that no sound peer sends.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "`PeerErrors::violation` has the words")]
pub enum Violation {
    Counts,
    OutOfOrder,
    UnknownRank,
    Uncounted,
    Missing,
    Results,
}

/// Makes the errors that say what a peer did wrong. Ranks are those of the exchange's group.
#[derive(Clone, Copy)]
pub struct PeerErrors<'a>(pub &'a Communicator);

impl PeerErrors<'_> {
    /// It made another call.
    #[cold]
    pub fn mismatch(self, rank: usize, theirs: &Call, mine: &Call) -> Error {
        let remedy = "all ranks must make the same calls, with handles of the same dispatch";
        self.0.mismatch(rank, &called(theirs), &called(mine), remedy)
    }

    /// It dropped its exchange instead of making the call.
    #[cold]
    pub fn dropped(self, rank: usize, mine: &Call) -> Error {
        let remedy = "all ranks must make the same calls";
        self.0.mismatch(rank, "dropped the exchange", &called(mine), remedy)
    }

    /// It broke the protocol.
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
