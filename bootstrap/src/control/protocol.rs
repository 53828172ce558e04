//! The control protocol, with no I/O and with time as an argument.
//!
//! - News is forwarded on every link before it becomes an event, and replayed on every new link
//!   before anything else. So on each link a cause comes before the goodbye that it led to.
//! - A rank is dead only if an established connection to it ended with a FIN and no goodbye.
//!   Silence and resets prove nothing, and a verdict is never revised.
//! - A link is closed only once its peer has said goodbye or closed it, since closing would look
//!   like death from the other end.
//! - Every rank stays linked to the next live one in ring order, so the survivors stay connected.
//!   That link, and those that it dials at the start, each have a lifeline beside them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind, Result};

use super::Event;
use super::notes::{History, Note, Role};
use super::peer::{Dial, Fate, Link, Peer, Sign, first_calls};
use crate::members::Members;

/// How long to wait for other news of a rank that seems to be gone.
const PARTING: Duration = Duration::from_millis(50);
/// How long a reset waits for proof of death, which covers a FIN that had to be sent again.
const RESET: Duration = Duration::from_secs(1);
const REDIAL: Duration = Duration::from_millis(20);

/// What the sockets must do, in this order.
pub(super) enum Action {
    Dial(usize, Role),
    Send(Link, Note),
    Close(Link),
}

pub(super) enum DialFailure {
    /// Nothing of this job listens there.
    Refused,
    Unreachable(String),
    /// Worth another try.
    Interrupted(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Member,
    Fenced,
    Leaving,
}

pub(super) struct Protocol {
    me: usize,
    members: Members,
    standing: Standing,
    /// The silence after which a rank must be known to have failed.
    limit: Duration,
    beat_every: Duration,
    next_beat: Instant,
    /// No timer expires before this.
    due: Instant,
    peers: BTreeMap<usize, Peer>,
    successor: usize,
    history: History,
    floods: u64,
    pub actions: VecDeque<Action>,
    pub events: Vec<Event>,
}

impl Protocol {
    /// Ranks may differ in their `limit`, so each beats often enough for the `shortest`.
    pub(super) fn new(
        me: usize,
        members: Members,
        limit: Duration,
        shortest: Duration,
        now: Instant,
    ) -> Self {
        let (size, beat_every) = (members.len(), (shortest / 4).max(Duration::from_millis(1)));
        let mut protocol = Self {
            me,
            members,
            standing: Standing::Member,
            limit,
            beat_every,
            next_beat: now + beat_every,
            due: now + beat_every,
            peers: BTreeMap::new(),
            successor: (me + 1) % size,
            history: History::default(),
            floods: 0,
            actions: VecDeque::new(),
            events: Vec::new(),
        };
        for rank in first_calls(me, size) {
            protocol.reach_with_lifeline(rank, now);
        }
        protocol
    }

    /// When [`tick`](Self::tick) is next needed.
    pub(super) fn due(&self) -> Instant {
        self.due
    }

    /// Whether the links that this rank dials at the start are up.
    pub(super) fn is_linked(&self) -> Result<bool> {
        for event in &self.events {
            match event {
                Event::Failed { error, .. } | Event::Fenced { error } => return Err(error.clone()),
                &Event::Left { rank, .. } => {
                    let addresses = &self.members.get(rank).addresses;
                    let what = format!(
                        "is not at {addresses:?}: it has exited, or a firewall refuses the port \
                         (see `ports`)"
                    );
                    return Err(self.blame(rank, &what));
                }
                Event::Message { .. } => {}
            }
        }
        Ok(self.peers.values().all(|peer| !peer.links.is_empty() && peer.lifelines.is_complete()))
    }

