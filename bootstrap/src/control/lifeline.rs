//! Idle connections whose only job is to prove a death.
//!
//! The kernel ends a dead process's connection with a FIN, unless input was left unread, in which
//! case it sends a reset. A firewall sends resets too, so only a FIN is proof. A lifeline carries
//! nothing while both ends are members of the job, so at a death it always ends with a FIN.
//!
//! A proxy may end an idle connection with a FIN too. So a lifeline's end counts only if the link
//! beside it ends at about the same time, and otherwise the lifeline is replaced.

use std::time::Instant;

use super::peer::{Dial, Link};

/// The lifelines to one peer.
#[derive(Default)]
pub(super) struct Lifelines {
    /// Two, if each end keeps one to the other.
    pub open: Vec<Link>,
    /// When one last ended with a FIN.
    pub ended: Option<Instant>,
    /// `None` unless this rank is responsible for keeping one open.
    dial: Option<Dial>,
}

impl Lifelines {
    /// Makes this rank responsible for one. Returns whether it must now dial.
    pub(super) fn keep(&mut self) -> bool {
        let is_new = self.dial.is_none();
        self.dial.get_or_insert(Dial::Pending);
        is_new
    }

    /// Whether the one that this rank is responsible for, if any, is open.
    pub(super) fn is_complete(&self) -> bool {
        self.dial.is_none_or(|dial| dial == Dial::Idle)
    }

    pub(super) fn opened(&mut self, link: Link, dialled: bool) {
        self.open.push(link);
        if dialled {
            self.dial = Some(Dial::Idle);
        }
    }

    pub(super) fn dial_failed(&mut self, retry_at: Instant) {
        self.dial = Some(Dial::RetryAt(retry_at));
    }

    /// Forgets `link`, to be replaced at `retry_at`. Returns whether it was a lifeline.
    pub(super) fn lose(&mut self, link: Link, retry_at: Instant) -> bool {
        let Some(index) = self.open.iter().position(|&other| other == link) else { return false };
        self.open.swap_remove(index);
        if self.open.is_empty() && self.dial == Some(Dial::Idle) {
            self.dial_failed(retry_at);
        }
        true
    }

    /// When to dial again, if that is planned.
    pub(super) fn retry_at(&self) -> Option<Instant> {
        match self.dial {
            Some(Dial::RetryAt(at)) => Some(at),
            _ => None,
        }
    }

    /// Whether to dial again now. The dial then counts as under way.
    pub(super) fn begin_retry(&mut self, now: Instant) -> bool {
        let is_due = self.retry_at().is_some_and(|at| at <= now);
        if is_due {
            self.dial = Some(Dial::Pending);
        }
        is_due
    }
}
