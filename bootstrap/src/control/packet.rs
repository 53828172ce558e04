//! The packets of the control plane, and the history of floods that is replayed on each new link.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenon_transport_core::Error;

/// The most that `send` and `flood` carry.
pub const MAX_PAYLOAD: usize = 64 << 10;
pub(super) const MAX_PACKET: usize = MAX_PAYLOAD + 64;

/// How many bytes of past floods are replayed on a new link, counting `FLOOD_COST` more for each.
const HISTORY: usize = 1 << 20;
const FLOOD_COST: usize = 1 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Packet {
    Heartbeat,
    Message(Arc<[u8]>),
    Flood {
        origin: usize,
        number: u64,
        payload: Arc<[u8]>,
    },
    Failure {
        rank: usize,
        dead: bool,
        error: Error,
    },
    /// The last packet on a connection. The receiver closes it.
    Goodbye,
    /// The first packet on a connection. The side that dialled says what the connection is for, and
    /// the other side repeats it.
    Open(Role),
}

/// What a control connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// A link, which carries every kind of packet.
    Link,
    /// A liveness connection, which stays idle so that its end can prove a death. It carries only a
    /// goodbye, or the notice that its receiver has been given up.
    Liveness,
}

/// Every failure and the latest floods, in the order in which they were heard.
#[derive(Default)]
pub(super) struct History {
    packets: VecDeque<Packet>,
    bytes: usize,
    /// The floods that have been seen, by origin.
    seen: HashMap<usize, Numbers>,
}

/// A set of sequence numbers: all below `next`, and those that arrived out of order.
#[derive(Default)]
struct Numbers {
    next: u64,
    early: HashSet<u64>,
}

impl History {
    /// Records a flood, and returns whether it had not been seen before.
    pub(super) fn is_new(&mut self, origin: usize, number: u64) -> bool {
        let Numbers { next, early } = self.seen.entry(origin).or_default();
        let new = number >= *next && early.insert(number);
        while early.remove(next) {
            *next += 1;
        }
        new
    }

    pub(super) fn push(&mut self, packet: Packet) {
        self.bytes += cost(&packet);
        self.packets.push_back(packet);
        while self.bytes > HISTORY
            && let Some(oldest) = self.packets.iter().position(|packet| cost(packet) > 0)
        {
            self.bytes -= self.packets.remove(oldest).as_ref().map_or(0, cost);
        }
    }

    pub(super) fn packets(&self) -> impl Iterator<Item = &Packet> {
        self.packets.iter()
    }

    /// The notice that `rank` has failed, if it has.
    pub(super) fn failure_of(&self, rank: usize) -> Option<&Packet> {
        self.packets().find(
            |packet| matches!(packet, Packet::Failure { rank: failed, .. } if *failed == rank),
        )
    }
}

fn cost(packet: &Packet) -> usize {
    match packet {
        Packet::Flood { payload, .. } => FLOOD_COST + payload.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use tenon_test_support::golden::{assert_variants, error};

    use super::*;

    #[test]
    fn packets_keep_their_bytes() {
        assert_variants(&[
            (Packet::Heartbeat, "00"),
            (Packet::Message([9].into()), "01 0109"),
            (Packet::Flood { origin: 3, number: 4, payload: [9].into() }, "02 03 04 0109"),
            (Packet::Failure { rank: 3, dead: true, error: error() }, "03 03 01 0701650102"),
            (Packet::Goodbye, "04"),
            (Packet::Open(Role::Liveness), "05 01"),
        ]);
    }
}