    pub(super) fn send(&mut self, to: usize, payload: Arc<[u8]>, now: Instant) {
        if self.standing != Standing::Member || to >= self.members.len() {
            return;
        }
        if to == self.me {
            return self.events.push(Event::Message { from: to, payload: payload.to_vec() });
        }
        self.reach(to, now);
        let peer = self.peer(to, now);
        match (peer.fate, peer.links.first()) {
            (Fate::Alive, Some(&link)) => {
                self.actions.push_back(Action::Send(link, Note::Message(payload)));
            }
            (Fate::Alive, None) => peer.backlog.push(payload),
            _ => {}
        }
    }

    pub(super) fn flood(&mut self, payload: Arc<[u8]>) {
        if self.standing == Standing::Member {
            self.spread(Note::Flood { origin: self.me, number: self.floods, payload });
            self.floods += 1;
        }
    }

    /// Says goodbye. Dials that are under way go on, so that what waits for them is delivered.
    pub(super) fn leave(&mut self) {
        if self.standing != Standing::Leaving {
            self.standing = Standing::Leaving;
            let links = self.peers.values().flat_map(Peer::connections);
            self.actions.extend(links.map(|link| Action::Send(link, Note::Goodbye)));
        }
    }

    /// Whether every rank that can be expected to has acknowledged the goodbye by hanging up.
    pub(super) fn has_left(&self) -> bool {
        self.standing == Standing::Leaving
            && self.peers.values().all(|peer| peer.has_failed() || !peer.is_connected())
    }

    /// Both ends have proved themselves.
    pub(super) fn link_up(
        &mut self,
        rank: usize,
        (link, role): (Link, Role),
        dialled: bool,
        now: Instant,
    ) {
        if role == Role::Lifeline {
            return self.lifeline_up(rank, link, dialled, now);
        }
        let peer = self.peer(rank, now);
        peer.links.push(link);
        (peer.heard, peer.setback) = (now, None);
        if dialled || peer.dial != Dial::Pending {
            peer.dial = Dial::Idle;
        }
        if matches!(peer.fate, Fate::Parting { sign: Sign::Refusal, .. }) {
            peer.fate = Fate::Alive;
        }
        let backlog = std::mem::take(&mut peer.backlog).into_iter().map(Note::Message);
        let goodbye = (self.standing == Standing::Leaving).then_some(Note::Goodbye);
        let notes = self.history.notes().cloned().chain(backlog).chain(goodbye);
        self.actions.extend(notes.map(|note| Action::Send(link, note)));
    }

    fn lifeline_up(&mut self, rank: usize, link: Link, dialled: bool, now: Instant) {
        self.peer(rank, now).lifelines.opened(link, dialled);
        let verdict = self.history.verdict_on(rank).cloned();
        let goodbye = (self.standing == Standing::Leaving).then_some(Note::Goodbye);
        let last_words = verdict.into_iter().chain(goodbye);
        self.actions.extend(last_words.map(|note| Action::Send(link, note)));
    }

    pub(super) fn dial_failed(
        &mut self,
        rank: usize,
        role: Role,
        failure: DialFailure,
        now: Instant,
    ) {
        if role == Role::Lifeline {
            // The link that is dialled beside it finds out what has become of the rank.
            let is_passing = matches!(failure, DialFailure::Interrupted(_));
            let retry_at = if is_passing { now + REDIAL } else { self.next_beat };
            self.due = self.due.min(retry_at);
            return self.peer(rank, now).lifelines.dial_failed(retry_at);
        }
        let peer = self.peer(rank, now);
        peer.dial = Dial::Idle;
        if peer.fate != Fate::Alive || !peer.links.is_empty() {
            return self.settle(rank, now);
        }
        match failure {
            DialFailure::Refused => self.part(rank, Sign::Refusal, now),
            DialFailure::Unreachable(why) => self.give_up_unreachable(rank, &why, now),
            DialFailure::Interrupted(why) => {
                (peer.dial, peer.setback) = (Dial::RetryAt(now + REDIAL), Some(why));
                self.due = self.due.min(now + REDIAL);
            }
        }
    }

