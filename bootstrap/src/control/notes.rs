//! What travels on a control link, and what a rank remembers of what was flooded.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenon_transport_core::Error;

/// The most that `send` and `flood` carry.
pub const MAX_PAYLOAD: usize = 64 << 10;
pub(super) const MAX_NOTE: usize = MAX_PAYLOAD + 64;

/// How many bytes of past floods are replayed on a new link, counting `FLOOD_COST` more for each.
const HISTORY: usize = 1 << 20;
const FLOOD_COST: usize = 1 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Note {
    Beat,
    Message(Arc<[u8]>),
    Flood {
        origin: usize,
        number: u64,
        payload: Arc<[u8]>,
    },
    Failure {
        rank: usize,
        dead: bool,
        error: Error,
    },
    /// The last note on a link. The receiver closes it.
    Goodbye,
    /// The first note on a connection. The caller says what it is for, and the callee repeats it.
    Open(Role),
}

/// What a control connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Role {
    /// It carries every kind of note.
    Link,
    /// It carries only a rank's last words to its peer: a goodbye, or that the peer is given up.
    Lifeline,
}

/// Every failure and the latest floods, in the order in which they were heard.
#[derive(Default)]
pub(super) struct History {
    notes: VecDeque<Note>,
    bytes: usize,
    seen: HashMap<usize, Numbers>,
}

/// All numbers below `next`, and those that came early.
#[derive(Default)]
struct Numbers {
    next: u64,
    early: BTreeSet<u64>,
}

impl History {
    /// Whether this is the first sight of a flood.
    pub(super) fn is_new(&mut self, origin: usize, number: u64) -> bool {
        let Numbers { next, early } = self.seen.entry(origin).or_default();
        let new = number >= *next && early.insert(number);
        while early.remove(next) {
            *next += 1;
        }
        new
    }

    pub(super) fn push(&mut self, note: Note) {
        self.bytes += cost(&note);
        self.notes.push_back(note);
        while self.bytes > HISTORY
            && let Some(oldest) = self.notes.iter().position(|note| cost(note) > 0)
        {
            self.bytes -= self.notes.remove(oldest).as_ref().map_or(0, cost);
        }
    }

    pub(super) fn notes(&self) -> impl Iterator<Item = &Note> {
        self.notes.iter()
    }

    /// The news that `rank` has failed, if it has.
    pub(super) fn verdict_on(&self, rank: usize) -> Option<&Note> {
        self.notes()
            .find(|note| matches!(note, Note::Failure { rank: failed, .. } if *failed == rank))
    }
}

fn cost(note: &Note) -> usize {
    match note {
        Note::Flood { payload, .. } => FLOOD_COST + payload.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use tenon_test_support::golden::{assert_variants, error};

    use super::*;

    #[test]
    fn notes_keep_their_bytes() {
        assert_variants(&[
            (Note::Beat, "00"),
            (Note::Message([9].into()), "01 0109"),
            (Note::Flood { origin: 3, number: 4, payload: [9].into() }, "02 03 04 0109"),
            (Note::Failure { rank: 3, dead: true, error: error() }, "03 03 01 0701650102"),
            (Note::Goodbye, "04"),
            (Note::Open(Role::Lifeline), "05 01"),
        ]);
    }
}
