//! What has moved between this rank and each peer.

use crate::protocol::Counters;

/// What has moved between this rank and one peer, over all the groups of a world.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The peer's rank in the world.
    pub peer: usize,
    /// The transport that joins the two.
    pub transport: String,
    /// Bytes written to the connection, headers included.
    pub bytes_sent: u64,
    /// Bytes read from the connection, headers included.
    pub bytes_received: u64,
    /// Messages sent. Collectives that work in shared memory send none; see `bytes_mapped`.
    pub messages_sent: u64,
    /// Messages received.
    pub messages_received: u64,
    /// Bytes that this rank loaded from or stored to the peer's memory, with no message.
    pub bytes_mapped: u64,
}

impl Traffic {
    pub(super) fn new(peer: usize, transport: &str, counters: Counters) -> Self {
        let Counters { bytes_sent, bytes_received, messages_sent, messages_received, bytes_mapped } =
            counters;
        let transport = transport.to_owned();
        Self {
            peer,
            transport,
            bytes_sent,
            bytes_received,
            messages_sent,
            messages_received,
            bytes_mapped,
        }
    }
}
