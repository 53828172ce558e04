//! What becomes of groups and tasks when something fails, here or on another rank.
//!
//! A group fails as a whole, on every member, with the first cause. The rank that finds the cause
//! tells all others before its own caller hears, so nobody can mistake its leaving for the cause.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use tenon_bootstrap::control::Event;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::context::{Context, GroupId, Remains};
use super::frame::violation;
use super::link::Recall;
use super::notice::Notice;
use super::panics;
use super::progress::Engine;
use super::rank_set::RankSet;
use super::shrink::Shrinking;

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
    /// Ranks whose data connection with this one has broken.
    pub(super) cut: BTreeSet<usize>,
    /// For each family of groups, the ranks that failed to make theirs, and why.
    absent: HashMap<GroupId, BTreeMap<usize, Error>>,
    /// Set once this rank itself is out of the job.
    pub(super) fatal: Option<Error>,
    pub(super) shrinking: HashMap<GroupId, Shrinking>,
}

impl Failures {
    /// Why one of `ranks` has failed, if any has.
    fn any_of(&self, ranks: &[usize]) -> Option<&Error> {
        ranks.iter().find_map(|rank| self.ranks.get(rank)).map(|failure| &failure.error)
    }

    /// Why a member of `context` will never make that group, if one will not.
    fn absence_from(&self, context: &Context) -> Option<&Error> {
        let absent = self.absent.get(&context.family)?;
        context.members.iter().find_map(|rank| absent.get(rank))
    }

    /// Whether `rank` has failed or left.
    pub(super) fn is_gone(&self, rank: usize) -> bool {
        self.ranks.contains_key(&rank) || self.left.contains_key(&rank)
    }

    /// Whether `rank` has left or is dead, and so will receive nothing more.
    pub(super) fn has_ended(&self, rank: usize) -> bool {
        self.left.contains_key(&rank) || self.ranks.get(&rank).is_some_and(|failure| failure.dead)
    }
}

impl Engine {
    /// Opens a group. If a member has already failed, so has the group.
    pub(super) fn open_group(&mut self, mut context: Context) -> usize {
        let failed =
            self.failures.any_of(&context.members).or(self.failures.absence_from(&context));
        context.failure = self.failures.fatal.as_ref().or(failed).cloned();
        self.ledger.contexts.insert(context)
    }

    /// Acts on what was found while links were being served. Returns whether there was anything.
    #[inline]
    pub(super) fn settle(&mut self) -> bool {
        let any = !self.ledger.faults.is_empty()
            || !self.ledger.stranded.is_empty()
            || !self.links.departed.is_empty()
            || !self.links.exhausted.is_empty();
        if any {
            self.settle_all();
        }
        any
    }

