//! Delivers what had been sent before a group lost a rank.
//!
//! A sender whose call has returned may die or exit at once, and its message must still arrive. So
//! a task on such a group is tried, and succeeds if all that it must receive is here, or is on its
//! way from a rank that is dead or leaving. It fails as soon as it would have to wait for anything
//! else, or would send before it has received. What it would pass on afterwards is skipped, since
//! the ranks further along have heard of the failure too.

use tenon_transport_core::Error;

use super::context::Remains;
use super::ledger::Owner;
use super::progress::Engine;
use super::task::Post;

impl Engine {
    /// Advances a task whose group has failed. Returns whether anything happened.
    #[cold]
    pub(super) fn salvage(&mut self, id: usize) -> bool {
        let entry = &self.ledger.tasks[id];
        let remains = self.ledger.contexts.open[entry.context].remains;
        if !remains.includes(entry.collective) || entry.task.is_on_accelerator() {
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
        let entry = &self.ledger.tasks[id];
        if entry.posted && entry.transfers == 0 {
            if !entry.received {
                return self.give_up(id);
            }
            self.finish(id, Ok(()));
            return true;
        }
        if self.awaits_only_last_messages(id, activity.awaits) {
            if activity.polls {
                self.ledger.schedule(id);
            }
            return activity.worked;
        }
        if activity.worked {
            self.ledger.schedule(id);
        } else if !entry.queued && entry.transfers > 0 {
            self.links.read_all(&mut self.ledger, |ledger| ledger.tasks[id].queued);
        }
        self.ledger.tasks[id].queued || self.give_up(id)
    }

    /// Returns whether the task can still succeed.
    fn post_after_failure(&mut self, id: usize, post: Post) -> bool {
        let entry = &mut self.ledger.tasks[id];
        match post.peer {
            Some(peer) if post.sends => {
                let only_passes_on = entry.collective && entry.received;
                if only_passes_on {
                    entry.transfers += 1;
                    self.ledger.transfers += 1;
                    self.ledger.complete(
                        Owner { task: id, transfer: post.transfer },
                        peer,
                        post.len,
                    );
                }
                only_passes_on
            }
            Some(peer) if self.links.get(peer).is_none() => false,
            _ => self.post(id, post).is_ok(),
        }
    }

    /// Whether all that the task waits for may yet come, on connections that are about to end.
    fn awaits_only_last_messages(&self, id: usize, polled: Option<usize>) -> bool {
        let entry = &self.ledger.tasks[id];
        let context = &self.ledger.contexts.open[entry.context];
        // Another rank's word that a peer has left can overtake the peer's own.
        let blamed = context.failure.as_ref().map_or(&[][..], Error::ranks);
        let is_ending = |peer: usize| self.links.is_ending(peer, blamed.contains(&peer));
        let (mut possible, mut is_any_ending) = (0, false);
        for &peer in context.members.iter().filter(|&&peer| is_ending(peer)) {
            is_any_ending = true;
            possible += self.links.get(peer).map_or(0, |link| link.receives_of(id));
            possible += self.ledger.requeued.awaited_by(id, peer);
        }
        possible += self.ledger.from_any.iter().filter(|receive| receive.owner.task == id).count();
        is_any_ending && possible == entry.transfers && polled.map_or(possible > 0, is_ending)
    }

    /// Ends a task with its group's failure. Later collectives fail too, whatever has arrived.
    fn give_up(&mut self, id: usize) -> bool {
        let (group, collective) = (self.ledger.tasks[id].context, self.ledger.tasks[id].collective);
        if collective {
            self.keep_at_most(group, Remains::Messages);
        }
        if let Some(error) = self.ledger.contexts.open[group].failure.clone() {
            self.strike(id);
            self.finish(id, Err(error));
        }
        true
    }

    /// Lowers what can still be received on a failed group, and drops the rest.
    pub(super) fn keep_at_most(&mut self, group: usize, remains: Remains) {
        let context = &mut self.ledger.contexts.open[group];
        context.remains = context.remains.min(remains);
        let id = context.id;
        self.forget(id);
    }

    /// Has the tasks of failed groups tried again, now that a connection has ended.
    pub(super) fn retry_salvage(&mut self) {
        for id in 0..self.ledger.tasks.capacity() {
            if let Some(entry) = self.ledger.tasks.get(id).filter(|e| e.outcome.is_none())
                && self.ledger.contexts.open[entry.context].failure.is_some()
            {
                self.ledger.schedule(id);
            }
        }
    }
}
