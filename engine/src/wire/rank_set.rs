//! A set of ranks that is small on the wire.

use serde::{Deserialize, Serialize};

/// Some world ranks, as one bit each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankSet(Vec<u8>);

impl RankSet {
    pub(crate) fn of(ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut bits = Vec::new();
        for rank in ranks {
            bits.resize(bits.len().max(rank / 8 + 1), 0);
            bits[rank / 8] |= 1 << (rank % 8);
        }
        Self(bits)
    }

    /// Whether this is a subset of `other`.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.0.iter().enumerate().all(|(index, byte)| byte & !other.0.get(index).unwrap_or(&0) == 0)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> {
        (0..8 * self.0.len()).filter(|&rank| self.contains(rank))
    }

    pub(crate) fn contains(&self, rank: usize) -> bool {
        self.0.get(rank / 8).is_some_and(|byte| byte >> (rank % 8) & 1 == 1)
    }
}
