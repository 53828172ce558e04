//! The first round as rank 0 runs it: publish an address, accept ranks as they arrive, and check
//! each one's settings at once.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use mio::Token;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::keys::RendezvousKeys;
use super::latecomer::{Responder, RunningJob};
use super::leader::{self, Leader, RankConnection};
use super::messages::{self, Agreed, JoinRequest, Request, RosterEntry};
use super::publisher::Publisher;
use super::{GRACE, LINGER};
use crate::auth::{self, Endpoint, Identity, JobKey, Listeners, PendingConnections, Purpose};
use crate::config::JobSettings;
use crate::{WIRE_VERSION, clock};

/// Every rank has arrived, and waits for the roster.
pub(super) struct Joined {
    pub leader: Leader,
    pub listeners: Listeners,
    pub key: JobKey,
    pub roster: Vec<RosterEntry>,
}

pub(super) struct JoinRound<'a> {
    settings: &'a JobSettings,
    leader: Leader,
    pending: PendingConnections,
    publisher: Publisher,
    own: JoinRequest,
    agreed: Agreed,
    entries: HashMap<usize, RosterEntry>,
    /// The random id of each rank's process, to tell a latecomer from a rank that reconnects.
    processes: Vec<u64>,
    /// The tokens of the connections of the ranks in `entries`. Any other connection may close
    /// without harm.
    joined: HashSet<usize>,
    /// The ranks that have connected, and the largest size that any of them claims. Together they
    /// say whether some rank has yet to be told of a failure.
    seen: HashSet<usize>,
    largest_size: usize,
}

impl<'a> JoinRound<'a> {
    pub(super) fn open(
        settings: &'a JobSettings,
        keys: RendezvousKeys,
        listeners: Listeners,
        own: JoinRequest,
    ) -> Result<Self> {
        let job = auth::nonce()?;
        let key = JobKey::derive(settings.secret(), &job);
        let endpoint = Endpoint { rank: 0, addresses: listeners.addresses() };
        let me = Identity { key, purpose: Purpose::Rendezvous, endpoint };
        let leader = Leader::new(settings.timeout())?;
        Ok(Self {
            settings,
            pending: PendingConnections::open(me, listeners, own.size, leader.registry())?,
            leader,
            publisher: Publisher::new(keys, job),
            agreed: Agreed::default(),
            entries: HashMap::new(),
            processes: vec![own.process],
            joined: HashSet::new(),
            seen: HashSet::from([0]),
            largest_size: own.size,
            own,
        })
    }

    /// Waits for every rank. On failure, the ranks that could be reached have been sent the error.
    /// `Err((_, true))` means that another rank 0 has taken over the store, and has not been sent
    /// it.
    pub(super) fn run(mut self, deadline: Instant) -> Result<Joined, (Error, bool)> {
        if let Err(error) = self.accept_all_ranks(deadline) {
            let displaced = self.publisher.displaced;
            if displaced || error.kind() == ErrorKind::Timeout {
                self.leader.abort(&error);
            } else {
                self.linger(&error);
            }
            return Err((error, displaced));
        }
        let Self {
            settings, mut leader, pending, publisher, mut entries, processes, joined, ..
        } = self;
        for (_, mut peer) in leader.connections.extract_if(|token, _| !joined.contains(&token.0)) {
            let error =
                messages::store_held(format_args!("it formed just as rank {} arrived", peer.rank));
            peer.connection.send(leader::error_frame(&error));
            // Unread input would turn the close into a reset, which can overtake the error.
            let _ = peer.connection.discard_input();
        }
        let key = pending.identity().key.clone();
        let mut listeners =
            pending.close(leader.registry()).map_err(|error| (error.into(), false))?;
        let roster: Vec<_> = (0..entries.len()).filter_map(|rank| entries.remove(&rank)).collect();
        if settings.launch().is_none() {
            let addresses = match publisher.keys.served_at() {
                [] => listeners.addresses(),
                served => served.to_vec(),
            };
            let job = RunningJob {
                job: settings.job().map(String::from),
                run: publisher.job,
                key: key.clone(),
                members: roster.iter().map(|entry| entry.member.clone()).collect(),
                processes,
            };
            match Responder::start(&addresses, job) {
                Ok(responder) => listeners.attach(responder),
                Err(error) => tracing::info!("latecomers will wait for their timeout: {error}"),
            }
        }
        Ok(Joined { leader, listeners, key, roster })
    }

    fn accept_all_ranks(&mut self, deadline: Instant) -> Result<()> {
        self.entries.insert(0, self.own.clone().check(0, &mut self.agreed)?);
        while self.entries.len() < self.own.size {
            let now = clock::now();
            if now >= deadline {
                return Err(self.missing_ranks(self.settings.timeout()));
            }
            self.publisher.refresh(self.settings, self.pending.identity(), now)?;
            // Anyone can write an `AuthFailure`, so a valid rank of that number gets a moment to
            // arrive before the report is believed.
            if let Some((rank, version, since)) = self.publisher.auth_failure
                && now >= since + GRACE
                && rank < self.own.size
                && !self.entries.contains_key(&rank)
            {
                self.seen.insert(rank);
                return Err(messages::auth_failure(rank, version, WIRE_VERSION));
            }
            for token in self.poll_connections(deadline)? {
                self.read_requests(token)?;
            }
        }
        Ok(())
    }

