//! Hands a task's transfers to the links, and takes them back.

use tenon_transport_core::Result;

use super::Scheduler;
use super::unmatched::{Ticket, Tickets};
use crate::protocol::{Owner, Receivable, Receive, Revocation, UpperLayer};
use crate::task::Post;
use crate::wire::{Envelope, GroupId, Header, Kind, POINT_TO_POINT};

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
        let peer = post.peer.or_else(|| Some(self.oldest_unexpected(envelope)?.0));
        let ticket =
            |serial| (!envelope.is_collective()).then_some(Ticket { peer, envelope, serial });
        if !post.sends {
            self.tickets[id].receive = ticket(serial);
        }
        match peer {
            Some(peer) if post.sends => {
                self.connections.require(peer)?;
                let link = self.connections.open(peer)?;
                if link.is_closing && !envelope.is_collective() {
                    return Err(self.connections.left_error(peer));
                }
                self.tickets[id].send = link.send(header, owner)?.and_then(ticket);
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
                self.tasks.wildcards.push(envelope, serial, receive);
            }
        }
        Ok(())
    }

    /// The sender and the header of the oldest unexpected message with `envelope`, from any peer.
    fn oldest_unexpected(&self, envelope: Envelope) -> Option<(usize, &Header)> {
        let oldest = |&peer| Some((peer, self.connections.get(peer)?.oldest(envelope)?));
        let all = self.connections.peers.iter().filter_map(oldest);
        all.min_by_key(|&(_, (serial, _))| serial).map(|(peer, (_, header))| (peer, header))
    }

    /// The sender and the header of the message that a receive from `from`, or from any rank, would
    /// get if it were posted now.
    pub(crate) fn next_message(
        &self,
        from: Option<usize>,
        envelope: Envelope,
    ) -> Option<(usize, Header)> {
        self.tasks.requeued.next(from, envelope).unwrap_or_else(|| match from {
            Some(peer) => Some((peer, *self.connections.get(peer)?.oldest(envelope)?.1)),
            None => self.oldest_unexpected(envelope).map(|(peer, header)| (peer, *header)),
        })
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
        let unmatched = self.only_unmatched(id);
        let has_transfer_with = move |peer| match unmatched {
            Some(Tickets { receive, send }) => {
                receive.iter().chain(&send).any(|ticket| ticket.peer == Some(peer))
            }
            None => self.connections.get(peer).is_some_and(|link| link.tasks().any(|t| t == id)),
        };
        let peers = self.connections.peers.iter().copied();
        peers.filter(move |&peer| {
            self.tasks.entries[id].awaits == Some(peer) || has_transfer_with(peer)
        })
    }

    /// Removes every transfer of a task. Where a device may still touch the task's memory, this
    /// starts a revocation, which must be answered before the caller has its buffers back.
    pub(crate) fn detach(&mut self, id: usize) {
        self.hold_place(id);
        if let Some(Tickets { send, .. }) = self.only_unmatched(id) {
            self.unpost_receive(id);
            if let Some(Ticket { peer: Some(peer), envelope, serial }) = send
                && let Some(link) = self.connections.get_mut(peer)
            {
                link.forget_send(envelope, serial);
            }
        } else {
            self.detach_from_every_link(id);
        }
        if !self.tasks.requeued.is_empty() {
            self.tasks.requeued.detach(id);
            self.match_requeued();
        }
    }

    fn detach_from_every_link(&mut self, id: usize) {
        self.tasks.wildcards.retain(|_, receive| receive.owner.task != id);
        let group = self.tasks.group_of(id).id;
        for peer in self.connections.peers.clone() {
            if self.connections.get_mut(peer).is_some_and(|link| link.detach(id, &self.tasks)) {
                self.connections.revoke_keys(peer, group, Revocation::Calls);
            }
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
