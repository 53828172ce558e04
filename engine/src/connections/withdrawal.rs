//! Sends the frames with which a send is withdrawn or declined. `protocol::withdrawal` has the rules.

use super::Connections;
use crate::wire::{ControlMessage, Envelope, GroupId};

impl Connections {
    /// Asks `peer` to drop the RTS with that envelope and ordinal. Returns `false` if it is too late
    /// to ask.
    pub(crate) fn withdraw_send(&mut self, peer: usize, envelope: Envelope, ordinal: u64) -> bool {
        let is_asked = self.get_mut(peer).is_some_and(|link| link.withdraw_send(envelope, ordinal));
        if is_asked {
            // A peer with no call under way reads nothing, unless the control plane tells it to.
            self.send_control(peer, &ControlMessage::Revoke);
            self.mark_output(peer);
        }
        is_asked
    }

    /// Tells the peers whose sends on `group` await a receive here that none will come.
    pub(crate) fn decline(&mut self, group: GroupId) {
        for index in 0..self.peers.len() {
            let peer = self.peers[index];
            if self.get_mut(peer).is_some_and(|link| link.decline(group)) {
                self.mark_output(peer);
            }
        }
    }

    /// Has what was queued on the existing link to `peer` written, even if no task is running.
    fn mark_output(&mut self, peer: usize) {
        // This fails only if it has to make a connection.
        let _ = self.connection(peer);
        self.refresh(peer);
    }
}