    /// An established connection ended with a FIN.
    pub(super) fn link_closed(&mut self, rank: usize, link: Link, now: Instant) {
        self.doubt_if_absent(now);
        let peer = self.peer(rank, now);
        if peer.fate == Fate::Alive && peer.lifelines.open.contains(&link) {
            peer.lifelines.ended = Some(now);
            return self.link_reset(rank, link, now);
        }
        self.close(rank, link, Sign::Rupture, now);
    }

    /// An established connection was reset.
    pub(super) fn link_reset(&mut self, rank: usize, link: Link, now: Instant) {
        if self.lose_lifeline(rank, link, now) {
            self.actions.push_back(Action::Close(link));
        } else {
            self.close(rank, link, Sign::Reset, now);
        }
    }

    /// An established connection failed in a way that says nothing of the peer's process.
    pub(super) fn link_broken(&mut self, rank: usize, link: Link, why: &str, now: Instant) {
        if self.lose_lifeline(rank, link, now) {
            return;
        }
        if self.peer(rank, now).fate == Fate::Alive {
            self.give_up_unreachable(rank, why, now);
        }
        self.peer(rank, now).links.retain(|&other| other != link);
        self.settle(rank, now);
    }

    pub(super) fn received(&mut self, from: usize, link: Link, note: Note, now: Instant) {
        let (me, size) = (self.me, self.members.len());
        let peer = self.peer(from, now);
        (peer.heard, peer.doubted) = (now, false);
        let fate = peer.fate;
        match note {
            Note::Goodbye => self.close(from, link, Sign::Goodbye, now),
            _ if self.standing != Standing::Member => {}
            // When a cut heals, each side hears that the other gave it up. The smaller must yield.
            Note::Failure { rank, error, .. } if rank == me => {
                if !matches!(fate, Fate::Dead | Fate::GivenUp) || self.is_outnumbered() {
                    self.fence(error.during("the other ranks gave this one up"));
                }
            }
            _ if fate == Fate::GivenUp => {}
            Note::Failure { rank, dead, error } if rank < size && fate != Fate::Dead => {
                self.condemn(rank, dead, error, now);
            }
            Note::Message(payload) => {
                self.events.push(Event::Message { from, payload: payload.to_vec() });
            }
            Note::Flood { origin, number, payload } if origin < size && origin != me => {
                if self.fate(origin) != Fate::GivenUp && self.history.is_new(origin, number) {
                    let event = Event::Message { from: origin, payload: payload.to_vec() };
                    self.spread(Note::Flood { origin, number, payload });
                    self.events.push(event);
                }
            }
            Note::Beat | Note::Open(_) | Note::Flood { .. } | Note::Failure { .. } => {}
        }
    }

    /// Runs the timers. Whatever has arrived must have been read first.
    pub(super) fn tick(&mut self, now: Instant) {
        if now < self.due {
            return;
        }
        self.doubt_if_absent(now);
        // Having overslept, this rank cannot tell another's silence from its own absence.
        if now > self.due + self.limit / 8 {
            self.peers.values_mut().for_each(|peer| peer.heard = now);
        }
        let beat = now >= self.next_beat;
        if beat {
            self.next_beat = now + self.beat_every;
        }
        self.due = self.next_beat;
        if self.standing != Standing::Member {
            return;
        }
        if beat {
            let links = self.peers.values().filter(|p| !p.has_failed()).flat_map(|p| &p.links);
            self.actions.extend(links.map(|&link| Action::Send(link, Note::Beat)));
        }
        for rank in self.peers.keys().copied().collect::<Vec<_>>() {
            self.watch(rank, now);
            self.mend_lifeline(rank, now);
        }
    }

    /// From here on this rank reports and sends nothing.
    pub(super) fn fence(&mut self, cause: Error) {
        self.standing = Standing::Fenced;
        let error = Error::new(ErrorKind::Fenced, cause.to_string()).blaming([self.me]);
        self.events.push(Event::Fenced { error });
    }

    /// After an absence this long the others may have given this rank up, and if its host was
    /// frozen, their kernels may have dropped the links with that news undelivered.
    fn doubt_if_absent(&mut self, now: Instant) {
        if now > self.due + self.limit {
            self.peers.values_mut().for_each(|peer| peer.doubted = true);
        }
    }

