//! Delivers the messages that had been sent before a group lost a rank.
//!
//! A sender whose call has returned may die or exit at once, and its message must still arrive. So
//! a task on such a group is still advanced. It succeeds if all that it must receive has arrived,
//! or is on its way from a rank that is dead or leaving. It fails as soon as it would have to wait
//! for anything else, or would send before it has received. A collective's sends after that, which
//! only forward data, are skipped, since the ranks downstream have heard of the failure too.

use tenon_transport_core::Error;

use super::Scheduler;
use super::unmatched::Tickets;
use crate::protocol::{Owner, Receivable};
use crate::task::Post;

impl Scheduler {
    /// Advances a task whose group has failed. Returns whether anything happened.
    #[cold]
    pub(super) fn advance_after_failure(&mut self, id: usize) -> bool {
        let entry = &self.tasks.entries[id];
        let receivable = self.tasks.group_of(id).health.receivable;
        if !receivable.includes(entry.collective) || entry.task.is_on_accelerator() {
            return self.give_up(id);
        }
        let had_received = entry.received;
        let (result, activity) = self.step(id);
        let posts: Vec<_> = self.posts.drain(..).collect();
        let is_on_course = result.is_ok()
            && (had_received || !activity.signalled_first)
            && posts.into_iter().all(|post| self.post_after_failure(id, post));
        if !is_on_course {
            return self.give_up(id);
        }
        let entry = &self.tasks.entries[id];
        if entry.posted && entry.transfers == 0 {
            if !entry.received {
                return self.give_up(id);
            }
            self.finish(id, Ok(()));
            return true;
        }
        if self.awaits_only_last_messages(id, activity.awaits) {
            if activity.polls {
                self.tasks.schedule(id);
            }
            return activity.worked;
        }
        if activity.worked {
            self.tasks.schedule(id);
        } else if !entry.queued && entry.transfers > 0 {
            self.connections.read_all(&mut self.tasks, |tasks| tasks.entries[id].queued);
        }
        self.tasks.entries[id].queued || self.give_up(id)
    }

    /// Posts a receive, or completes a forwarding send without sending it. Returns whether the task
    /// can still succeed.
    fn post_after_failure(&mut self, id: usize, post: Post) -> bool {
        let entry = &mut self.tasks.entries[id];
        match post.peer {
            Some(peer) if post.sends => {
                let only_passes_on = entry.collective && entry.received;
                if only_passes_on {
                    entry.transfers += 1;
                    self.tasks.transfers += 1;
                    self.tasks.complete(
                        Owner { task: id, transfer: post.transfer },
                        peer,
                        post.len,
                    );
                }
                only_passes_on
            }
            Some(peer) if self.connections.get(peer).is_none() => false,
            _ => self.post(id, post).is_ok(),
        }
    }

    /// Whether all that the task waits for may still arrive, on connections that are about to end.
    /// `polled` is the peer whose signal it waits for, if any.
    fn awaits_only_last_messages(&self, id: usize, polled: Option<usize>) -> bool {
        let entry = &self.tasks.entries[id];
        let group = self.tasks.group_of(id);
        // A third rank's report that a peer has left can arrive before the peer's own message.
        let blamed = group.health.failure().map_or(&[][..], Error::ranks);
        let is_ending = |peer: usize| self.connections.is_ending(peer, blamed.contains(&peer));
        let mut ending = group.members.iter().copied().filter(|&peer| is_ending(peer)).peekable();
        let is_any_ending = ending.peek().is_some();
        let possible = if let Some(Tickets { receive, .. }) = self.only_unmatched(id) {
            usize::from(receive.is_some_and(|ticket| ticket.peer.is_none_or(is_ending)))
        } else {
            let from = |peer| {
                let on_link = self.connections.get(peer).map_or(0, |link| link.receives_of(id));
                on_link + self.tasks.requeued.awaited_by(id, peer)
            };
            let wildcards = self.tasks.wildcards.iter().filter(|receive| receive.owner.task == id);
            ending.map(from).sum::<usize>() + wildcards.count()
        };
        is_any_ending && possible == entry.transfers && polled.map_or(possible > 0, is_ending)
    }

    /// Ends a task with its group's failure. If it is a collective, later collectives fail too,
    /// whatever has arrived. Returns `true`, since that is progress.
    fn give_up(&mut self, id: usize) -> bool {
        let (group, collective) = (self.tasks.entries[id].group, self.tasks.entries[id].collective);
        if collective {
            self.keep_at_most(group, Receivable::PointToPoint);
        }
        if let Some(error) = self.tasks.groups.open[group].health.failure().cloned() {
            self.detach(id);
            self.finish(id, Err(error));
        }
        true
    }

    /// Schedules the tasks of failed groups again, because a connection that they may be waiting on
    /// has ended.
    pub(crate) fn retry_after_failure(&mut self) {
        for id in 0..self.tasks.entries.capacity() {
            if let Some(entry) = self.tasks.entries.get(id).filter(|e| e.outcome.is_none())
                && self.tasks.groups.open[entry.group].health.has_failed()
            {
                self.tasks.schedule(id);
            }
        }
    }
}
