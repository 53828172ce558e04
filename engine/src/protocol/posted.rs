//! The receives from one peer that no message has matched.
//!
//! A message finds its receive by envelope. But a receive whose CTS went ahead is matched by the
//! first `Data` frame, which carries only the receive's serial number, so those have a second index.

use super::{MatchQueue, Receive};
use crate::wire::Envelope;

/// The posted receives, oldest first.
#[derive(Default)]
pub(super) struct Posted {
    receives: MatchQueue<Envelope, Receive>,
    /// The envelopes of those that have had their CTS, by serial number.
    cleared: MatchQueue<u64, Envelope>,
}

impl Posted {
    /// The receives, for looking only.
    #[inline]
    pub(super) fn queue(&self) -> &MatchQueue<Envelope, Receive> {
        &self.receives
    }

    #[inline]
    pub(super) fn push(&mut self, receive: Receive) {
        let Receive { envelope, serial, .. } = receive;
        if receive.is_cleared {
            self.cleared.push(serial, serial, envelope);
        }
        self.receives.push(envelope, serial, receive);
    }

    /// Removes the oldest receive with `envelope`.
    #[inline]
    pub(super) fn take(&mut self, envelope: Envelope) -> Option<Receive> {
        self.receives.take(envelope).inspect(|receive| self.unindex(receive))
    }

    pub(super) fn remove(&mut self, envelope: Envelope, serial: u64) -> Option<Receive> {
        self.receives.remove(envelope, serial).inspect(|receive| self.unindex(receive))
    }

    /// Removes the receive whose CTS carried `serial`.
    pub(super) fn take_cleared(&mut self, serial: u64) -> Option<Receive> {
        self.receives.remove(self.cleared.take(serial)?, serial)
    }

    /// Removes every receive of `task`.
    pub(super) fn detach(&mut self, task: usize) {
        self.receives.retain(|_, receive| {
            let is_its = receive.owner.task == task;
            if is_its && receive.is_cleared {
                self.cleared.take(receive.serial);
            }
            !is_its
        });
    }

    #[inline]
    fn unindex(&mut self, receive: &Receive) {
        if receive.is_cleared {
            self.cleared.take(receive.serial);
        }
    }
}
