//! Hands a task's transfers to the links, and takes them back.

use tenon_transport_core::Result;

use super::Scheduler;
use crate::protocol::{Owner, Receivable, Receive, Revocation, UpperLayer};
use crate::task::Post;
use crate::wire::{GroupId, Header, Kind, POINT_TO_POINT};

impl Scheduler {
    /// Starts one send or receive of the task `id`.
    pub(super) fn post(&mut self, id: usize, post: Post) -> Result<()> {
        let serial = self.tasks.next_serial();
        self.tasks.transfers += 1;
        let entry = &mut self.tasks.entries[id];
        entry.transfers += 1;
        entry.committed |= post.sends;
        let mut header = Header::new(Kind::Eager);
        header.group = self.tasks.groups.open[entry.group].id;
        header.tag =
            if entry.collective { post.tag & !POINT_TO_POINT } else { post.tag | POINT_TO_POINT };
        (header.len, header.stamp) = (post.len as u64, entry.stamp);
        let (owner, envelope) = (Owner { task: id, transfer: post.transfer }, header.envelope());
        let receive = Receive::new(owner, envelope, serial, post.len);
        if !post.sends
            && !self.tasks.requeued.is_empty()
            && self.tasks.receive_requeued(receive, post.peer)
        {
            return Ok(());
        }
        // A receive from any rank takes the oldest unexpected message that fits, if there is one.
        let peer = post.peer.or_else(|| {
            let oldest = |&peer| Some((self.connections.get(peer)?.oldest(envelope)?, peer));
            self.connections.peers.iter().filter_map(oldest).min().map(|(_, peer)| peer)
        });
        match peer {
            Some(peer) if post.sends => {
                self.connections.require(peer)?;
                let link = self.connections.open(peer)?;
                if link.is_closing && !envelope.is_collective() {
                    return Err(self.connections.left_error(peer));
                }
                link.send(header, owner)?;
            }
            Some(peer) => {
                // A rank that has left may have sent the message first.
                let link = self.connections.open(peer)?;
                link.receive(receive, header, &mut self.tasks);
                if link.is_closing || self.connections.require(peer).is_err() {
                    self.mark_stranded(peer);
                }
            }
            None => {
                self.require_all_members(self.tasks.entries[id].group)?;
                self.tasks.wildcards.push_back(receive);
            }
        }
        Ok(())
    }

    /// Fails if the connection to a live member of `group` has broken. A receive from any rank must
    /// not wait then, since its message may be the one that was lost.
    #[inline]
    pub(crate) fn require_all_members(&self, group: usize) -> Result<()> {
        let members = &self.tasks.groups.open[group].members;
        let cut = self.ranks.cut.iter().copied();
        cut.filter(|peer| members.contains(peer) && !self.ranks.is_gone(*peer))
            .try_for_each(|peer| self.connections.require(peer))
    }

    /// Queues for cancellation the tasks whose transfers with `peer`, which is gone or leaving, can
    /// never complete.
    pub(crate) fn mark_stranded(&mut self, peer: usize) {
        let link = self.connections.get(peer).filter(|_| !self.connections.is_draining(peer));
        let Some(link) = link else { return };
        let (tasks, error): (Vec<_>, _) = match self.connections.require(peer) {
            Err(error) => (link.tasks().collect(), error),
            Ok(()) => (link.unmatchable().collect(), self.connections.left_error(peer)),
        };
        self.tasks.stranded.extend(tasks.into_iter().map(|task| (task, error.clone())));
        // The peer may have left because it made other calls, and that is the better explanation.
        self.check_unexpected(peer);
    }

    /// Compares the calls behind the unexpected messages of `peer` with this rank's. They may have
    /// arrived before this rank had made the calls to compare them with.
    pub(crate) fn check_unexpected(&mut self, peer: usize) {
        for header in self.connections.get(peer).into_iter().flat_map(|link| link.unmatched()) {
            self.tasks.check_unmatched(peer, header);
        }
    }

    /// The world ranks that a task is waiting for.
    pub(crate) fn awaited(&self, id: usize) -> impl Iterator<Item = usize> {
        self.connections.peers.iter().copied().filter(move |&peer| {
            self.tasks.entries[id].awaits == Some(peer)
                || self.connections.get(peer).is_some_and(|link| link.tasks().any(|t| t == id))
        })
    }

    /// Removes every transfer of a task. Where a device may still touch the task's memory, this
    /// starts a revocation, which must be answered before the caller has its buffers back.
    pub(crate) fn detach(&mut self, id: usize) {
        self.hold_place(id);
        self.tasks.wildcards.retain(|receive| receive.owner.task != id);
        let group = self.tasks.group_of(id).id;
        for peer in self.connections.peers.clone() {
            if self.connections.get_mut(peer).is_some_and(|link| link.detach(id, &self.tasks)) {
                self.connections.revoke_keys(peer, group, Revocation::Calls);
            }
        }
        if !self.tasks.requeued.is_empty() {
            self.tasks.requeued.detach(id);
            self.match_requeued();
        }
    }

    /// Restricts which messages can still be received on a failed group, and drops the others.
    pub(crate) fn keep_at_most(&mut self, group: usize, receivable: Receivable) {
        let state = &mut self.tasks.groups.open[group];
        state.health.receivable = state.health.receivable.min(receivable);
        let id = state.id;
        self.forget(id);
    }

    /// Drops what peers sent for a group that is over, and that no call can receive any longer.
    pub(crate) fn forget(&mut self, group: GroupId) {
        let receivable = self.tasks.groups.receivable(group);
        if receivable == Receivable::Nothing {
            self.tasks.requeued.forget(group);
        }
        self.connections.forget(group, receivable);
    }
}
