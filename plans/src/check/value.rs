//! The symbolic values that the checker runs plans on, and the results that each collective must
//! give.
//!
//! A *contribution* is one block of one rank's input. A value is a multiset of contributions, kept
//! as their number and the sum of their hashes. That takes the same room on any number of ranks,
//! and two different values compare equal with a chance of 2^-64.

use super::{BrokenRule, Call, require};
use crate::{Collective, Form};

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Value {
    hash: u64,
    count: usize,
    /// Whether the reduction has been finished, which for an average divides it.
    complete: bool,
    /// The most times that one of its contributions has been packed.
    packings: u8,
}

impl Value {
    /// What `rank` supplies as `block`.
    #[inline]
    pub(super) fn of(rank: usize, block: usize) -> Self {
        let hash = splitmix64((rank as u64) << 32 | block as u64);
        Self { hash, count: 1, ..Self::default() }
    }

    #[inline]
    fn plus(self, other: Self) -> Self {
        let (hash, count) =
            (self.hash.wrapping_add(other.hash), self.count.saturating_add(other.count));
        Self { hash, count, complete: false, packings: self.packings.max(other.packings) }
    }

    pub(super) fn reduce(self, other: Self) -> Result<Self, BrokenRule> {
        require!(!self.complete && !other.complete, Completion, "an operand is already complete");
        Ok(self.plus(other))
    }

    pub(super) fn finish(self, ranks: usize) -> Result<Self, BrokenRule> {
        let Self { count, complete, .. } = self;
        require!(!complete, Completion, "it is already complete");
        require!(count == ranks, Contribution, "it has {count} contributions from {ranks} ranks");
        Ok(Self { complete: true, ..self })
    }

    /// What a merge leaves when it stores this in `form`.
    pub(super) fn store(self, form: Form, call: &Call<'_>) -> Result<Self, BrokenRule> {
        match form {
            Form::Element => self.finish(call.ranks()),
            Form::Wide => Ok(self),
            Form::Packed(ranks) => {
                let (count, most) = (self.count, call.packings);
                require!(count == ranks as usize, Contribution, "it has {count} contributions");
                require!(self.packings < most, Rounding, "it may be packed only {most} times");
                Ok(Self { packings: self.packings + 1, ..self })
            }
        }
    }

    /// Adds the operand that must be the contribution of `rank` to a fold of `block`.
    pub(super) fn fold(self, operand: Self, rank: usize, block: usize) -> Result<Self, BrokenRule> {
        require!(operand == Self::of(rank, block), Order, "operand {rank} is not rank {rank}'s");
        Ok(self.plus(operand))
    }
}

/// What the outputs must hold at the end.
pub(super) struct Results<'a> {
    call: &'a Call<'a>,
    /// The reduction of each block. Empty unless the collective reduces.
    totals: Vec<Value>,
}

impl<'a> Results<'a> {
    pub(super) fn new(call: &'a Call<'a>) -> Self {
        let total = |block| {
            (0..call.ranks()).map(|rank| Value::of(rank, block)).fold(Value::default(), Value::plus)
        };
        let reduced = if call.collective.reduces() { call.blocks } else { 0 };
        Self { call, totals: (0..reduced).map(total).collect() }
    }

    /// Checks the `value` that `rank` ends with in `block` of its output.
    pub(super) fn check_result(
        &self,
        rank: usize,
        block: usize,
        value: Value,
    ) -> Result<(), BrokenRule> {
        use Collective::*;
        let expected = match self.call.collective {
            AllReduce | Reduce | ReduceScatter => self.totals[block],
            Broadcast | Scatter => Value::of(self.call.root, block),
            AllGather | Gather => Value::of(block, block),
            AllToAll => Value::of(block, rank),
            Barrier => return Ok(()),
        };
        let (has, needs) = (value.count, expected.count);
        require!(
            has == needs,
            Contribution,
            "output[{block}] ends with {has} contributions instead of {needs}"
        );
        require!(
            value.hash == expected.hash,
            Contribution,
            "output[{block}] ends with the wrong data"
        );
        let complete = value.complete || !self.call.collective.reduces();
        require!(complete, Completion, "output[{block}] is never completed");
        Ok(())
    }
}

/// The output function of the SplitMix64 generator. It is far from linear, so the sums of two
/// different sets of its values are all but sure to differ.
#[inline]
fn splitmix64(seed: u64) -> u64 {
    let state = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ state >> 31
}
