//! How a connection ends: its peer leaves or dies, it breaks, or this rank leaves.
//!
//! Unless this rank itself is done, what has arrived is read before a pair is dropped.

use std::time::Instant;

use tenon_transport_core::{Error, ErrorKind};

use super::{Breakage, Connection, Connections};
use crate::panics;
use crate::protocol::{Put, UpperLayer};
use crate::wire::{ControlMessage, Header, Kind};

/// Bounds the loops that read all that has arrived. It is enough for all the messages that credit
/// allows, however small they are.
const MAX_READS: usize = 1 << 15;

impl Connections {
    /// Reads what has arrived from every peer, or until `is_enough`.
    pub(crate) fn read_all<T: UpperLayer>(
        &mut self,
        tasks: &mut T,
        is_enough: impl Fn(&T) -> bool,
    ) {
        // The next pass meets an error again.
        let _ = self.poll();
        (0..MAX_READS).find(|_| !self.read(tasks) || is_enough(tasks));
    }

    /// Reads all that has arrived from `peer`. Returns whether more may follow.
    fn read_rest(&mut self, peer: usize, tasks: &mut impl UpperLayer) -> bool {
        let connection = self.slots[peer].as_mut().filter(|c| c.published.is_none());
        let Some(connection) = connection else { return false };
        let Some(pair) = &mut connection.pair else { return false };
        for _ in 0..MAX_READS {
            match connection.receiver.read(&mut **pair, &mut connection.link, tasks) {
                Ok(_) if connection.link.ended => {
                    connection.link.release_all(tasks);
                    return false;
                }
                Ok(outcome) if outcome.drained => break,
                Ok(_) => {}
                Err(_) => return false,
            }
        }
        connection.link.is_authenticated()
    }

    /// Marks `peer` as gone, and drops its pair at once. The first error given stands.
    pub(crate) fn lose(&mut self, peer: usize, error: Error) {
        self.mark_gone(peer, error);
        self.close(peer);
    }

    /// Like [`lose`](Self::lose), but goes on reading while more can come of what `peer` had sent.
    /// `has_ended` says whether it is certain to send nothing further.
    pub(crate) fn drain(
        &mut self,
        peer: usize,
        error: Error,
        has_ended: bool,
        tasks: &mut impl UpperLayer,
    ) {
        self.mark_gone(peer, error);
        // The pair may still wait to be accepted. The next pass meets an error again.
        let _ = self.poll();
        if self.read_rest(peer, tasks)
            && has_ended
            && self.sends_after_exit(peer)
            && let Some(connection) = &mut self.slots[peer]
        {
            connection.draining = true;
            self.mark_readable(peer);
            self.refresh(peer);
        } else {
            self.close(peer);
        }
    }

    fn sends_after_exit(&self, peer: usize) -> bool {
        self.route(peer).is_some_and(|route| route.sends_after_exit)
    }

    /// Whether `peer` is gone, but what it had sent is still being read.
    #[inline]
    pub(crate) fn is_draining(&self, peer: usize) -> bool {
        self.slots[peer].as_ref().is_some_and(|connection| connection.draining)
    }

    /// Whether more may arrive from `peer`, and its stream will then end. `is_said_to_leave` means
    /// that another rank has reported its leaving, which its own message may not have done yet.
    pub(crate) fn is_ending(&self, peer: usize, is_said_to_leave: bool) -> bool {
        let open = self.slots[peer].as_ref().filter(|c| c.pair.is_some() && peer != self.me);
        open.is_some_and(|connection| {
            connection.draining || connection.peer_is_leaving || is_said_to_leave
        })
    }

    fn mark_gone(&mut self, peer: usize, error: Error) {
        self.gone[peer].get_or_insert(error);
        self.broken.retain(|breakage| breakage.peer != peer);
    }

    /// Asks the pair whether its sending direction has failed, which no read would show.
    pub(super) fn check_sending(&mut self, peer: usize) {
        if let Some(Some(connection)) = self.slots.get_mut(peer)
            && let Some(pair) = &mut connection.pair
            && let Err(error) = pair.check_sending()
        {
            self.mark_broken(peer, error);
        }
    }

