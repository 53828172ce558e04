//! The handshake by which each side of a connection learns that the other has connected.
//!
//! A reliable queue pair drops the packets that reach it before it connects. The sender then runs
//! out of retries within seconds, though its peer may only be slow. So nothing is written until the
//! peer is known to have connected.
//!
//! Each side has a datagram queue pair with a receive posted from the start. Once it has connected,
//! it sends an empty datagram, the *hello*, to the other side's. The earlier side's hello waits in
//! the later side's completion queue, so neither waits for a timeout. Hellos may be lost and are
//! repeated, but one in either direction is enough: the side that receives it answers with a write,
//! which is reliable.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tenon_transport_core::Result;
use tenon_verbs::{
    AddressHandle, Capacity, CompletionQueue, Operation, Path, ProtectionDomain, QueuePair,
    ReceiveRequest, SendRequest,
};

/// The time between hellos.
pub(crate) const HELLO_INTERVAL: Duration = Duration::from_millis(100);
/// The room that a hello needs: a datagram arrives after its global routing header.
pub(crate) const HELLO_BYTES: usize = 40;
/// The most completions that a handshake has waiting: one send and one receive.
pub(crate) const COMPLETIONS: usize = 2;
/// After this many unanswered hellos, which take about ten seconds, a warning is logged.
const WARN_AFTER: u32 = 100;

pub(crate) struct Handshake {
    // Dropped first, since a hello in flight uses the address handle.
    queue: QueuePair,
    /// The peer's port, and the number and Q_Key of its datagram queue pair.
    peer: Option<(AddressHandle, (u32, u32))>,
    /// When to send the next hello. `None` while the last one has not completed.
    due: Option<Instant>,
    hellos: u32,
}

impl Handshake {
    /// Makes the datagram queue pair, and posts the receive for one hello that is sent with the
    /// Q_Key `key`.
    ///
    /// # Safety
    /// As for [`QueuePair::receive`].
    pub(crate) unsafe fn new(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        port: u8,
        key: u32,
        hello: ReceiveRequest,
    ) -> Result<Self> {
        let capacity = Capacity { sends: 1, receives: 1, inline: 0 };
        let queue = QueuePair::datagram(domain, completions, port, capacity, key)?;
        // SAFETY: the caller vouches for the target.
        unsafe { queue.receive(&[hello]) }?;
        Ok(Self { queue, peer: None, due: Some(Instant::now()), hellos: 0 })
    }

    pub(crate) fn number(&self) -> u32 {
        self.queue.number()
    }

    /// Sets where hellos go: along `path`, to the queue pair with this number and Q_Key.
    pub(crate) fn set_peer(
        &mut self,
        domain: &Arc<ProtectionDomain>,
        path: &Path,
        peer: (u32, u32),
    ) -> Result<()> {
        self.peer = Some((AddressHandle::new(domain, path)?, peer));
        Ok(())
    }

    /// Sends a hello if one is due. Its completion has the id `id`, and `name` names the port in
    /// the log.
    pub(crate) fn send_hello(&mut self, id: u64, name: &str) -> Result<()> {
        let Some((to, (qpn, qkey))) = &self.peer else { return Ok(()) };
        if self.due.take_if(|due| *due <= Instant::now()).is_none() {
            return Ok(());
        }
        self.hellos = self.hellos.saturating_add(1);
        if self.hellos == WARN_AFTER {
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

    /// Notes that the last hello has completed, and schedules the next.
    pub(crate) fn hello_sent(&mut self) {
        self.due = Some(Instant::now() + HELLO_INTERVAL);
    }
}