    #[cold]
    fn settle_all(&mut self) {
        while let Some(peer) = self.links.departed.pop() {
            self.see_out(peer);
        }
        while let Some(peer) = self.links.exhausted.pop() {
            self.strand(peer);
            self.retry_salvage();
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

    /// Tells every rank that this one will make no group of `family`. The call that makes them may
    /// have succeeded elsewhere, and those members would wait for this rank until their timeout.
    pub(super) fn forgo(&mut self, family: GroupId, error: Error) {
        let absent = self.failures.absent.entry(family).or_default();
        if absent.insert(self.links.me, error.clone()).is_none() {
            self.links.control.flood(&Notice::Absent { family, error }.encode());
        }
    }

    fn fail_group(&mut self, group: usize, error: Error) {
        // Ending a task may close its group, and a caller may hold a list of them.
        let Some(context) = self.ledger.contexts.open.get_mut(group) else { return };
        if context.failure.is_none() {
            let size = context.members.len();
            panics::log(|| tracing::warn!("a group of {size} has failed: {error}"));
        }
        let error = context.failure.get_or_insert(error).clone();
        let remains =
            if self.failures.fatal.is_some() { Remains::Nothing } else { Remains::after(&error) };
        self.keep_at_most(group, remains);
        let running =
            self.ledger.tasks.iter().filter(|(_, e)| e.context == group && e.outcome.is_none());
        for task in running.map(|(task, _)| task).collect::<Vec<_>>() {
            if remains == Remains::Nothing {
                self.strike(task);
                self.finish(task, Err(error.clone()));
            } else {
                self.ledger.schedule(task);
            }
        }
    }

    fn fail_groups(&mut self, error: &Error, affected: impl Fn(&Context) -> bool) {
        let groups = self.ledger.contexts.open.iter().filter(|(_, context)| affected(context));
        for group in groups.map(|(group, _)| group).collect::<Vec<_>>() {
            self.fail_group(group, error.clone());
        }
    }

    /// Removes every transfer of a task.
    pub(super) fn strike(&mut self, task: usize) {
        self.hold_place(task);
        self.ledger.from_any.retain(|receive| receive.owner.task != task);
        let group = self.ledger.contexts.open[self.ledger.tasks[task].context].id;
        for peer in self.links.talked_to.clone() {
            if self.links.get_mut(peer).is_some_and(|link| link.strike(task, &self.ledger)) {
                self.links.recall(peer, group, Recall::Calls);
            }
        }
        if !self.ledger.requeued.is_empty() {
            self.ledger.requeued.strike(task);
            self.offer_requeued();
        }
    }

    /// Drops what peers sent for a group that is over, and that no call can receive any longer.
    pub(super) fn forget(&mut self, group: GroupId) {
        let remains = self.ledger.contexts.remains(group);
        if remains == Remains::Nothing {
            self.ledger.requeued.forget(group);
        }
        for peer in self.links.talked_to.clone() {
            if let Some(link) = self.links.get_mut(peer) {
                link.forget(group, remains);
            }
        }
    }

    /// Ends a task that nobody will wait for any longer. A receive that nothing has matched is
    /// simply withdrawn; anything else leaves peers stuck, so it fails the group.
    pub(super) fn cancel(&mut self, task: usize, error: Error) {
        let entry = &self.ledger.tasks[task];
        let group = entry.context;
        if entry.outcome.is_none() && entry.committed {
            self.revoke(group, error.clone());
        }
        // Failing the group may have ended the task, and even freed it.
        if self.ledger.tasks.get(task).is_some_and(|entry| entry.outcome.is_none()) {
            let failure = self.ledger.contexts.open[group].failure.clone();
            self.strike(task);
            self.finish(task, Err(failure.unwrap_or(error)));
        }
    }

    /// Takes this rank out of the job. `what` completes a sentence that begins with its name.
    pub(super) fn abort(&mut self, what: &str) {
        let (me, what) = (self.links.me, what.chars().take(REASON).collect::<String>());
        let message = format!("{} {what}", self.links.names.name(me));
        let error = Error::new(ErrorKind::Aborted, message).blaming([me]);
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
        let error =
            self.failures.ranks.entry(rank).or_insert(Failure { error, dead }).error.clone();
        self.fail_groups(&error, |context| context.members.contains(&rank));
        match Remains::after(&error) {
            Remains::Nothing => self.links.lose(rank, error),
            _ => self.links.drain(rank, error, dead, &mut self.ledger),
        }
    }

    /// Notes that `peer` takes no further part. Calls that need it fail with `error`.
    pub(super) fn left(&mut self, peer: usize, proven: bool, error: Error) {
        *self.failures.left.entry(peer).or_default() |= proven;
        self.ledger.contexts.open.iter().for_each(|(_, context)| context.abandon(peer, None));
        self.links.drain(peer, error, proven, &mut self.ledger);
        self.strand(peer);
        self.retry_salvage();
    }

    /// Stops talking to `peer`. Only groups that go on to need it fail.
    pub(super) fn cut_off(&mut self, peer: usize, error: Error) {
        self.links.drain(peer, error, false, &mut self.ledger);
        self.failures.cut.insert(peer);
        self.strand(peer);
        self.retry_salvage();
        for task in Vec::from_iter(self.ledger.from_any.iter().map(|receive| receive.owner.task)) {
            if let Err(error) = self.require_all_members(self.ledger.tasks[task].context) {
                self.ledger.stranded.push((task, error));
            }
        }
    }

    /// Fails if the connection to a live member of `group` has broken. A receive from any rank must
    /// not wait then, since its message may be the one that was lost.
    #[inline]
    pub(super) fn require_all_members(&self, group: usize) -> Result<()> {
        let members = &self.ledger.contexts.open[group].members;
        let cut = self.failures.cut.iter().copied();
        cut.filter(|peer| members.contains(peer) && !self.failures.is_gone(*peer))
            .try_for_each(|peer| self.links.require(peer))
    }

    /// Ends the tasks whose transfers with `peer`, which is gone or leaving, can never complete.
    pub(super) fn strand(&mut self, peer: usize) {
        let Some(link) = self.links.get(peer).filter(|_| !self.links.is_draining(peer)) else {
            return;
        };
        let (tasks, error): (Vec<_>, _) = match self.links.require(peer) {
            Err(error) => (link.tasks().collect(), error),
            Ok(()) => (link.unmatchable().collect(), self.has_left(peer)),
        };
        self.ledger.stranded.extend(tasks.into_iter().map(|task| (task, error.clone())));
        // It may have left because it made other calls, and that is the better explanation.
        self.audit(peer);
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
                Event::Left { rank, proven } => self.left(rank, proven, self.has_left(rank)),
                Event::Failed { rank, dead, error } => self.rank_failed(rank, dead, error),
                Event::Fenced { error } => self.withdraw(error),
            }
        }
        self.reconsider();
        self.links.flush(&mut self.ledger);
        self.news |= self.departure.waiting > 0;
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
            // The peer has read all that this rank sent, and is done with it.
            Notice::Farewell => self.left(from, true, self.has_left(self.links.me)),
            Notice::Recall => self.links.expect_recall(from),
            Notice::Parted { group, conduit } => {
                if let Some(index) = self.ledger.contexts.index(group) {
                    self.ledger.contexts.open[index].abandon(from, Some(conduit));
                }
            }
            Notice::Closed { group, tally } => {
                self.compare_tally(from, group, tally);
                self.links.tell(from, &Notice::Compared);
            }
            Notice::Compared => {
                let comparing = &mut self.departure.comparing;
                if let Some(index) = comparing.iter().position(|&peer| peer == from) {
                    comparing.swap_remove(index);
                }
            }
            Notice::Absent { family, error } => {
                self.fail_groups(&error, |open| {
                    open.family == family && open.members.contains(&from)
                });
                self.failures.absent.entry(family).or_default().insert(from, error);
            }
            Notice::Ping { promised } => self.links.answer_ping(from, promised),
            Notice::Pong { device } => self.links.note_pong(from, device),
        }
    }

    fn revoked(&mut self, group: GroupId, members: RankSet, error: Error) {
        let is_member = members.contains(self.links.me);
        let contexts = &mut self.ledger.contexts;
        if let Some(index) = contexts.index(group) {
            self.fail_group(index, error);
        } else if let Some(closed) = contexts.closed.get_mut(&group) {
            if std::mem::take(&mut closed.is_sound) && error.kind() == ErrorKind::Mismatch {
                self.departure.unreported.push((group, error));
            }
        } else if is_member {
            contexts.stillborn.entry(group).or_insert(error);
            self.forget(group);
        }
    }
}