    /// Sending to `peer` has failed. The cause may be its death, with its last messages still on
    /// their way. So if more can arrive, the pair is kept for reading until the cause is known.
    #[cold]
    pub(super) fn stop_sending(&mut self, peer: usize, error: Error, tasks: &mut impl UpperLayer) {
        if self.sends_after_exit(peer) {
            self.mark_broken(peer, error);
            self.mark_readable(peer);
        } else {
            self.read_rest(peer, tasks);
            self.break_connection(peer, error);
        }
    }

    /// Like [`mark_broken`](Self::mark_broken), and drops the pair at once.
    #[cold]
    pub(super) fn break_connection(&mut self, peer: usize, error: Error) {
        self.mark_broken(peer, error);
        self.close(peer);
    }

    /// Stops writing to `peer`. The watchdog drops the pair, unless a better cause comes first.
    pub(super) fn mark_broken(&mut self, peer: usize, error: Error) {
        let mark = |connection: &mut Connection| std::mem::replace(&mut connection.is_broken, true);
        let was_broken = self.slots[peer].as_deref_mut().is_some_and(mark);
        if !was_broken && self.gone[peer].is_none() {
            let error = self.breakage(peer, error);
            panics::log(|| tracing::debug!("{error}"));
            self.broken.push(Breakage { peer, error, when: Instant::now() });
        }
    }

    /// The error of a call that needs `rank`, which has left the job.
    pub(crate) fn left_error(&self, rank: usize) -> Error {
        let message = format!(
            "{} has left the job, but a call still needs it; all ranks must make the same calls",
            self.names.name(rank)
        );
        Error::new(ErrorKind::RankFailed, message).blaming([rank])
    }

    /// The error for a connection whose last frame never came.
    pub(crate) fn ended_early(&self, peer: usize) -> Error {
        let message = "it ended before all had been read; check the network and the firewall";
        self.breakage(peer, Error::new(ErrorKind::Transport, message))
    }

    /// Names the connection in `cause`. A transport's failure blames both ends, since both report
    /// this error and neither is more at fault. Any other kind blames the peer.
    fn breakage(&self, peer: usize, cause: Error) -> Error {
        let error = cause.during(format!("{} failed", self.describe_connection(peer)));
        match error.kind() {
            ErrorKind::Transport => error.blaming([peer.min(self.me), peer.max(self.me)]),
            _ => error.blaming([peer]),
        }
    }

    /// Drops the pair to `peer`, and keeps the link.
    pub(crate) fn close(&mut self, peer: usize) {
        if let Some(connection) = &mut self.slots[peer] {
            connection.pair = None;
            connection.link.disconnected();
            if std::mem::take(&mut connection.draining) {
                self.exhausted.push(peer);
            }
        }
        self.refresh(peer);
    }

    /// Reads on until the last frame of `peer`, which is leaving.
    pub(crate) fn await_goodbye(&mut self, peer: usize) {
        match &mut self.slots[peer] {
            Some(connection) => connection.peer_is_leaving = true,
            None => self.departed.push(peer),
        }
        self.refresh(peer);
    }

    /// Tells the peers that have not heard so that this rank will start no more sends or receives.
    pub(crate) fn send_closing(&mut self) {
        for peer in self.peers.clone() {
            if !self.has_said_goodbye
                && let Ok(connection) = self.connection(peer)
                && !std::mem::replace(&mut connection.told_closing, true)
            {
                connection.link.send_frame(Header::new(Kind::Closing), Vec::new());
            }
        }
    }

    /// Sends the last frame to every peer, and returns them.
    pub(crate) fn send_goodbyes(&mut self) -> Vec<usize> {
        self.has_said_goodbye = true;
        let mut peers = self.peers.clone();
        peers.retain(|&peer| peer != self.me && self.require(peer).is_ok());
        for &peer in &peers {
            if let Ok(link) = self.open(peer) {
                // It queues behind the puts, which must not be cut off.
                link.puts().push(Put::bare(Header::new(Kind::Goodbye)));
                self.send_control(peer, &ControlMessage::Leaving);
            }
        }
        peers
    }

    /// Closes every pair and device.
    pub(crate) fn shut_down(&mut self) {
        for peer in self.peers.clone() {
            self.close(peer);
        }
        self.routes.fill_with(|| None);
    }
}
