//! Finds which rank was the last to begin each collective.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::files::{CollectiveId, RankFile, Span, Time};

pub(super) struct Arrivals(HashMap<CollectiveId, Last>);

/// The last member to begin a collective.
#[derive(Clone, Copy)]
pub(super) struct Last {
    pub(super) rank: usize,
    pub(super) time: Time,
    /// When the last of the others began it.
    before: Option<Time>,
}

impl Arrivals {
    pub(super) fn of(files: &[RankFile]) -> Result<Self> {
        let mut all = HashMap::new();
        for file in files {
            file.visit(|span| {
                let this = Last { rank: file.header.rank, time: span.begin, before: None };
                if let Some(id) = span.collective() {
                    all.entry(id).and_modify(|last: &mut Last| last.add(this)).or_insert(this);
                }
                Ok(())
            })?;
        }
        Ok(Self(all))
    }

    /// The last to begin the collective of `span`, if more than one rank began it.
    pub(super) fn last(&self, span: &Span) -> Option<Last> {
        self.0.get(&span.collective()?).copied().filter(|last| last.before.is_some())
    }

    /// Each rank that was ever last, how often, and for how long in all it alone was missing. The
    /// longest comes first.
    pub(super) fn lateness(&self) -> Vec<(usize, u64, Time)> {
        let mut totals = BTreeMap::new();
        for last in self.0.values() {
            if let Some(before) = last.before {
                let (_, times, delay) = totals.entry(last.rank).or_insert((last.rank, 0, 0));
                (*times, *delay) = (*times + 1, *delay + last.time - before);
            }
        }
        let mut ranks = Vec::from_iter(totals.into_values());
        ranks.sort_by_key(|&(.., delay)| Reverse(delay));
        ranks
    }
}

impl Last {
    fn add(&mut self, other: Self) {
        let before = self.before.max(Some(self.time.min(other.time)));
        *self = Self { before, ..if other.time > self.time { other } else { *self } };
    }
}
