//! Polls the devices, and reads and writes the pairs that are ready.
//!
//! Only the peers in the `readable` and `writable` lists are visited, so a pass costs nothing for
//! an idle connection. A peer stays on a list until its pair has no more bytes or no more room,
//! after which its device reports the next change.

use tenon_transport_core::{PairId, Result, Sleep};

use super::{Connection, Connections, io};
use crate::protocol::UpperLayer;

impl Connections {
    pub(super) fn mark_readable(&mut self, peer: usize) {
        if let Some(Some(connection)) = self.slots.get_mut(peer)
            && !std::mem::replace(&mut connection.readable, true)
        {
            self.readable.push(peer);
        }
    }

    #[inline]
    pub(crate) fn has_readable(&self) -> bool {
        !self.readable.is_empty()
    }

    #[inline]
    pub(crate) fn has_writable(&self) -> bool {
        !self.writable.is_empty()
    }

    /// Asks the devices which pairs need attention.
    pub(crate) fn poll(&mut self) -> Result<()> {
        self.poll_soon = false;
        for route in self.routes.iter_mut().flatten().filter(|route| route.used) {
            route.device.poll(&mut self.active)?;
        }
        while let Some(PairId(peer)) = self.active.pop() {
            self.mark_readable(peer);
            self.check_sending(peer);
        }
        Ok(())
    }

    /// Has the devices end `sleep` when any pair needs attention.
    pub(crate) fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.poll_soon = true;
        let mut used = self.routes.iter_mut().flatten().filter(|route| route.used);
        used.try_for_each(|route| route.device.arm(sleep))
    }

    /// Reads a little from each pair that may have bytes. Returns whether anything arrived.
    pub(crate) fn read(&mut self, tasks: &mut impl UpperLayer) -> bool {
        let mut progressed = false;
        for index in (0..self.readable.len()).rev() {
            let peer = self.readable[index];
            let Some(connection) = &mut self.slots[peer] else { continue };
            let outcome = match &mut connection.pair {
                Some(pair) if connection.published.is_none() => {
                    Some(connection.receiver.read(&mut **pair, &mut connection.link, tasks))
                }
                _ => None,
            };
            // While one receive is all that is awaited, trying it again is the quickest way to
            // poll.
            let awaited = tasks.open_transfers() == 1 && connection.link.is_receiving();
            if !matches!(&outcome, Some(Ok(outcome)) if !outcome.drained || awaited) {
                connection.readable = false;
                self.readable.swap_remove(index);
            }
            // What was read may need an answer, and the device may have meant room to write.
            if connection.link.has_output() && !std::mem::replace(&mut connection.writable, true) {
                self.writable.push(peer);
            }
            if connection.link.is_closing {
                self.exhausted.extend(connection.link.unmatchable().next().map(|_| peer));
            }
            if connection.link.ended {
                connection.pair = None;
                connection.link.release_all(tasks);
                self.close(peer);
            } else if connection.busy {
                self.refresh(peer);
            }
            match outcome {
                Some(Ok(outcome)) => progressed |= outcome.progressed,
                Some(Err(error)) => self.break_connection(peer, error),
                None => {}
            }
        }
        progressed
    }

    /// Makes one write on each link that may have room. Returns whether anything left.
    pub(crate) fn flush(&mut self, tasks: &mut impl UpperLayer) -> bool {
        let mut progressed = false;
        for index in (0..self.writable.len()).rev() {
            let peer = self.writable[index];
            let Some(connection) = &mut self.slots[peer] else { continue };
            let is_read_only = connection.draining || connection.is_broken;
            let wrote = match &mut connection.pair {
                Some(pair) if connection.published.is_none() && !is_read_only => {
                    io::write(&mut **pair, &mut connection.link, tasks)
                }
                _ => Ok(false),
            };
            if !(matches!(wrote, Ok(true)) && connection.link.has_output()) {
                connection.writable = false;
                self.writable.swap_remove(index);
            }
            match wrote {
                Ok(true) if peer == self.me => self.mark_readable(peer),
                Err(ref error) => self.stop_sending(peer, error.clone(), tasks),
                Ok(_) => {}
            }
            progressed |= matches!(wrote, Ok(true));
            self.refresh(peer);
        }
        progressed
    }

    /// Brings `busy`, `departed` and `unrevoked` up to date after a change to the connection to
    /// `peer`.
    pub(super) fn refresh(&mut self, peer: usize) {
        let Some(connection) = &mut self.slots[peer] else { return };
        if connection.peer_is_leaving && connection.pair.is_none() {
            connection.peer_is_leaving = false;
            self.departed.push(peer);
        }
        let Connection { link, pair, peer_is_leaving, draining, promised, .. } = &**connection;
        let revoking = link.is_revoking();
        if revoking || !self.unrevoked.is_empty() {
            self.unrevoked.retain(|&other| other != peer);
            self.unrevoked.extend(link.holds_callers_memory().then_some(peer));
        }
        let expects_more =
            *peer_is_leaving || *draining || link.counters.bytes_received < *promised;
        let busy = pair.is_some() && (expects_more || revoking || link.has_output());
        self.busy = self.busy + usize::from(busy) - usize::from(connection.busy);
        connection.busy = busy;
    }
}
