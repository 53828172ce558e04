//! What a rank called, in a form that travels with every message and is compared on arrival.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// How many of a group's latest calls a rank remembers.
const REMEMBERED: usize = 64;

/// Everything about a call that all ranks must agree on. The engine only compares it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Call {
    /// The number of elements.
    pub count: u64,
    /// The root's rank in the group.
    pub root: u32,
    /// The size of one element in bytes.
    pub element_size: u32,
    /// A hash of the counts, where they differ by rank.
    pub counts_hash: u32,
    /// Which collective.
    pub kind: u8,
    /// The element type.
    pub dtype: u8,
    /// The reduction.
    pub op: u8,
    /// The algorithm.
    pub algorithm: u8,
}

impl Call {
    /// Stands in a rank's history for a collective that it refused to make.
    pub const REFUSED: Self = Self {
        kind: u8::MAX,
        count: 0,
        root: 0,
        element_size: 0,
        counts_hash: 0,
        dtype: 0,
        op: 0,
        algorithm: 0,
    };
}

/// A call and its place in its group's history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Stamp {
    pub(crate) call: Call,
    /// The call's number in its group. It wraps.
    pub(crate) seq: u32,
    /// A hash of all the calls before. A rank can finish a rooted call without hearing from the
    /// others; if that call differed, this exposes it at the next one.
    pub(crate) history: u32,
}

/// The collective calls that this rank has made on one group.
#[derive(Debug)]
pub(crate) struct CallLog {
    latest: [Stamp; REMEMBERED],
    calls: u64,
    history: u32,
}

impl CallLog {
    pub(crate) fn new() -> Self {
        Self { latest: [Stamp::default(); REMEMBERED], calls: 0, history: 0 }
    }

    /// How many calls have been recorded.
    pub(crate) fn calls(&self) -> u64 {
        self.calls
    }

    /// Appends a call to the history, and returns its stamp.
    #[inline]
    pub(crate) fn record(&mut self, call: Call) -> Stamp {
        let stamp = Stamp { call, seq: self.calls as u32, history: self.history };
        self.latest[stamp.seq as usize % REMEMBERED] = stamp;
        self.calls += 1;
        let words: [u64; 3] = bytemuck::cast(call);
        self.history = (words.into_iter().fold(self.history.into(), mix) >> 32) as u32;
        stamp
    }

    /// This rank's call numbered `seq`, if it has been made and is still remembered.
    pub(crate) fn get(&self, seq: u32) -> Option<Stamp> {
        let age = (self.calls as u32).wrapping_sub(seq) as usize;
        let known = (1..=REMEMBERED.min(self.calls as usize)).contains(&age);
        known.then(|| self.latest[seq as usize % REMEMBERED])
    }

    pub(crate) fn last(&self) -> Option<Stamp> {
        self.get((self.calls as u32).wrapping_sub(1))
    }

    /// The remembered calls up to and including `seq`, oldest first.
    pub(crate) fn up_to(&self, seq: u32) -> Vec<Stamp> {
        (0..REMEMBERED as u32).rev().filter_map(|back| self.get(seq.wrapping_sub(back))).collect()
    }

    /// The number of the call `seq` as people count, from one and without wrapping.
    pub(crate) fn ordinal(&self, seq: u32) -> u64 {
        self.calls.saturating_sub((self.calls as u32).wrapping_sub(seq).into()) + 1
    }
}

/// Mixes `word` into `hash`, the same way on every rank. Not for use against an adversary.
#[inline]
pub fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counting(count: u64) -> Call {
        Call { count, ..Call::default() }
    }

    #[test]
    fn a_call_that_differed_shows_in_every_later_stamp() {
        let (mut a, mut b) = (CallLog::new(), CallLog::new());
        a.record(counting(1));
        b.record(counting(2));
        for _ in 0..1000 {
            assert_ne!(a.record(counting(3)).history, b.record(counting(3)).history);
        }
    }

    #[test]
    fn calls_are_found_across_the_wrap_of_their_numbers() {
        let mut log = CallLog { calls: u64::from(u32::MAX), ..CallLog::new() };
        let (before, after) = (log.record(counting(1)), log.record(counting(2)));
        assert_eq!((log.get(u32::MAX), log.get(0), log.get(1)), (Some(before), Some(after), None));
        assert_eq!(log.ordinal(0), (1 << 32) + 1);
    }
}
