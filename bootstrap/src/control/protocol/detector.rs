//! The failure detector: decides from silence and from closed connections what became of a peer.
//!
//! A peer whose connection ends becomes a suspect, and is judged once its other connections have
//! had time to deliver a goodbye or better evidence. A peer that stays silent for the heartbeat
//! limit is given up at once. Either failure is then flooded to all ranks.

use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind};

use super::peer::{Dial, Evidence, Status};
use super::{Action, Membership, Protocol};
use crate::control::Event;
use crate::control::packet::{Packet, Role};

/// How long a suspect's other connections get to deliver their last packets.
const SUSPECT_WAIT: Duration = Duration::from_millis(50);
/// How long to wait for a FIN after a reset. It is enough for a FIN that had to be retransmitted.
const RESET_WAIT: Duration = Duration::from_secs(1);

impl Protocol {
    /// Runs the timers of one peer: for silence, for a redial, and for judging a suspect.
    pub(super) fn check_timers(&mut self, rank: usize, now: Instant) {
        // The last eighth of the limit is left for the failure notice to reach every rank.
        let (limit, max_silence) = (self.limit, self.limit - self.limit / 8);
        let peer = self.peer(rank, now);
        let silent_by = peer.last_heard + max_silence;
        let next = match (peer.status, peer.dial) {
            (Status::Alive, _) if now >= silent_by => {
                return match peer.last_dial_error.take() {
                    Some(why) => self.give_up_unreachable(rank, &why, now),
                    None => {
                        let what = format!(
                            "fell silent (the heartbeat limit is {limit:?}): it is stopped, or its \
                             host or link is down; if such pauses are expected, raise `heartbeat` \
                             and `timeout`"
                        );
                        self.declare_failed(rank, false, self.blame(rank, &what), now);
                    }
                };
            }
            (Status::Alive, Dial::RetryAt(at)) if now < at => at.min(silent_by),
            (Status::Alive, Dial::RetryAt(_)) => {
                peer.dial = Dial::Pending;
                self.actions.push_back(Action::Dial(rank, Role::Link));
                silent_by
            }
            (Status::Alive, _) => silent_by,
            (Status::Suspect { by, .. }, _) if now < by => by,
            (Status::Suspect { .. }, _) => return self.judge_suspect(rank, now),
            (Status::Left | Status::Dead | Status::GivenUp, _) => return,
        };
        self.due = self.due.min(next);
    }

    /// If this rank was suspended for longer than the heartbeat limit, the others may have given it
    /// up. If its whole host was frozen, their kernels may also have closed the links with that
    /// notice undelivered. A FIN then does not prove that a peer died.
    pub(super) fn distrust_fin_if_suspended(&mut self, now: Instant) {
        if now > self.due + self.limit {
            self.peers.values_mut().for_each(|peer| peer.fin_unreliable = true);
        }
    }

    /// Marks `rank` as a suspect, unless there is stronger evidence about it already.
    pub(super) fn suspect(&mut self, rank: usize, mut evidence: Evidence, now: Instant) {
        if self.peer(rank, now).liveness.ended.is_some_and(|ended| now < ended + RESET_WAIT) {
            evidence = evidence.max(Evidence::Fin);
        }
        let wait = match evidence {
            // A goodbye is not urgent, and the peer's other link may have a long queue to deliver.
            Evidence::Goodbye => self.limit,
            // If both ends were reset, the lower rank gives up the higher first, so that only one
            // of them is lost.
            Evidence::Reset if self.me < rank => RESET_WAIT.min(self.limit) / 2,
            Evidence::Reset => RESET_WAIT.min(self.limit),
            Evidence::Refused | Evidence::Fin => SUSPECT_WAIT,
        };
        let by = now + wait;
        let peer = self.peer(rank, now);
        match peer.status {
            Status::Suspect { evidence: earlier, .. } if earlier >= evidence => {}
            Status::Alive | Status::Suspect { .. } => peer.end(Status::Suspect { evidence, by }),
            Status::Left | Status::Dead | Status::GivenUp => return,
        }
        self.due = self.due.min(by);
        self.judge_suspect(rank, now);
        self.repair_ring(now);
    }

    /// Decides what became of a suspect, once there is no more evidence to wait for.
    pub(super) fn judge_suspect(&mut self, rank: usize, now: Instant) {
        let member = self.membership == Membership::Member;
        let peer = self.peer(rank, now);
        let Status::Suspect { evidence, by } = peer.status else { return };
        if !member || now < by && (evidence <= Evidence::Reset || peer.is_connected()) {
            return;
        }
        match evidence {
            Evidence::Fin => {
                let what = "died: its connection closed with no goodbye; see its output for a \
                            crash, or its host's log for an out-of-memory kill";
                let proven = !peer.fin_unreliable;
                self.declare_failed(rank, proven, self.blame(rank, what), now);
            }
            Evidence::Reset => self.give_up_unreachable(rank, "the connection was reset", now),
            Evidence::Refused | Evidence::Goodbye => {
                peer.end(Status::Left);
                self.events.push(Event::Left { rank, proven: evidence == Evidence::Goodbye });
            }
        }
    }

    pub(super) fn give_up_unreachable(&mut self, rank: usize, why: &str, now: Instant) {
        let what = format!(
            "cannot be reached from {}: {why}; check the network and firewall between them",
            self.members.name(self.me)
        );
        self.declare_failed(rank, false, self.blame(rank, &what), now);
    }

    /// Floods the failure of `rank`, and reports it. The notice goes to that rank too, which is how
    /// it learns that it is fenced. It is also sent on the liveness connections, so that the rank
    /// does not take their later end for proof that everyone else has died.
    pub(super) fn declare_failed(&mut self, rank: usize, dead: bool, error: Error, now: Instant) {
        if self.membership != Membership::Member || self.peer(rank, now).has_failed() {
            return;
        }
        tracing::info!("rank {}: {error}", self.me);
        let packet = Packet::Failure { rank, dead, error: error.clone() };
        let liveness = self.peers[&rank].liveness.open.iter();
        self.actions.extend(liveness.map(|&link| Action::Send(link, packet.clone())));
        self.forward(packet);
        self.peer(rank, now).end(if dead { Status::Dead } else { Status::GivenUp });
        self.events.push(Event::Failed { rank, dead, error });
        self.repair_ring(now);
    }

    /// Takes this rank out of the job. From here on it reports and sends nothing.
    pub(crate) fn fence(&mut self, cause: Error) {
        self.membership = Membership::Fenced;
        let error = Error::new(ErrorKind::Fenced, cause.to_string()).blaming([self.me]);
        self.events.push(Event::Fenced { error });
    }

    /// Whether this rank has no live link, or lacks a strict majority of the ranks that may be
    /// running.
    pub(super) fn is_outnumbered(&self) -> bool {
        let count = |status| self.peers.values().filter(|peer| peer.status == status).count();
        let running = self.members.ranks().count() - count(Status::Dead) - count(Status::Left);
        2 * count(Status::GivenUp) >= running
            || !self
                .peers
                .values()
                .any(|peer| peer.status == Status::Alive && !peer.links.is_empty())
    }

    pub(super) fn blame(&self, rank: usize, what: &str) -> Error {
        let message = format!("{} {what}", self.members.name(rank));
        Error::new(ErrorKind::RankFailed, message).blaming([rank])
    }
}
