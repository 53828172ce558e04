//! How frames and control messages name a group.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::mix;

/// A group's name on the wire. All members derive it from what they agreed on to make the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable, Serialize, Deserialize)]
#[repr(transparent)]
pub(crate) struct GroupId(u64);

impl GroupId {
    pub(crate) const WORLD: Self = Self(1);

    /// A number that also tells it from the groups of other worlds than the one named `world`.
    pub(crate) fn within(self, world: u64) -> u64 {
        mix(self.0, world)
    }

    /// The name of a child group, as a hash of this one and `words`.
    pub(crate) fn derive(self, words: impl IntoIterator<Item = u64>) -> Self {
        Self(words.into_iter().fold(self.0, mix))
    }
}
