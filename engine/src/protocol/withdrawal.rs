//! Takes back a send whose RTS no receive has matched.
//!
//! Both ends count the link's `Eager` and `Rts` frames, so a frame's *ordinal* names it without
//! being sent. The sender asks with `Withdraw`, and the receiver drops that RTS if it still has it,
//! and answers `Withdrawn` either way. If a receive had matched the RTS, its CTS is ahead of the
//! answer in the stream. So a send that still awaits its CTS when the answer arrives will never be
//! received, and any other is delivered. Until then the send keeps its place, so a CTS still goes to
//! the send that it was meant for.
//!
//! A receiver that has dropped a group says `Withdrawn` of that group's RTS frames unasked.

use super::{Link, UpperLayer};
use crate::wire::{Envelope, GroupId, Header, Kind};

impl Link {
    /// Whether the send with that envelope and ordinal still awaits its CTS.
    pub(crate) fn awaits_cts(&self, envelope: Envelope, ordinal: u64) -> bool {
        self.awaiting_cts.get(envelope, ordinal).is_some()
    }

    /// Forgets such a send without telling the peer, which is right only if its group has failed.
    pub(crate) fn forget_send(&mut self, envelope: Envelope, ordinal: u64) {
        self.awaiting_cts.remove(envelope, ordinal);
    }

    /// Asks the peer to drop the RTS of such a send. Returns whether it still awaited its CTS.
    pub(crate) fn withdraw_send(&mut self, envelope: Envelope, ordinal: u64) -> bool {
        let Some(&(header, _)) = self.awaiting_cts.get(envelope, ordinal) else { return false };
        self.send_about(Kind::Withdraw, header, ordinal);
        true
    }

    /// Tells the peer that its point-to-point sends on `group` will never be matched. Returns
    /// whether it had any.
    pub(crate) fn decline(&mut self, group: GroupId) -> bool {
        let is_its = |header: &Header| header.group == group && !header.is_collective();
        let sends = Vec::from_iter(self.unexpected.requests().filter(|(_, rts)| is_its(rts)));
        for &(ordinal, header) in &sends {
            self.send_about(Kind::Withdrawn, header, ordinal);
        }
        !sends.is_empty()
    }

    pub(super) fn on_withdraw(&mut self, header: &Header) {
        self.access.note_announced_frame();
        self.unexpected.withdraw(header.envelope(), header.len);
        self.send_about(Kind::Withdrawn, *header, header.len);
    }

    pub(super) fn on_withdrawn(&mut self, header: &Header, tasks: &mut impl UpperLayer) {
        if let Some(&(_, owner)) = self.awaiting_cts.get(header.envelope(), header.len)
            && tasks.withdrawn(owner)
        {
            self.forget_send(header.envelope(), header.len);
        }
    }

    /// Queues a frame that names the RTS with this `header` and `ordinal`.
    pub(super) fn send_about(&mut self, kind: Kind, mut header: Header, ordinal: u64) {
        header.len = ordinal;
        self.send_frame(header.as_kind(kind), Vec::new());
    }
}
