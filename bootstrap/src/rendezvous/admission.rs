//! The first round as rank 0 runs it: advertise, admit ranks as they come, and check each at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mio::Token;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::board::{Board, Record};
use super::leader::{self, Leader, Seat};
use super::messages::{self, Agreed, Application, Entry, Request};
use super::occupancy::{self, Occupants, Responder};
use super::{GRACE, LINGER, pause_after};
use crate::auth::{self, Identity, JobKey, Listeners, Lobby, Nonce, Party, Purpose};
use crate::config::JobSettings;
use crate::{WIRE_VERSION, clock};

/// Every rank has arrived, and waits for the roster.
pub(super) struct Admitted {
    pub leader: Leader,
    pub listeners: Listeners,
    pub key: JobKey,
    pub roster: Vec<Entry>,
}

pub(super) struct Admission<'a> {
    settings: &'a JobSettings,
    leader: Leader,
    lobby: Lobby,
    advert: Advert,
    own: Application,
    agreed: Agreed,
    entries: BTreeMap<usize, Entry>,
    processes: Vec<u64>,
    /// The connections of the ranks in `entries`. Any other may close without harm.
    admitted: BTreeSet<Token>,
    /// Ranks that have shown themselves, and the largest size that any believes in: between them
    /// they say who has yet to hear of a failure.
    seen: BTreeSet<usize>,
    largest_size: usize,
}

impl<'a> Admission<'a> {
    pub(super) fn open(
        settings: &'a JobSettings,
        board: Board,
        listeners: Listeners,
        own: Application,
    ) -> Result<Self> {
        let job = auth::nonce()?;
        let key = JobKey::derive(settings.secret(), &job);
        let party = Party { rank: 0, addresses: listeners.addresses() };
        let me = Identity { key, purpose: Purpose::Rendezvous, party };
        let leader = Leader::new(settings.timeout())?;
        Ok(Self {
            settings,
            lobby: Lobby::open(me, listeners, own.size, leader.registry())?,
            leader,
            advert: Advert::new(board, job),
            agreed: Agreed::default(),
            entries: BTreeMap::new(),
            processes: vec![own.process],
            admitted: BTreeSet::new(),
            seen: BTreeSet::from([0]),
            largest_size: own.size,
            own,
        })
    }

    /// On failure, the ranks within reach have been told. `Err((_, true))` means that another rank
    /// 0 has the store, and has not been.
    pub(super) fn run(mut self, deadline: Instant) -> Result<Admitted, (Error, bool)> {
        if let Err(error) = self.admit_all(deadline) {
            let displaced = self.advert.displaced;
            if displaced || error.kind() == ErrorKind::Timeout {
                self.leader.dismiss(&error);
            } else {
                self.linger(&error);
            }
            return Err((error, displaced));
        }
        let Self { settings, mut leader, lobby, advert, entries, processes, admitted, .. } = self;
        for (_, mut seat) in leader.seats.extract_if(|token, _| !admitted.contains(token)) {
            let error =
                messages::held(format_args!("it formed just as rank {} arrived", seat.rank));
            seat.connection.send(leader::verdict(&error));
            // Unread input would turn the close into a reset, which can overtake the error.
            let _ = seat.connection.discard_input();
        }
        let key = lobby.identity().key.clone();
        let mut listeners =
            lobby.close(leader.registry()).map_err(|error| (error.into(), false))?;
        let roster: Vec<_> = entries.into_values().collect();
        if settings.launch().is_none() {
            let places = match advert.board.served_at() {
                [] => listeners.addresses(),
                served => served.to_vec(),
            };
            let occupants = Occupants {
                job: settings.job().map(String::from),
                run: advert.job,
                key: key.clone(),
                members: roster.iter().map(|entry| entry.member.clone()).collect(),
                processes,
            };
            match Responder::start(&places, occupants) {
                Ok(responder) => listeners.keep(responder),
                Err(error) => tracing::info!("latecomers will wait for their timeout: {error}"),
            }
        }
        Ok(Admitted { leader, listeners, key, roster })
    }

