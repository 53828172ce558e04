//! Rendezvous as every rank but 0 sees it: find rank 0, then ask and be answered.

use std::time::{Duration, Instant};
use std::{io, thread};

use mio::Poll;
use serde::de::DeserializeOwned;

use super::board::{Board, Outsider, Record};
use super::messages::{self, MAX_MESSAGE, Request};
use super::{GRACE, Members, pause_after};
use crate::auth::{Handshake, Identity, Key, Party, Purpose};
use crate::config::StoreChoice;
use crate::net::{Connection, Frame};
use crate::{Error, ErrorKind, Result, Settings, WIRE_VERSION, interrupt};

/// How long one attempt to reach rank 0 may take before the store is asked again.
const DIAL_PATIENCE: Duration = Duration::from_secs(10);

/// A proven connection to rank 0.
pub(super) struct Follower {
    connection: Connection,
    poll: Poll,
    leader: String,
    size: usize,
    timeout: Duration,
}

impl Follower {
    /// Tries until `deadline`, since neither rank 0 nor its store need have started.
    pub(super) fn find(
        settings: &Settings,
        store: &StoreChoice,
        party: Party,
        deadline: Instant,
    ) -> Result<(Self, Key)> {
        let (board, started) = (Board::visit(settings, store, deadline)?, Instant::now());
        let mut setback = None;
        while Instant::now() < deadline {
            let error = match fresh_record(&board, deadline) {
                Ok(Some(record)) => {
                    let key = unlock(&record, settings, &board)?;
                    let address = settings.ip_interface().pick(&record.addresses)?;
                    let me = Identity { key, purpose: Purpose::Rendezvous, party: party.clone() };
                    let leader = Party { rank: 0, addresses: record.addresses };
                    let deadline = deadline.min(Instant::now() + DIAL_PATIENCE);
                    match Self::dial(settings, &me, leader, address, deadline) {
                        Ok(follower) => return Ok((follower, me.key)),
                        Err(error) => Error::from(error).during(format_args!("dialling {address}")),
                    }
                }
                Ok(None) => Error::new(ErrorKind::Timeout, "it wrote nothing there"),
                Err(error) if error.kind() == ErrorKind::Config => return Err(error),
                Err(error) => error,
            };
            // An attempt that the deadline cut short says less than the one before it.
            if setback.is_none() || Instant::now() < deadline {
                tracing::debug!("no rank 0 yet: {error}");
                setback = Some(error);
            }
            pause(started, deadline)?;
        }
        let setback = setback.map(|error| format!(" ({error})")).unwrap_or_default();
        let what = format!(
            "could not be reached through {store:?}{setback}; check that it started with this \
             store, that this host can reach it, and that no other rank {} took this one's place",
            party.rank
        );
        Err(messages::overdue(vec![0], &what, settings.timeout()))
    }

    fn dial(
        settings: &Settings,
        me: &Identity,
        leader: Party,
        address: std::net::SocketAddr,
        deadline: Instant,
    ) -> io::Result<Self> {
        let mut poll = Poll::new()?;
        let mut connection = Connection::dial(address, poll.registry())?;
        let mut handshake = Handshake::call(me, leader, &mut connection)?;
        connection.block_on(&mut poll, deadline, |connection| handshake.advance(me, connection))?;
        let leader = format!("rank 0 (at {address})");
        Ok(Self { connection, poll, leader, size: settings.size(), timeout: settings.timeout() })
    }

    pub(super) fn learn_names(&mut self, members: &Members) {
        self.leader = members.name(0);
    }

    /// Sends `request`, and returns rank 0's answer: one item for each rank.
    pub(super) fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        deadline: Instant,
    ) -> Result<Vec<T>> {
        let mut answer = self.round(request, deadline);
        if answer.as_ref().is_err_and(late) {
            answer = self.round(&Request::Expired(self.timeout), Instant::now() + GRACE);
        }
        match answer {
            Ok(Ok(items)) if items.len() != self.size => {
                let message = format!("{} answered for {} ranks", self.leader, items.len());
                Err(Error::new(ErrorKind::Protocol, message).blaming([0]))
            }
            Ok(verdict) => verdict,
            Err(error) if late(&error) => {
                let what = "stopped answering during start-up; check that it is still running";
                Err(messages::overdue(vec![0], what, self.timeout))
            }
            Err(error) => Err(messages::lost(0, &self.leader, &error)),
        }
    }

    /// Sends a request that holds an error, and waits briefly for the job's verdict, which names
    /// an earlier cause if there was one.
    pub(super) fn confess(mut self, request: &Request) -> Option<Error> {
        match self.round::<()>(request, Instant::now() + GRACE) {
            Ok(verdict) => verdict.err(),
            Err(error) => (!late(&error)).then(|| messages::lost(0, &self.leader, &error)),
        }
    }

    fn round<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        deadline: Instant,
    ) -> io::Result<Result<Vec<T>>> {
        let limit = MAX_MESSAGE.saturating_mul(self.size);
        self.connection.send(Frame::of(request));
        self.connection.block_on(&mut self.poll, deadline, |connection| connection.receive(limit))
    }
}

fn late(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::TimedOut
}

/// A record written since this call began, or `None` at the deadline.
fn fresh_record(board: &Board, deadline: Instant) -> Result<Option<Record>> {
    let (ticket, started) = (board.take_ticket()?, Instant::now());
    loop {
        pause(started, deadline)?;
        if Instant::now() >= deadline {
            return Ok(None);
        }
        if let Some(record) = board.leader()?.filter(|record| record.clock >= ticket) {
            return Ok(Some(record));
        }
    }
}

/// A rank without the job's key cannot speak to rank 0, so it leaves word in the store.
fn unlock(record: &Record, settings: &Settings, board: &Board) -> Result<Key> {
    record.unlock(settings.secret()).ok_or_else(|| {
        let rank = settings.rank();
        let _ = board.set_outsider(&Outsider { job: record.job, rank, version: WIRE_VERSION });
        messages::outsider(rank, WIRE_VERSION, record.version)
    })
}

fn pause(since: Instant, deadline: Instant) -> Result<()> {
    let now = Instant::now();
    let pause = pause_after(now - since).min(deadline.saturating_duration_since(now));
    thread::sleep(interrupt::bound(pause));
    interrupt::check()
}
