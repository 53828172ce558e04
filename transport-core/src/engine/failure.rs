//! What becomes of groups and tasks when something fails, here or on another rank.
//!
//! A group fails as a whole, on every member, with the first cause. The rank that finds the cause
//! tells all others before its own caller hears, so nobody can mistake its leaving for the cause.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use super::causes::{Causes, RankSet};
use super::context::{Context, GroupId};
use super::frame::violation;
use super::link::Recall;
use super::notice::Notice;
use super::panics;
use super::progress::Engine;
use super::shrink::Shrinking;
use crate::control::Event;
use crate::{Error, ErrorKind};

/// The most characters of a reason that cross the wire.
const REASON: usize = 2000;

pub(super) struct Failure {
    error: Error,
    /// Whether the rank is certain to take no further part. One that fell silent may be running.
    pub(super) dead: bool,
}

#[derive(Default)]
pub(super) struct Failures {
    /// Ranks that died, fell silent or aborted. No group that holds one can work.
    pub(super) ranks: BTreeMap<usize, Failure>,
    /// Ranks that have left, and whether a goodbye proves it.
    pub(super) left: BTreeMap<usize, bool>,
    /// Set once this rank itself is out of the job.
    pub(super) fatal: Option<Error>,
    pub(super) causes: Causes,
    pub(super) shrinking: HashMap<GroupId, Shrinking>,
}

impl Failures {
    /// Why one of `ranks` has failed, if any has.
    fn any_of(&self, ranks: &[usize]) -> Option<&Error> {
        ranks.iter().find_map(|rank| self.ranks.get(rank)).map(|failure| &failure.error)
    }
}

impl Engine {
    /// Opens a group. If a member has already failed, so has the group.
    pub(super) fn open_group(&mut self, mut context: Context) -> usize {
        let failed = self.failures.any_of(&context.members);
        context.failure = self.failures.fatal.as_ref().or(failed).cloned();
        self.ledger.contexts.insert(context)
    }

    /// Acts on what was found while links were being served. Returns whether there was anything.
    #[inline]
    pub(super) fn settle(&mut self) -> bool {
        let any = !self.ledger.faults.is_empty()
            || !self.ledger.stranded.is_empty()
            || !self.links.departed.is_empty();
        if any {
            self.settle_all();
        }
        any
    }

    #[cold]
    fn settle_all(&mut self) {
        while let Some(peer) = self.links.departed.pop() {
            self.links.tell(peer, &Notice::Farewell);
            self.left(peer, true);
            self.reconsider();
        }
        while !self.ledger.faults.is_empty() {
            let (group, error) = self.ledger.faults.remove(0);
            self.revoke(group, error);
        }
        for (task, error) in std::mem::take(&mut self.ledger.stranded) {
            if self.ledger.tasks.contains(task) {
                self.cancel(task, error);
            }
        }
    }

    /// Fails a group here and on all its members.
    pub(super) fn revoke(&mut self, group: usize, error: Error) {
        let context = &self.ledger.contexts.open[group];
        if context.failure.is_none() {
            self.announce(context.id, RankSet::of(context.members.iter().copied()), error);
        }
    }

    /// Tells every rank, this one last, that a group has failed.
    pub(super) fn announce(&mut self, group: GroupId, members: RankSet, error: Error) {
        let notice = Notice::Revoke { group, members, error };
        self.links.control.flood(&notice.encode());
        self.notice(self.links.me, notice);
    }

    fn fail_group(&mut self, group: usize, error: Error) {
        // Ending a task may close its group, and a caller may hold a list of them.
        let Some(context) = self.ledger.contexts.open.get_mut(group) else { return };
        if context.failure.is_none() {
            let size = context.members.len();
            panics::log(|| tracing::warn!("a group of {size} has failed: {error}"));
        }
        let (id, error) = (context.id, context.failure.get_or_insert(error).clone());
        let running =
            self.ledger.tasks.iter().filter(|(_, e)| e.context == group && e.outcome.is_none());
        for task in running.map(|(task, _)| task).collect::<Vec<_>>() {
            self.strike(task);
            self.finish(task, Err(error.clone()));
        }
        self.forget(id);
    }

    fn fail_groups(&mut self, error: &Error, affected: impl Fn(&Context) -> bool) {
        let groups = self.ledger.contexts.open.iter().filter(|(_, context)| affected(context));
        for group in groups.map(|(group, _)| group).collect::<Vec<_>>() {
            self.fail_group(group, error.clone());
        }
    }

    /// Removes every transfer of a task.
    fn strike(&mut self, task: usize) {
        self.ledger.from_any.retain(|receive| receive.owner.task != task);
        let group = self.ledger.contexts.open[self.ledger.tasks[task].context].id;
        for peer in self.links.talked_to.clone() {
            if self.links.get_mut(peer).is_some_and(|link| link.strike(task, &self.ledger)) {
                self.links.recall(peer, group, Recall::Calls);
            }
        }
    }

    /// Drops what peers sent for a group that is over.
    pub(super) fn forget(&mut self, group: GroupId) {
        for peer in self.links.talked_to.clone() {
            if let Some(link) = self.links.get_mut(peer) {
                link.forget(group);
            }
        }
    }

    /// Ends a task that nobody will wait for any longer. A receive that nothing has matched is
    /// simply withdrawn; anything else leaves peers stuck, so it fails the group.
    pub(super) fn cancel(&mut self, task: usize, error: Error) {
        let entry = &self.ledger.tasks[task];
        match (&entry.outcome, entry.committed) {
            (Some(_), _) => {}
            (None, true) => self.revoke(entry.context, error),
            (None, false) => {
                self.strike(task);
                self.finish(task, Err(error));
            }
        }
    }

