//! Tells a rank that left because of a failure from one that is itself the failure.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::Error;

/// A rank that goes this soon after one of its groups failed is taken to have gone because of it.
const AFTERMATH: Duration = Duration::from_secs(10);
const REMEMBERED: usize = 64;

/// Some of the world's ranks, as one bit each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct RankSet(Vec<u8>);

impl RankSet {
    pub(super) fn of(ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut bits = Vec::new();
        for rank in ranks {
            bits.resize(bits.len().max(rank / 8 + 1), 0);
            bits[rank / 8] |= 1 << (rank % 8);
        }
        Self(bits)
    }

    pub(super) fn is_within(&self, other: &Self) -> bool {
        self.0.iter().enumerate().all(|(index, byte)| byte & !other.0.get(index).unwrap_or(&0) == 0)
    }

    pub(super) fn contains(&self, rank: usize) -> bool {
        self.0.get(rank / 8).is_some_and(|byte| byte >> (rank % 8) & 1 == 1)
    }
}

/// The latest failures, oldest first, each with the ranks that it struck.
#[derive(Default)]
pub(super) struct Causes(VecDeque<(Error, RankSet, Instant)>);

impl Causes {
    pub(super) fn note(&mut self, error: &Error, struck: RankSet) {
        self.0.retain(|(_, _, when)| when.elapsed() <= AFTERMATH);
        if self.0.len() < REMEMBERED {
            self.0.push_back((error.clone(), struck, Instant::now()));
        }
    }

    /// The survivors have recovered, so whoever goes next does so for a new reason.
    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// `error` says that `rank` is gone. Puts the blame on what made it go, if something did.
    pub(super) fn explain(&self, rank: usize, error: Error) -> Error {
        let mut causes = self.0.iter().filter(|(_, _, when)| when.elapsed() <= AFTERMATH);
        causes.find(|(_, struck, _)| struck.contains(rank)).map_or(error.clone(), |(cause, ..)| {
            let message = format!("{cause} (after that, {error})");
            Error::new(cause.kind(), message).blaming(cause.ranks().iter().copied())
        })
    }
}
