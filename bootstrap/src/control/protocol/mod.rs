//! The control protocol: a state machine with no I/O, and with time as an argument.
//!
//! This file has its state, and handles messages and timers. `connections` keeps the links up, and
//! `detector` decides what became of a peer. The invariants:
//!
//! - A flood or a failure notice is forwarded on every link before it becomes an event, and
//!   replayed on every new link before anything else. So on each link, the cause of a failure comes
//!   before the goodbye that it led to.
//! - A rank is dead only if an established connection to it ended with a FIN and no goodbye.
//!   Silence and resets prove nothing, and a declared failure is never revised.
//! - A link is closed only once its peer has said goodbye or closed it, since the peer would take
//!   an earlier close for a death.
//! - Every rank stays linked to the next live one in ring order, so the survivors stay connected.
//!   That link, and those that a rank dials at the start, each have a `liveness` connection too.

mod connections;
mod detector;
mod liveness;
mod peer;
#[cfg(test)]
mod simulation;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenon_transport_core::Result;

pub(crate) use self::connections::DialFailure;
use self::peer::{ConnectionId, Evidence, Peer, Status, initial_dials};
use super::Event;
use super::packet::{History, Packet, Role};
use crate::members::Members;

/// What the sockets must do, in this order.
pub(crate) enum Action {
    Dial(usize, Role),
    Send(ConnectionId, Packet),
    Close(ConnectionId),
}

/// This rank's own state in the job.
#[derive(Clone, Copy, PartialEq)]
enum Membership {
    Member,
    Fenced,
    Leaving,
}

pub(crate) struct Protocol {
    me: usize,
    members: Members,
    membership: Membership,
    /// The silence after which a rank must be known to have failed.
    limit: Duration,
    heartbeat_interval: Duration,
    next_heartbeat: Instant,
    /// No timer expires before this.
    due: Instant,
    peers: BTreeMap<usize, Peer>,
    /// The next rank in ring order that is believed to be alive.
    successor: usize,
    history: History,
    /// How many floods this rank has started.
    floods: u64,
    pub actions: VecDeque<Action>,
    pub events: Vec<Event>,
}

impl Protocol {
    /// `limit` is this rank's heartbeat limit. Ranks may differ in it, so each sends heartbeats
    /// often enough for the `shortest` limit of any rank.
    pub(crate) fn new(
        me: usize,
        members: Members,
        limit: Duration,
        shortest: Duration,
        now: Instant,
    ) -> Self {
        let heartbeat_interval = (shortest / 4).max(Duration::from_millis(1));
        let ring = Vec::from_iter(members.ranks());
        let place = ring.partition_point(|&rank| rank < me);
        let mut protocol = Self {
            me,
            members,
            membership: Membership::Member,
            limit,
            heartbeat_interval,
            next_heartbeat: now + heartbeat_interval,
            due: now + heartbeat_interval,
            peers: BTreeMap::new(),
            successor: ring[(place + 1) % ring.len()],
            history: History::default(),
            floods: 0,
            actions: VecDeque::new(),
            events: Vec::new(),
        };
        for other in initial_dials(place, ring.len()) {
            protocol.ensure_link_and_liveness(ring[other], now);
        }
        protocol
    }

    /// When [`tick`](Self::tick) is next needed.
    pub(crate) fn due(&self) -> Instant {
        self.due
    }

    /// Whether the links that this rank dials at the start are up.
    pub(crate) fn is_linked(&self) -> Result<bool> {
        for event in &self.events {
            match event {
                Event::Failed { error, .. } | Event::Fenced { error } => return Err(error.clone()),
                &Event::Left { rank, .. } => {
                    let addresses = self.members.endpoint(rank).addresses;
                    let what = format!(
                        "is not at {addresses:?}: it has exited, or a firewall refuses the port \
                         (see `ports`)"
                    );
                    return Err(self.blame(rank, &what));
                }
                Event::Message { .. } => {}
            }
        }
        Ok(self.peers.values().all(|peer| !peer.links.is_empty() && peer.liveness.is_complete()))
    }

    pub(crate) fn send(&mut self, to: usize, payload: Arc<[u8]>, now: Instant) {
        if self.membership != Membership::Member || !self.members.contains(to) {
            return;
        }
        if to == self.me {
            return self.events.push(Event::Message { from: to, payload: payload.to_vec() });
        }
        self.ensure_link(to, now);
        let peer = self.peer(to, now);
        match (peer.status, peer.links.first()) {
            (Status::Alive, Some(&link)) => {
                self.actions.push_back(Action::Send(link, Packet::Message(payload)));
            }
            (Status::Alive, None) => peer.backlog.push(payload),
            _ => {}
        }
    }

