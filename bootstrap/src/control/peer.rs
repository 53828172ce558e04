//! What one rank knows about another.

use std::sync::Arc;
use std::time::Instant;

use super::lifeline::Lifelines;

/// Names a connection, and is never reused.
pub(super) type Link = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    Alive,
    /// It is gone, but another link may still hold its last words. They are awaited until `by`.
    Parting {
        sign: Sign,
        by: Instant,
    },
    Left,
    Dead,
    /// Silent or unreachable. It may yet be running.
    GivenUp,
}

/// How a rank was seen to go. A later variant overrules an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sign {
    /// Nothing of this job listens at its address, which does not say how it ended.
    Refusal,
    /// An established link was reset, which a death does, but so does a firewall.
    Reset,
    /// An established connection ended with a FIN and no goodbye.
    Rupture,
    Goodbye,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dial {
    Idle,
    Pending,
    RetryAt(Instant),
}

pub(super) struct Peer {
    pub fate: Fate,
    /// Two, if both ends dialled at once. Messages take the first, and so stay in order.
    pub links: Vec<Link>,
    pub dial: Dial,
    pub lifelines: Lifelines,
    /// Messages that wait for the first link.
    pub backlog: Vec<Arc<[u8]>>,
    /// When its silence began.
    pub heard: Instant,
    /// Whether the end of its link would prove nothing, until it has been heard from again.
    pub doubted: bool,
    /// Why the last dial came to nothing.
    pub setback: Option<String>,
}

impl Peer {
    pub(super) fn new(now: Instant) -> Self {
        let (links, lifelines, backlog, setback) = Default::default();
        Self {
            fate: Fate::Alive,
            links,
            dial: Dial::Idle,
            lifelines,
            backlog,
            heard: now,
            doubted: false,
            setback,
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.fate, Fate::Dead | Fate::GivenUp)
    }

    /// Whether anything more can come from it.
    pub(super) fn is_connected(&self) -> bool {
        !self.links.is_empty() || self.dial == Dial::Pending
    }

    /// Its links and its lifelines.
    pub(super) fn connections(&self) -> impl Iterator<Item = Link> {
        self.links.iter().chain(&self.lifelines.open).copied()
    }

    /// Records how it ended, and forgets whatever was still to be done for it.
    pub(super) fn end(&mut self, fate: Fate) {
        self.fate = fate;
        self.backlog = Vec::new();
        if self.dial != Dial::Pending {
            self.dial = Dial::Idle;
        }
    }
}

/// The ranks that `rank` dials at the start: those `2^k` ahead of it, except where the lower of
/// two ranks that are each that far ahead of the other does it.
pub(super) fn first_calls(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let steps = (0..usize::BITS).map(|k| 1 << k).take_while(move |&step: &usize| step < size);
    steps
        .filter(move |step| !(size - step).is_power_of_two() || rank + step < size)
        .map(move |step| (rank + step) % size)
}