    /// Waits for socket events, takes in the connections that have authenticated, and returns the
    /// tokens to read from.
    fn poll_connections(&mut self, deadline: Instant) -> Result<Vec<Token>> {
        let ready = self.leader.wait(deadline.min(self.publisher.due))?;
        let now = clock::now();
        for &token in &ready {
            if token == PendingConnections::LISTENER {
                self.pending.accept(self.leader.registry(), now)?;
            } else if let Some((Endpoint { rank, .. }, connection)) = self.pending.advance(token) {
                self.leader.connections.insert(token, RankConnection { rank, connection });
            }
        }
        self.pending.expire(now);
        Ok(ready)
    }

    fn read_requests(&mut self, token: Token) -> Result<()> {
        while let Some(peer) = self.leader.connections.get_mut(&token) {
            let rank = peer.rank;
            match peer.receive() {
                Ok(None) => break,
                Ok(Some(Request::Join(request))) => self.accept_rank(token, rank, request)?,
                Ok(Some(Request::Expired(_)))
                    if self.entries.len() == self.own.size || !self.joined.contains(&token.0) => {}
                Ok(Some(Request::Expired(waited))) => return Err(self.missing_ranks(waited)),
                Ok(Some(Request::Exchange(_))) => {
                    let message = format!("rank {rank} sent an unexpected message during start-up");
                    return Err(Error::new(ErrorKind::Protocol, message).blaming([rank]));
                }
                Err(error) => {
                    self.leader.connections.remove(&token);
                    if self.joined.contains(&token.0) {
                        let name = self.entries[&rank].member.name(rank);
                        return Err(messages::lost(rank, &name, &error));
                    }
                }
            }
        }
        Ok(())
    }

    fn accept_rank(&mut self, token: Token, rank: usize, request: JoinRequest) -> Result<()> {
        if let Some(error) = request.launch_mismatch(&self.own) {
            if let Some(peer) = self.leader.connections.get_mut(&token) {
                peer.connection.send(leader::error_frame(&error));
            }
            return Ok(());
        }
        self.processes.push(request.process);
        self.seen.insert(rank);
        self.largest_size = self.largest_size.max(request.size);
        let name = request.member.name(rank);
        if let Some(first) = self.entries.get(&rank) {
            let both = format_args!("{} and {name}", first.member.name(rank));
            return Err(messages::duplicate(rank, both));
        }
        let entry = request.check(rank, &mut self.agreed)?;
        let ends = self.leader.connections.get(&token).and_then(|peer| peer.connection.ends());
        let remote =
            ends.is_some_and(|(near, far)| near.ip() != far.ip() && !far.ip().is_loopback());
        if remote && entry.member.addresses.iter().all(|address| address.ip().is_loopback()) {
            let problem = "listens on loopback, but is on another host than rank 0";
            return Err(messages::rejection(
                rank,
                format!("{name} {problem}; change its `interface`"),
            ));
        }
        tracing::debug!("{name} has arrived");
        self.entries.insert(rank, entry);
        self.joined.insert(token.0);
        Ok(())
    }

    fn missing_ranks(&self, waited: Duration) -> Error {
        let missing = (0..self.own.size).filter(|rank| !self.entries.contains_key(rank)).collect();
        let store_error =
            self.publisher.store_error.as_ref().map(|e| format!(" (the store failed: {e})"));
        let what = format!(
            "of {} never arrived{}; check that every rank started, with the same store, and can \
             reach rank 0 at {:?}",
            self.own.size,
            store_error.unwrap_or_default(),
            self.own.member.addresses
        );
        messages::timed_out(missing, &what, waited)
    }

    /// Keeps accepting connections until every rank has been sent `error` and has disconnected, or
    /// [`LINGER`] has passed.
    fn linger(mut self, error: &Error) {
        let (error_frame, deadline) = (leader::error_frame(error), clock::now() + LINGER);
        let mut told = HashSet::new();
        loop {
            self.leader.connections.retain(|&token, peer| {
                if told.insert(token.0) {
                    self.seen.insert(peer.rank);
                    peer.connection.send(error_frame.clone());
                }
                peer.connection.discard_input().is_ok()
            });
            self.seen.extend(self.publisher.auth_failure.map(|(rank, ..)| rank));
            let all_seen = (0..self.largest_size).all(|rank| self.seen.contains(&rank));
            let now = clock::now();
            if all_seen && self.leader.connections.is_empty()
                || now >= deadline
                || self.publisher.refresh(self.settings, self.pending.identity(), now).is_err()
                || self.poll_connections(deadline).is_err()
            {
                return;
            }
        }
    }
}
