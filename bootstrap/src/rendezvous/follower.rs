//! Rendezvous as every rank but 0 sees it: find rank 0, then ask and be answered.

use std::io;
use std::time::{Duration, Instant};

use mio::Poll;
use serde::de::DeserializeOwned;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::board::{Board, Outsider, Record};
use super::messages::{self, MAX_MESSAGE, Request};
use super::{GRACE, occupancy, pause};
use crate::auth::{Handshake, Identity, JobKey, Party, Purpose};
use crate::config::{JobSettings, StoreChoice};
use crate::members::Members;
use crate::net::{Connection, Frame};
use crate::{WIRE_VERSION, clock};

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
        settings: &JobSettings,
        store: &StoreChoice,
        party: Party,
        deadline: Instant,
    ) -> Result<(Self, JobKey)> {
        let (board, started) = (Board::visit(settings, store, deadline)?, clock::now());
        let is_hosted = matches!(store, StoreChoice::Hosted(_));
        let (mut ticket, mut setback, mut is_held) = (None, None, false);
        // Most ranks have found rank 0 by then, and need not ask whether their number is taken.
        let mut ask_at = started + GRACE / 2;
        while clock::now() < deadline {
            if clock::now() >= ask_at {
                occupancy::check(settings, || {
                    let record = board.leader().inspect_err(|_| ticket = None);
                    record.ok().flatten().map(|record| record.addresses).unwrap_or_default()
                })?;
                ask_at = clock::now() + GRACE;
            }
            let error = match fresh_record(&board, &mut ticket) {
                Ok(Some(record)) => {
                    is_held = false;
                    let key = unlock(&record, settings, &board)?;
                    let address = settings.ip_interface().pick(&record.addresses)?;
                    let me = Identity { key, purpose: Purpose::Rendezvous, party: party.clone() };
                    let leader = Party { rank: 0, addresses: record.addresses };
                    let deadline = deadline.min(clock::now() + DIAL_PATIENCE);
                    match Self::dial(settings, &me, leader, address, deadline) {
                        Ok(follower) => return Ok((follower, me.key)),
                        Err(error) => Error::from(error).during(format_args!("dialling {address}")),
                    }
                }
                Ok(None) => {
                    if is_hosted {
                        match board.is_another_jobs() {
                            Ok(owner) => is_held = owner.unwrap_or(is_held),
                            // The next rank 0 to serve the store starts its clock anew.
                            Err(_) => ticket = None,
                        }
                    }
                    Error::new(ErrorKind::Timeout, "it wrote nothing there")
                }
                Err(error) if error.kind() == ErrorKind::Config => return Err(error),
                Err(error) => error,
            };
            // An attempt that the deadline cut short says less than the one before it.
            if setback.is_none() || clock::now() < deadline {
                tracing::trace!("no rank 0 yet: {error}");
                setback = Some(error);
            }
            pause(ticket.map_or(started, |ticket| ticket.taken), deadline)?;
        }
        let setback = setback.map(|error| format!(" ({error})")).unwrap_or_default();
        let advice = match settings.launch().filter(|launch| launch.gave_rank) {
            _ if is_held => "another job holds the store, or did while this rank waited; check \
                             that rank 0 started, and give every job its own port"
                .into(),
            Some(launch) => format!(
                "check that it started with this store and took its rank from {}, as this rank \
                 did, and that this host can reach it",
                launch.name
            ),
            None => format!(
                "check that it started with this store, that this host can reach it, and that no \
                 other rank {} took this one's place",
                party.rank
            ),
        };
        let what = format!("could not be reached through {store:?}{setback}; {advice}");
        Err(messages::overdue(vec![0], &what, settings.timeout()))
    }

    fn dial(
        settings: &JobSettings,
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
            answer = self.round(&Request::Expired(self.timeout), clock::now() + GRACE);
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
        match self.round::<()>(request, clock::now() + GRACE) {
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

#[derive(Clone, Copy)]
struct Ticket {
    number: i64,
    taken: Instant,
}

/// A record that was written after `ticket` was taken, if there is one yet.
///
/// The ticket is kept only while the rank waits for that. A record that leads nowhere and a store
/// that fails both call for a new one, since rank 0 or the store may have been replaced.
fn fresh_record(board: &Board, ticket: &mut Option<Ticket>) -> Result<Option<Record>> {
    let take = || board.take_ticket().map(|number| Ticket { number, taken: clock::now() });
    let held = ticket.take().map_or_else(take, Ok)?;
    let record = board.leader()?.filter(|record| record.clock >= held.number);
    *ticket = record.is_none().then_some(held);
    Ok(record)
}

/// A rank without the job's key cannot speak to rank 0, so it leaves word in the store.
fn unlock(record: &Record, settings: &JobSettings, board: &Board) -> Result<JobKey> {
    record.unlock(settings.secret()).ok_or_else(|| {
        let rank = settings.rank();
        let _ = board.set_outsider(&Outsider { job: record.job, rank, version: WIRE_VERSION });
        messages::outsider(rank, WIRE_VERSION, record.version)
    })
}
