//! How a side learns that the other has connected.
//!
//! A reliable queue pair drops what reaches it before it connects, and the sender then runs out of
//! retries within seconds, though its peer may only be slow. So nothing is written until the peer
//! is known to be there. Each side has a datagram queue pair that listens from the start, and on
//! connecting it knocks on the other's. The early side's knock waits for the late side, so neither
//! waits for a timeout. Knocks may be lost and are repeated, but one in either direction is enough:
//! its hearer goes on to write, and that is reliable.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tenon_transport_core::Result;
use tenon_verbs::{
    AddressHandle, Capacity, CompletionQueue, Operation, Path, ProtectionDomain, QueuePair,
    ReceiveRequest, SendRequest,
};

/// The time between knocks.
pub(crate) const PATIENCE: Duration = Duration::from_millis(100);
/// The room that a knock needs: a datagram arrives behind its routing header.
pub(crate) const KNOCK_BYTES: usize = 40;
/// The most completions that a door has waiting.
pub(crate) const COMPLETIONS: usize = 2;
/// The knock, about ten seconds in, after which silence is worth a warning.
const SUSPICIOUS: u32 = 100;

pub(crate) struct Door {
    // Dropped first, since a knock under way uses the address handle.
    queue: QueuePair,
    other: Option<(AddressHandle, (u32, u32))>,
    /// When to knock next; `None` until the last knock has left.
    due: Option<Instant>,
    knocks: u32,
}

impl Door {
    /// Listens for one knock that bears `key`.
    ///
    /// # Safety
    /// As for [`QueuePair::receive`].
    pub(crate) unsafe fn new(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        port: u8,
        key: u32,
        knock: ReceiveRequest,
    ) -> Result<Self> {
        let capacity = Capacity { sends: 1, receives: 1, inline: 0 };
        let queue = QueuePair::datagram(domain, completions, port, capacity, key)?;
        // SAFETY: the caller vouches for the target.
        unsafe { queue.receive(&[knock]) }?;
        Ok(Self { queue, other: None, due: Some(Instant::now()), knocks: 0 })
    }

    pub(crate) fn number(&self) -> u32 {
        self.queue.number()
    }

    /// Says where the other side's door is.
    pub(crate) fn face(
        &mut self,
        domain: &Arc<ProtectionDomain>,
        path: &Path,
        door: (u32, u32),
    ) -> Result<()> {
        self.other = Some((AddressHandle::new(domain, path)?, door));
        Ok(())
    }

    /// Knocks if it is time to, by a request that completes as `id`.
    pub(crate) fn knock(&mut self, id: u64, name: &str) -> Result<()> {
        let Some((to, (qpn, qkey))) = &self.other else { return Ok(()) };
        if self.due.take_if(|due| *due <= Instant::now()).is_none() {
            return Ok(());
        }
        self.knocks = self.knocks.saturating_add(1);
        if self.knocks == SUSPICIOUS {
            tracing::warn!("a peer does not answer on {name}; check `interface` and `gid_index`");
        }
        let operation = Operation::Datagram { to, qpn: *qpn, qkey: *qkey };
        // SAFETY: the request has no source, and the address handle outlives the queue pair.
        unsafe {
            self.queue.post(&[SendRequest {
                id,
                operation,
                signalled: true,
                ..SendRequest::default()
            }])
        }
    }

    /// The last knock has left.
    pub(crate) fn knocked(&mut self) {
        self.due = Some(Instant::now() + PATIENCE);
    }
}
