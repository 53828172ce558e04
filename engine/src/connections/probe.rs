//! Finds a data connection that drops everything, while the control plane still works.
//!
//! Silence alone shows nothing, since a peer may compute for hours. So a rank that waits for a peer
//! and gets no bytes asks it, over the control plane, to send a frame. The peer's engine does so
//! from the background, and says that it has. When that has happened several times and still no
//! byte has come, the path is at fault. Only rounds that the peer has answered are counted, so
//! neither a suspended job nor a busy peer can be mistaken for a broken path.
//!
//! It may be the other direction that drops everything. So the request says how much this rank has
//! sent, and a peer that has received less waits for the rest, and so tests that direction.

use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind};

use super::Connections;
use crate::wire::{ControlMessage, Header, Kind};

const ROUNDS_PER_HEARTBEAT: u32 = 4;
/// How many answered pings with no byte received make a path count as broken. With the round that
/// notices the silence and the one that acts, this stays under two heartbeats.
const SILENT_ROUNDS: u32 = 5;

/// The state of one connection's test.
#[derive(Default)]
pub(super) struct Probe {
    /// The count of bytes received, as of the last round. `None` if the connection is newer than
    /// that, and so cannot have been silent for a whole round.
    received: Option<u64>,
    silent_rounds: u32,
    /// Whether a task waits for a signal of the peer in this round.
    is_polled: bool,
    /// How the peer describes its device, if it has answered since the last round.
    answer: Option<String>,
}

impl Connections {
    /// Runs a round if one is due, and returns how long it is until the next. `polled` are the
    /// peers whose signals tasks wait for, and `awaits_any` is whether a receive from any rank is
    /// posted.
    pub(crate) fn probe_paths(
        &mut self,
        polled: impl Iterator<Item = usize>,
        awaits_any: bool,
        now: Instant,
    ) -> Duration {
        if now < self.next_probe {
            return self.next_probe - now;
        }
        let interval = self.heartbeat / ROUNDS_PER_HEARTBEAT;
        self.next_probe = now + interval;
        for peer in polled {
            self.slots[peer].iter_mut().for_each(|awaited| awaited.probe.is_polled = true);
        }
        for index in 0..self.peers.len() {
            let peer = self.peers[index];
            // Shared memory has no path that could drop anything.
            if peer != self.me && !self.shares_memory(peer) {
                self.probe_path(peer, awaits_any);
            }
        }
        interval
    }

    fn probe_path(&mut self, peer: usize, awaits_any: bool) {
        let Some(connection) = &mut self.slots[peer] else { return };
        if connection.pair.is_none() || connection.is_broken && !connection.draining {
            return;
        }
        let received = Some(connection.link.counters.bytes_received);
        let probe = &mut connection.probe;
        // Output that the pair has not taken is at least one byte more.
        let promised =
            connection.link.counters.bytes_sent + u64::from(connection.link.has_output());
        let is_polled = std::mem::take(&mut probe.is_polled);
        let is_awaited = awaits_any || is_polled || connection.busy || connection.link.is_waiting();
        if received != probe.received || !is_awaited {
            *probe = Probe { received, ..Probe::default() };
            return;
        }
        let answer = probe.answer.take();
        // A rank that is dead cannot answer, but its kernel should have finished by now.
        probe.silent_rounds += u32::from(answer.is_some() || connection.draining);
        match answer {
            _ if probe.silent_rounds < SILENT_ROUNDS => {
                self.send_control(peer, &ControlMessage::Ping { promised })
            }
            Some(theirs) if !connection.draining => {
                let message = format!(
                    "nothing arrives, though both ranks live; check the firewall and the MTU on \
                     the path from {theirs} to {}",
                    self.device_for(peer)
                );
                // Closing now would reach the peer, if the other direction works, before the cause.
                self.mark_broken(peer, Error::new(ErrorKind::Transport, message));
            }
            _ => self.close(peer),
        }
    }

    /// Sends `peer` a frame, because it asks whether they arrive.
    pub(crate) fn answer_ping(&mut self, peer: usize, promised: u64) {
        if self.slots[peer].as_ref().is_some_and(|connection| connection.pair.is_some())
            && let Ok(connection) = self.connection(peer)
        {
            connection.promised = promised;
            connection.link.send_frame(Header::new(Kind::Nop), Vec::new());
            self.send_control(peer, &ControlMessage::Pong { device: self.device_for(peer) });
        }
    }

    /// Records that `peer` has queued the frame that this rank asked for.
    pub(crate) fn note_pong(&mut self, peer: usize, device: String) {
        if let Some(connection) = &mut self.slots[peer] {
            connection.probe.answer = Some(device);
        }
    }

    /// Describes this rank's end of the path to `peer`.
    fn device_for(&self, peer: usize) -> String {
        self.route(peer).map(|route| route.description.clone()).unwrap_or_default()
    }
}