    fn admit_all(&mut self, deadline: Instant) -> Result<()> {
        self.entries.insert(0, self.own.clone().check(0, &mut self.agreed)?);
        while self.entries.len() < self.own.size {
            let now = clock::now();
            if now >= deadline {
                return Err(self.absent(self.settings.timeout()));
            }
            self.advert.refresh(self.settings, self.lobby.identity(), now)?;
            // An outsider proves nothing, so the true holder of its rank gets a moment to appear.
            if let Some((rank, version, since)) = self.advert.outsider
                && now >= since + GRACE
                && rank < self.own.size
                && !self.entries.contains_key(&rank)
            {
                self.seen.insert(rank);
                return Err(messages::outsider(rank, version, WIRE_VERSION));
            }
            for token in self.ready_seats(deadline)? {
                self.hear(token)?;
            }
        }
        Ok(())
    }

    /// Waits for a while, seats whoever has proved itself, and returns the seats to read from.
    fn ready_seats(&mut self, deadline: Instant) -> Result<Vec<Token>> {
        let ready = self.leader.wait(deadline.min(self.advert.due))?;
        let now = clock::now();
        for &token in &ready {
            if token == Lobby::DOOR {
                self.lobby.accept(self.leader.registry(), now)?;
            } else if let Some((Party { rank, .. }, connection)) = self.lobby.attend(token) {
                self.leader.seats.insert(token, Seat { rank, connection });
            }
        }
        self.lobby.expire(now);
        Ok(ready)
    }