    pub(crate) fn flood(&mut self, payload: Arc<[u8]>) {
        if self.membership == Membership::Member {
            self.forward(Packet::Flood { origin: self.me, number: self.floods, payload });
            self.floods += 1;
        }
    }

    /// Says goodbye. Dials that are under way go on, so that what waits for them is delivered.
    pub(crate) fn leave(&mut self) {
        if self.membership != Membership::Leaving {
            self.membership = Membership::Leaving;
            let links = self.peers.values().flat_map(Peer::connections);
            self.actions.extend(links.map(|link| Action::Send(link, Packet::Goodbye)));
        }
    }

    /// Whether this rank has said goodbye, and every peer that has not failed has closed its links.
    pub(crate) fn has_left(&self) -> bool {
        self.membership == Membership::Leaving
            && self.peers.values().all(|peer| peer.has_failed() || !peer.is_connected())
    }

    /// Handles a packet that came from the rank `from` on the connection `link`.
    pub(crate) fn received(
        &mut self,
        from: usize,
        link: ConnectionId,
        packet: Packet,
        now: Instant,
    ) {
        let (me, size) = (self.me, self.members.len());
        let peer = self.peer(from, now);
        (peer.last_heard, peer.fin_unreliable) = (now, false);
        let status = peer.status;
        match packet {
            Packet::Goodbye => self.close(from, link, Evidence::Goodbye, now),
            _ if self.membership != Membership::Member => {}
            // When a partition heals, each side hears that the other gave it up. The smaller side
            // must yield.
            Packet::Failure { rank, error, .. } if rank == me => {
                if !matches!(status, Status::Dead | Status::GivenUp) || self.is_outnumbered() {
                    self.fence(error.during("the other ranks gave this one up"));
                }
            }
            _ if status == Status::GivenUp => {}
            Packet::Failure { rank, dead, error }
                if self.members.contains(rank) && status != Status::Dead =>
            {
                self.declare_failed(rank, dead, error, now);
            }
            Packet::Message(payload) => {
                self.events.push(Event::Message { from, payload: payload.to_vec() });
            }
            Packet::Flood { origin, number, payload } if origin < size && origin != me => {
                if self.status(origin) != Status::GivenUp && self.history.is_new(origin, number) {
                    let event = Event::Message { from: origin, payload: payload.to_vec() };
                    self.forward(Packet::Flood { origin, number, payload });
                    self.events.push(event);
                }
            }
            Packet::Heartbeat | Packet::Open(_) | Packet::Flood { .. } | Packet::Failure { .. } => {
            }
        }
    }

    /// Runs the timers. Whatever has arrived must have been read first.
    pub(crate) fn tick(&mut self, now: Instant) {
        if now < self.due {
            return;
        }
        self.distrust_fin_if_suspended(now);
        // If this tick is very late, this rank was itself suspended, and cannot blame its peers for
        // the silence.
        if now > self.due + self.limit / 8 {
            self.peers.values_mut().for_each(|peer| peer.last_heard = now);
        }
        let heartbeat_due = now >= self.next_heartbeat;
        if heartbeat_due {
            self.next_heartbeat = now + self.heartbeat_interval;
        }
        self.due = self.next_heartbeat;
        if self.membership != Membership::Member {
            return;
        }
        if heartbeat_due {
            let links = self.peers.values().filter(|p| !p.has_failed()).flat_map(|p| &p.links);
            self.actions.extend(links.map(|&link| Action::Send(link, Packet::Heartbeat)));
        }
        for rank in self.peers.keys().copied().collect::<Vec<_>>() {
            self.check_timers(rank, now);
            self.redial_liveness(rank, now);
        }
    }

    /// Sends `packet` on every link, and keeps it for links that come up later.
    fn forward(&mut self, packet: Packet) {
        let links = self.peers.values().filter(|peer| !peer.has_failed()).flat_map(|p| &p.links);
        self.actions.extend(links.map(|&link| Action::Send(link, packet.clone())));
        self.history.push(packet);
    }

    fn status(&self, rank: usize) -> Status {
        let unheard_of = if self.members.contains(rank) { Status::Alive } else { Status::Left };
        self.peers.get(&rank).map_or(unheard_of, |peer| peer.status)
    }

    fn peer(&mut self, rank: usize, now: Instant) -> &mut Peer {
        self.peers.entry(rank).or_insert_with(|| Peer::new(now))
    }
}