    fn watch(&mut self, rank: usize, now: Instant) {
        // The last eighth of the limit is for the news to travel.
        let (limit, patience) = (self.limit, self.limit - self.limit / 8);
        let peer = self.peer(rank, now);
        let silent_by = peer.heard + patience;
        let next = match (peer.fate, peer.dial) {
            (Fate::Alive, _) if now >= silent_by => {
                return match peer.setback.take() {
                    Some(why) => self.give_up_unreachable(rank, &why, now),
                    None => {
                        let what = format!(
                            "fell silent (the heartbeat limit is {limit:?}): it is stopped, or its \
                             host or link is down; if such pauses are expected, raise `heartbeat` \
                             and `timeout`"
                        );
                        self.condemn(rank, false, self.blame(rank, &what), now);
                    }
                };
            }
            (Fate::Alive, Dial::RetryAt(at)) if now < at => at.min(silent_by),
            (Fate::Alive, Dial::RetryAt(_)) => {
                peer.dial = Dial::Pending;
                self.actions.push_back(Action::Dial(rank, Role::Link));
                silent_by
            }
            (Fate::Alive, _) => silent_by,
            (Fate::Parting { by, .. }, _) if now < by => by,
            (Fate::Parting { .. }, _) => return self.settle(rank, now),
            (Fate::Left | Fate::Dead | Fate::GivenUp, _) => return,
        };
        self.due = self.due.min(next);
    }

    /// Dials `rank`, unless it has been dealt with before.
    fn reach(&mut self, rank: usize, now: Instant) {
        if !self.peers.contains_key(&rank) {
            self.peer(rank, now).dial = Dial::Pending;
            self.actions.push_back(Action::Dial(rank, Role::Link));
        }
    }

    fn reach_with_lifeline(&mut self, rank: usize, now: Instant) {
        self.reach(rank, now);
        if self.peer(rank, now).lifelines.keep() {
            self.actions.push_back(Action::Dial(rank, Role::Lifeline));
        }
    }

    /// Returns whether `link` was a lifeline.
    fn lose_lifeline(&mut self, rank: usize, link: Link, now: Instant) -> bool {
        let retry_at = self.next_beat;
        self.peer(rank, now).lifelines.lose(link, retry_at)
    }

    fn mend_lifeline(&mut self, rank: usize, now: Instant) {
        let peer = self.peer(rank, now);
        if peer.fate != Fate::Alive {
            return;
        }
        if peer.lifelines.begin_retry(now) {
            self.actions.push_back(Action::Dial(rank, Role::Lifeline));
        } else if let Some(retry_at) = peer.lifelines.retry_at() {
            self.due = self.due.min(retry_at);
        }
    }

    fn close(&mut self, rank: usize, link: Link, sign: Sign, now: Instant) {
        self.actions.push_back(Action::Close(link));
        self.lose_lifeline(rank, link, now);
        self.peer(rank, now).links.retain(|&other| other != link);
        self.part(rank, sign, now);
    }

    fn part(&mut self, rank: usize, mut sign: Sign, now: Instant) {
        if self.peer(rank, now).lifelines.ended.is_some_and(|ended| now < ended + RESET) {
            sign = sign.max(Sign::Rupture);
        }
        let wait = match sign {
            // A goodbye is no emergency, and the other link may have a long queue to deliver.
            Sign::Goodbye => self.limit,
            // If both ends were reset, the lower rank speaks first, so that only one is lost.
            Sign::Reset if self.me < rank => RESET.min(self.limit) / 2,
            Sign::Reset => RESET.min(self.limit),
            Sign::Refusal | Sign::Rupture => PARTING,
        };
        let by = now + wait;
        let peer = self.peer(rank, now);
        match peer.fate {
            Fate::Parting { sign: earlier, .. } if earlier >= sign => {}
            Fate::Alive | Fate::Parting { .. } => peer.end(Fate::Parting { sign, by }),
            Fate::Left | Fate::Dead | Fate::GivenUp => return,
        }
        self.due = self.due.min(by);
        self.settle(rank, now);
        self.mend_ring(now);
    }

