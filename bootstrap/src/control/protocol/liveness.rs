//! Liveness connections: idle connections whose only job is to prove a death.
//!
//! The kernel ends a dead process's connection with a FIN, unless input was left unread, in which
//! case it sends a reset. A firewall sends resets too, so only a FIN is proof. A link may have
//! unread heartbeats, but a liveness connection carries nothing while both ranks are members of the
//! job, so at a death it always ends with a FIN.
//!
//! A proxy may end an idle connection with a FIN too. So that FIN counts only if the link to the
//! same peer ends at about the same time. Otherwise the liveness connection is replaced.

use std::time::Instant;

use super::peer::{ConnectionId, Dial};

/// The liveness connections to one peer.
#[derive(Default)]
pub(super) struct Liveness {
    /// Two, if each end keeps one to the other.
    pub open: Vec<ConnectionId>,
    /// When one last ended with a FIN.
    pub ended: Option<Instant>,
    /// `None` unless this rank is responsible for keeping one open.
    dial: Option<Dial>,
}

impl Liveness {
    /// Makes this rank responsible for keeping one open. Returns whether it must now dial.
    pub(super) fn maintain(&mut self) -> bool {
        let is_new = self.dial.is_none();
        self.dial.get_or_insert(Dial::Pending);
        is_new
    }

    /// Whether the one that this rank is responsible for, if any, is open.
    pub(super) fn is_complete(&self) -> bool {
        self.dial.is_none_or(|dial| dial == Dial::Idle)
    }

    pub(super) fn opened(&mut self, link: ConnectionId, dialled: bool) {
        self.open.push(link);
        if dialled {
            self.dial = Some(Dial::Idle);
        }
    }

    pub(super) fn dial_failed(&mut self, retry_at: Instant) {
        self.dial = Some(Dial::RetryAt(retry_at));
    }

    /// Forgets `link`, and plans to dial its replacement at `retry_at` if one is needed. Returns
    /// `false` if `link` is not a liveness connection.
    pub(super) fn forget(&mut self, link: ConnectionId, retry_at: Instant) -> bool {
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