    /// Takes this rank out of the job. `what` completes a sentence that begins with its name.
    pub(super) fn abort(&mut self, what: &str) {
        let (me, what) = (self.links.me, what.chars().take(REASON).collect::<String>());
        let message = format!("{} {what}", self.links.names.name(me));
        let error =
            self.failures.causes.explain(me, Error::new(ErrorKind::Aborted, message).blaming([me]));
        if self.failures.fatal.is_none() {
            self.links.control.flood(&Notice::Abort { error: error.clone() }.encode());
        }
        self.withdraw(error);
    }

    pub(super) fn withdraw(&mut self, error: Error) {
        let error = self.failures.fatal.get_or_insert(error).clone();
        self.fail_groups(&error, |_| true);
        self.links.shut_down();
    }

    fn rank_failed(&mut self, rank: usize, dead: bool, error: Error) {
        self.failures.causes.note(&error, RankSet::of(0..self.links.names.len()));
        let error =
            self.failures.ranks.entry(rank).or_insert(Failure { error, dead }).error.clone();
        self.fail_groups(&error, |context| context.members.contains(&rank));
        self.links.lose(rank, error);
    }

    fn left(&mut self, peer: usize, proven: bool) {
        *self.failures.left.entry(peer).or_default() |= proven;
        self.ledger.contexts.open.iter().for_each(|(_, context)| context.abandon(peer, None));
        let message = format!(
            "{} has left the job, but a call still needs it; all ranks must make the same calls",
            self.links.names.name(peer)
        );
        let error = Error::new(ErrorKind::RankFailed, message).blaming([peer]);
        self.cut_off(peer, self.failures.causes.explain(peer, error));
    }

    /// Stops talking to `peer`. Only groups that go on to need it fail.
    pub(super) fn cut_off(&mut self, peer: usize, error: Error) {
        self.links.lose(peer, error);
        self.strand(peer);
    }

    /// Ends the tasks that have transfers with `peer`, which is gone.
    pub(super) fn strand(&mut self, peer: usize) {
        if let (Some(link), Err(error)) = (self.links.get(peer), self.links.require(peer)) {
            self.ledger.stranded.extend(link.tasks().map(|task| (task, error.clone())));
            // It may have left because it made other calls, and that is the better explanation.
            self.audit(peer);
        }
    }

    /// Handles the control thread's events. Returns whether there were any.
    pub(super) fn read_mail(&mut self) -> bool {
        let mut events = Vec::new();
        self.links.control.take_events(&mut events);
        let any = !events.is_empty();
        for event in events {
            match event {
                Event::Message { from, payload } => match Notice::decode(&payload) {
                    Some(notice) => self.notice(from, notice),
                    None => self.cut_off(from, violation("an unreadable notice").blaming([from])),
                },
                Event::Left { rank, proven } => self.left(rank, proven),
                Event::Failed { rank, dead, error } => {
                    // A rank may exit because of a failure, but does not fall silent because of one.
                    let error =
                        if dead { self.failures.causes.explain(rank, error) } else { error };
                    self.rank_failed(rank, dead, error);
                }
                Event::Fenced { error } => self.withdraw(error),
            }
        }
        self.reconsider();
        self.links.flush(&mut self.ledger);
        any
    }

    fn notice(&mut self, from: usize, notice: Notice) {
        match notice {
            Notice::Address { address, nonce } => {
                if self.links.require(from).is_ok()
                    && self.failures.fatal.is_none()
                    && (!self.links.leaving || self.links.get(from).is_some())
                    && let Err(error) = self.links.join(from, &address, &nonce)
                {
                    // The peer would wait for an answer until its timeout.
                    self.abort(&format!("could not accept a connection: {error}"));
                }
            }
            Notice::Stalled { group, calls } => self.check_stall(from, group, &calls),
            Notice::RollCall { group } => {
                self.links.tell(from, &Notice::Present { group, position: self.position(group) });
            }
            Notice::Present { group, position } => {
                if let Some(index) = self.ledger.contexts.index(group) {
                    self.ledger.contexts.open[index].roll.insert(from, (position, Instant::now()));
                }
            }
            Notice::Revoke { group, members, error } => self.revoked(group, members, error),
            Notice::Broken { error } => self.cut_off(from, error),
            Notice::Abort { error } => self.rank_failed(from, true, error),
            Notice::Vote { group, vote } => {
                self.failures.shrinking.entry(group).or_default().agreement.hear(from, vote)
            }
            Notice::Leaving => self.links.see_off(from),
            Notice::Farewell => self.left(from, true),
            Notice::Recall => self.links.expect_recall(from),
            Notice::Parted { group, conduit } => {
                if let Some(index) = self.ledger.contexts.index(group) {
                    self.ledger.contexts.open[index].abandon(from, Some(conduit));
                }
            }
        }
    }

    fn revoked(&mut self, group: GroupId, members: RankSet, error: Error) {
        let is_member = members.contains(self.links.me);
        self.failures.causes.note(&error, members);
        let contexts = &mut self.ledger.contexts;
        if let Some(index) = contexts.index(group) {
            self.fail_group(index, error);
        } else if is_member && !contexts.dropped.contains_key(&group) {
            contexts.stillborn.entry(group).or_insert(error);
            self.forget(group);
        }
    }
}