    /// Decides what became of a parting rank, once there is nothing more to wait for.
    fn settle(&mut self, rank: usize, now: Instant) {
        let member = self.standing == Standing::Member;
        let peer = self.peer(rank, now);
        let Fate::Parting { sign, by } = peer.fate else { return };
        if !member || now < by && (sign <= Sign::Reset || peer.is_connected()) {
            return;
        }
        match sign {
            Sign::Rupture => {
                let what = "died: its connection closed with no goodbye; see its output for a \
                            crash, or its host's log for an out-of-memory kill";
                let proven = !peer.doubted;
                self.condemn(rank, proven, self.blame(rank, what), now);
            }
            Sign::Reset => self.give_up_unreachable(rank, "the connection was reset", now),
            Sign::Refusal | Sign::Goodbye => {
                peer.end(Fate::Left);
                self.events.push(Event::Left { rank, proven: sign == Sign::Goodbye });
            }
        }
    }

    fn give_up_unreachable(&mut self, rank: usize, why: &str, now: Instant) {
        let what = format!(
            "cannot be reached from {}: {why}; check the network and firewall between them",
            self.members.name(self.me)
        );
        self.condemn(rank, false, self.blame(rank, &what), now);
    }

    /// The news goes to the rank itself too, which is how it learns that it is fenced off. It also
    /// takes the lifelines, so that the rank cannot take their later end for proof that it is the
    /// last survivor.
    fn condemn(&mut self, rank: usize, dead: bool, error: Error, now: Instant) {
        if self.standing != Standing::Member || self.peer(rank, now).has_failed() {
            return;
        }
        tracing::info!("rank {}: {error}", self.me);
        let note = Note::Failure { rank, dead, error: error.clone() };
        let lifelines = self.peers[&rank].lifelines.open.iter();
        self.actions.extend(lifelines.map(|&link| Action::Send(link, note.clone())));
        self.spread(note);
        self.peer(rank, now).end(if dead { Fate::Dead } else { Fate::GivenUp });
        self.events.push(Event::Failed { rank, dead, error });
        self.mend_ring(now);
    }

    fn spread(&mut self, note: Note) {
        let links = self.peers.values().filter(|peer| !peer.has_failed()).flat_map(|p| &p.links);
        self.actions.extend(links.map(|&link| Action::Send(link, note.clone())));
        self.history.push(note);
    }

    fn mend_ring(&mut self, now: Instant) {
        let before = self.successor;
        while self.successor != self.me && self.fate(self.successor) != Fate::Alive {
            self.successor = (self.successor + 1) % self.members.len();
        }
        if ![before, self.me].contains(&self.successor) && self.standing == Standing::Member {
            self.reach_with_lifeline(self.successor, now);
        }
    }

    /// Whether this rank is cut off, or lacks a strict majority of the ranks that may be running.
    fn is_outnumbered(&self) -> bool {
        let count = |fate| self.peers.values().filter(|peer| peer.fate == fate).count();
        let running = self.members.len() - count(Fate::Dead) - count(Fate::Left);
        2 * count(Fate::GivenUp) >= running
            || !self.peers.values().any(|peer| peer.fate == Fate::Alive && !peer.links.is_empty())
    }

    fn blame(&self, rank: usize, what: &str) -> Error {
        let message = format!("{} {what}", self.members.name(rank));
        Error::new(ErrorKind::RankFailed, message).blaming([rank])
    }

    fn fate(&self, rank: usize) -> Fate {
        self.peers.get(&rank).map_or(Fate::Alive, |peer| peer.fate)
    }

    fn peer(&mut self, rank: usize, now: Instant) -> &mut Peer {
        self.peers.entry(rank).or_insert_with(|| Peer::new(now))
    }
}