    fn hear(&mut self, token: Token) -> Result<()> {
        while let Some(seat) = self.leader.seats.get_mut(&token) {
            let rank = seat.rank;
            match seat.receive() {
                Ok(None) => break,
                Ok(Some(Request::Join(application))) => self.admit(token, rank, application)?,
                Ok(Some(Request::Expired(_)))
                    if self.entries.len() == self.own.size || !self.admitted.contains(&token) => {}
                Ok(Some(Request::Expired(waited))) => return Err(self.absent(waited)),
                Ok(Some(Request::Exchange(_))) => {
                    let message = format!("rank {rank} spoke out of turn during start-up");
                    return Err(Error::new(ErrorKind::Protocol, message).blaming([rank]));
                }
                Err(error) => {
                    self.leader.seats.remove(&token);
                    if self.admitted.contains(&token) {
                        let name = self.entries[&rank].member.name(rank);
                        return Err(messages::lost(rank, &name, &error));
                    }
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, token: Token, rank: usize, application: Application) -> Result<()> {
        if let Some(error) = application.foreign_to(&self.own) {
            if let Some(seat) = self.leader.seats.get_mut(&token) {
                seat.connection.send(leader::verdict(&error));
            }
            return Ok(());
        }
        self.processes.push(application.process);
        self.seen.insert(rank);
        self.largest_size = self.largest_size.max(application.size);
        let name = application.member.name(rank);
        if let Some(first) = self.entries.get(&rank) {
            let both = format_args!("{} and {name}", first.member.name(rank));
            return Err(messages::duplicate(rank, both));
        }
        let entry = application.check(rank, &mut self.agreed)?;
        let ends = self.leader.seats.get(&token).and_then(|seat| seat.connection.ends());
        let remote =
            ends.is_some_and(|(near, far)| near.ip() != far.ip() && !far.ip().is_loopback());
        if remote && entry.member.addresses.iter().all(|address| address.ip().is_loopback()) {
            let problem = "listens on loopback, but is on another host than rank 0";
            return Err(messages::refusal(
                rank,
                format!("{name} {problem}; change its `interface`"),
            ));
        }
        tracing::debug!("{name} has arrived");
        self.entries.insert(rank, entry);
        self.admitted.insert(token);
        Ok(())
    }

    fn absent(&self, waited: Duration) -> Error {
        let missing = (0..self.own.size).filter(|rank| !self.entries.contains_key(rank)).collect();
        let trouble = self.advert.trouble.as_ref().map(|e| format!(" (the store failed: {e})"));
        let what = format!(
            "of {} never arrived{}; check that every rank started, with the same store, and can \
             reach rank 0 at {:?}",
            self.own.size,
            trouble.unwrap_or_default(),
            self.own.member.addresses
        );
        messages::overdue(missing, &what, waited)
    }

    /// Keeps the door open until every rank has heard of `error` and hung up, or time runs out.
    fn linger(mut self, error: &Error) {
        let (verdict, deadline) = (leader::verdict(error), clock::now() + LINGER);
        let mut told = BTreeSet::new();
        loop {
            self.leader.seats.retain(|&token, seat| {
                if told.insert(token) {
                    self.seen.insert(seat.rank);
                    seat.connection.send(verdict.clone());
                }
                seat.connection.discard_input().is_ok()
            });
            self.seen.extend(self.advert.outsider.map(|(rank, ..)| rank));
            let all_seen = (0..self.largest_size).all(|rank| self.seen.contains(&rank));
            let now = clock::now();
            if all_seen && self.leader.seats.is_empty()
                || now >= deadline
                || self.advert.refresh(self.settings, self.lobby.identity(), now).is_err()
                || self.ready_seats(deadline).is_err()
            {
                return;
            }
        }
    }
}

/// Keeps rank 0's record in step with the clock.
struct Advert {
    board: Board,
    job: Nonce,
    /// The clock in the record that was last written, and when that was.
    written: Option<i64>,
    changed: Instant,
    due: Instant,
    /// The rank and wire version of one that could not verify the record, and when it said so.
    outsider: Option<(usize, u8, Instant)>,
    displaced: bool,
    /// Set if the rank 0 of a running job was there first, whose record is then left alone.
    taken: Option<Error>,
    /// The store's last error. It is retried, as it may not have started yet.
    trouble: Option<Error>,
}

impl Advert {
    fn new(board: Board, job: Nonce) -> Self {
        let now = clock::now();
        let (written, outsider, displaced, taken, trouble) = Default::default();
        Self { board, job, written, changed: now, due: now, outsider, displaced, taken, trouble }
    }

    /// Fails only if another rank 0 is writing too or still runs, or if the store can never work
    /// as it is set up.
    fn refresh(&mut self, settings: &JobSettings, me: &Identity, now: Instant) -> Result<()> {
        if now >= self.due && self.taken.is_none() {
            self.trouble = self.rewrite(settings, me, now).err();
            self.due = clock::now() + pause_after(now - self.changed);
        }
        if let Some(error) = self.trouble.as_ref().filter(|e| e.kind() == ErrorKind::Config) {
            return Err(error.clone());
        }
        if let Some(error) = &self.taken {
            return Err(error.clone());
        }
        if self.displaced {
            return Err(messages::duplicate(
                0,
                "another one overwrote this one's record in the store",
            ));
        }
        Ok(())
    }

    fn rewrite(&mut self, settings: &JobSettings, me: &Identity, now: Instant) -> Result<()> {
        let other = self.board.leader()?.filter(|found| found.job != self.job);
        if self.written.is_none() {
            let recorded = || other.map(|record| record.addresses).unwrap_or_default();
            self.taken = occupancy::check(settings, recorded).err();
        } else {
            self.displaced = other.is_some();
        }
        if self.displaced || self.taken.is_some() {
            return Ok(());
        }
        let clock = self.board.clock()?;
        if self.written != Some(clock) {
            let record = Record::new(&me.key, self.job, clock, me.party.addresses.clone());
            self.board.set_leader(&record)?;
            (self.written, self.changed) = (Some(clock), now);
            let outsider = self.board.outsider()?.filter(|outsider| outsider.job == self.job);
            let known = self.outsider.map(|(rank, ..)| rank);
            if let Some(outsider) = outsider.filter(|outsider| Some(outsider.rank) != known) {
                self.outsider = Some((outsider.rank, outsider.version, now));
            }
        }
        Ok(())
    }
}
