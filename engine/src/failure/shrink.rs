//! Carries each [agreement](super::agreement) over the control plane, and reads its verdict.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tenon_transport_core::{Error, ErrorKind, Result};

use super::agreement::{Agreement, Verdict};
use crate::scheduler::Scheduler;
use crate::task::{Io, Task};
use crate::wire::{ControlMessage, GroupId, RankSet, Vote};

/// The agreements that this rank has joined or heard of, each named after its group.
/// One outlives its group, since a slower rank may still ask what was decided.
#[derive(Default)]
pub(crate) struct Agreements(HashMap<GroupId, Shrinking>);

/// One agreement, and the state of the `shrink` call that waits for it.
#[derive(Default)]
struct Shrinking {
    agreement: Agreement,
    has_verdict: Arc<AtomicBool>,
    /// Whether the caller has been given the new group.
    is_claimed: bool,
}

/// A task that completes when a flag is raised.
struct AwaitVerdict(Arc<AtomicBool>);

// SAFETY: it makes no transfers.
unsafe impl Task for AwaitVerdict {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        io.activity.polls = true;
        Ok(self.0.load(Relaxed))
    }
}

/// The error that fails a group which is shrunk before it has failed.
///
/// If a member has left, the error must say so. That makes it a `RankFailed`, after which the other
/// members can still receive what that rank had sent them.
pub(crate) fn reason_to_shrink(scheduler: &Scheduler, members: &[usize]) -> Error {
    let Scheduler { ranks, connections, .. } = scheduler;
    let has_left = |&&rank: &&usize| {
        ranks.left(rank).is_some() || connections.get(rank).is_some_and(|link| link.is_closing)
    };
    if let Some(&rank) = members.iter().find(has_left) {
        return connections.left_error(rank);
    }
    let me = connections.names.name(connections.me);
    Error::new(ErrorKind::Aborted, format!("{me} is shrinking the group; call shrink too"))
}

impl Agreements {
    /// Takes part in the agreement named `group`. The task completes once there is a verdict.
    pub(crate) fn join(
        &mut self,
        scheduler: &Scheduler,
        group: GroupId,
        members: &[usize],
    ) -> Box<dyn Task> {
        let Scheduler { ranks, connections, .. } = scheduler;
        let is_cut = |&rank: &usize| connections.require(rank).is_err() && !ranks.is_gone(rank);
        let unreachable = RankSet::of(members.iter().copied().filter(is_cut));
        let shrinking = self.0.entry(group).or_default();
        shrinking.agreement.join(connections.me, members, unreachable);
        let task = Box::new(AwaitVerdict(shrinking.has_verdict.clone()));
        self.reconsider(scheduler);
        task
    }

    /// Tells the `members` that this rank takes no part in the agreement named `group`.
    pub(crate) fn refuse(&mut self, scheduler: &Scheduler, group: GroupId, members: &[usize]) {
        let agreement = &mut self.0.entry(group).or_default().agreement;
        agreement.join(scheduler.connections.me, members, RankSet::default());
        agreement.refuse();
        self.reconsider(scheduler);
    }

    /// Whether the agreement has ended in a decision and not in a refusal, if in either.
    pub(crate) fn is_decided(&self, group: GroupId) -> Option<bool> {
        match self.0.get(&group)?.agreement.verdict()? {
            Verdict::Survivors(_) => Some(true),
            Verdict::Refused => Some(false),
            Verdict::Outnumbered(_) | Verdict::ExcludedBy(_) => None,
        }
    }

    pub(crate) fn on_vote(&mut self, peer: usize, group: GroupId, vote: Vote) {
        self.0.entry(group).or_default().agreement.on_vote(peer, vote);
    }

    /// Moves every agreement on, after a vote or news of a rank, and sends the votes that follow.
    pub(crate) fn reconsider(&mut self, scheduler: &Scheduler) {
        let Scheduler { ranks, connections, .. } = scheduler;
        for (&group, Shrinking { agreement, has_verdict, .. }) in &mut self.0 {
            agreement.reconsider(|rank| ranks.failed(rank), |rank| ranks.left(rank));
            for (to, vote) in agreement.outbox.drain(..) {
                connections.send_control(to, &ControlMessage::Vote { group, vote });
            }
            has_verdict.store(agreement.verdict().is_some(), Relaxed);
        }
    }

    /// The survivors of `group`, if they are decided and two of them have no data connection.
    pub(crate) fn survivors_with_a_cut(&self, group: GroupId) -> Option<Vec<usize>> {
        let agreement = &self.0.get(&group)?.agreement;
        match agreement.verdict()? {
            Verdict::Survivors(survivors) => agreement.cut.map(|_| survivors.clone()),
            _ => None,
        }
    }

    /// The survivors of `group`, once a wait of at most `limit` for them has ended with `waited`.
    /// Errors are in the name of `call`.
    pub(crate) fn survivors(
        &mut self,
        scheduler: &mut Scheduler,
        (call, group): (&str, GroupId),
        waited: Result<()>,
        limit: Duration,
    ) -> Result<Vec<usize>> {
        let Scheduler { connections, unreported, .. } = scheduler;
        let Shrinking { agreement, is_claimed, .. } = self.0.entry(group).or_default();
        let names = |ranks: &[usize]| {
            Vec::from_iter(ranks.iter().map(|&rank| connections.names.name(rank))).join(", ")
        };
        let (kind, ranks, message) = match (waited, agreement.verdict()) {
            (Err(error), _) if error.kind() != ErrorKind::Timeout => return Err(error),
            (_, Some(Verdict::Survivors(survivors))) if !*is_claimed => {
                let Some(ends) = agreement.cut else {
                    *is_claimed = true;
                    return Ok(survivors.clone());
                };
                let message = format!(
                    "the data connection between {} and {} is broken, though both live; check the \
                     network and the firewall, and restart the job",
                    names(&ends[..1]),
                    names(&ends[1..]),
                );
                unreported.blamed.extend(ends);
                (ErrorKind::Transport, ends.to_vec(), message)
            }
            (_, Some(Verdict::Survivors(_))) => (
                ErrorKind::InvalidArgument,
                Vec::new(),
                "this group has been shrunk; shrink the new one".into(),
            ),
            (_, Some(Verdict::Outnumbered(silent))) => {
                let message = format!(
                    "this side has no majority, and {} may be running still; restart the job",
                    names(silent)
                );
                (ErrorKind::Fenced, silent.clone(), message)
            }
            (_, Some(&Verdict::ExcludedBy(rank))) => (
                ErrorKind::Fenced,
                vec![connections.me],
                format!("{} has gone on without this rank", names(&[rank])),
            ),
            (_, None | Some(Verdict::Refused)) => {
                let awaited: Vec<_> = agreement.awaited().collect();
                let message = format!(
                    "timed out after {limit:?} waiting for {}; every survivor must call it",
                    names(&awaited)
                );
                (ErrorKind::Timeout, awaited, message)
            }
        };
        Err(Error::new(kind, message)
            .blaming(ranks)
            .during(format!("{call} on rank {}", connections.me)))
    }
}
