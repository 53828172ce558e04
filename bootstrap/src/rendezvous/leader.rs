//! The leader's connections to the other ranks, and the rounds that it runs over them.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry, Token};
use serde::Serialize;
use tenon_transport_core::{Error, Result};

use super::GRACE;
use super::messages::{self, MAX_MESSAGE, Request};
use crate::members::Members;
use crate::net::{self, Connection, Frame};
use crate::{clock, interrupt};

/// An authenticated connection from a follower.
pub(super) struct RankConnection {
    pub rank: usize,
    pub connection: Connection,
}

impl RankConnection {
    pub(super) fn receive(&mut self) -> io::Result<Option<Request>> {
        self.connection.receive(MAX_MESSAGE)
    }
}

pub(super) struct Leader {
    pub connections: HashMap<Token, RankConnection>,
    /// Its own number.
    rank: usize,
    poll: Poll,
    events: Events,
    timeout: Duration,
}

impl Leader {
    pub(super) fn new(rank: usize, timeout: Duration) -> io::Result<Self> {
        let events = Events::with_capacity(256);
        Ok(Self { connections: HashMap::new(), rank, poll: Poll::new()?, events, timeout })
    }

    pub(super) fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    /// The sockets that are ready; none if the deadline came first.
    pub(super) fn wait(&mut self, deadline: Instant) -> Result<Vec<Token>> {
        let waited = net::wait(&mut self.poll, &mut self.events, Some(deadline));
        // The other ranks are sent this error, so it names this one.
        interrupt::check().map_err(|_| interrupt::error(&format!("rank {}", self.rank)))?;
        waited?;
        Ok(self.events.iter().map(|event| event.token()).collect())
    }

    /// Collects one part from every rank. An error that has already arrived takes precedence over
    /// an error in `mine`, which it may have caused.
    pub(super) fn gather(
        &mut self,
        mine: Result<Vec<u8>>,
        members: &Members,
    ) -> Result<Vec<Option<Vec<u8>>>> {
        let deadline = clock::now() + self.timeout;
        let mut parts = vec![None; members.len()];
        let mut expired =
            self.collect(self.connections.keys().copied().collect(), &mut parts, members)?;
        let own_error = |error| messages::forwarded(error, self.rank, &members.name(self.rank));
        parts[self.rank] = Some(mine.map_err(own_error)?);
        while members.ranks().any(|rank| parts[rank].is_none()) {
            if let Some(waited) = expired.or((clock::now() >= deadline).then_some(self.timeout)) {
                return Err(stalled(
                    members.ranks().filter(|&r| parts[r].is_none()).collect(),
                    waited,
                ));
            }
            let ready = self.wait(deadline)?;
            expired = self.collect(ready, &mut parts, members)?;
        }
        Ok(parts)
    }

    /// Reads parts from the `ready` connections. Returns the timeout of a rank whose deadline has
    /// passed, if there is one.
    fn collect(
        &mut self,
        ready: Vec<Token>,
        parts: &mut [Option<Vec<u8>>],
        members: &Members,
    ) -> Result<Option<Duration>> {
        let mut expired = None;
        for token in ready {
            let Some(peer) = self.connections.get_mut(&token) else { continue };
            let rank = peer.rank;
            let lost = |error| messages::lost(rank, &members.name(rank), &error);
            while let Some(request) = peer.receive().map_err(lost)? {
                match request {
                    Request::Exchange(Ok(part)) => parts[rank] = Some(part),
                    Request::Exchange(Err(error)) => {
                        return Err(messages::forwarded(error, rank, &members.name(rank)));
                    }
                    // With no part before it, this belongs to the previous round, and crossed that
                    // round's answer on the wire.
                    Request::Expired(_) if parts[rank].is_none() => {}
                    Request::Expired(waited) => expired = Some(waited),
                    Request::Join(_) => return Err(lost(io::Error::other("it joined twice"))),
                }
            }
        }
        Ok(expired)
    }

    /// Sends a round's result to every rank. It reads nothing, since a rank that has had its last
    /// answer may disconnect.
    pub(super) fn broadcast<T: Serialize>(&mut self, items: &[T]) -> Result<()> {
        let deadline = clock::now() + self.timeout;
        self.send_to_all(&Frame::of(&Ok::<_, Error>(items)));
        loop {
            let unsent =
                |peer: &mut RankConnection| (!peer.connection.flush()).then_some(peer.rank);
            let behind: HashSet<_> = self.connections.values_mut().filter_map(unsent).collect();
            if behind.is_empty() {
                return Ok(());
            }
            if clock::now() >= deadline {
                let in_order = (0..items.len()).filter(|rank| behind.contains(rank));
                return Err(stalled(in_order.collect(), self.timeout));
            }
            self.wait(deadline)?;
        }
    }

    /// Sends `error` to every rank. Closing a socket can discard what was last written to it, so
    /// this waits briefly for the ranks to disconnect first, except for those that are to blame.
    pub(super) fn abort(mut self, error: &Error) {
        let deadline = clock::now() + GRACE;
        self.send_to_all(&error_frame(error));
        self.connections.retain(|_, peer| !error.ranks().contains(&peer.rank));
        loop {
            self.connections.retain(|_, peer| peer.connection.discard_input().is_ok());
            if self.connections.is_empty()
                || clock::now() >= deadline
                || self.wait(deadline).is_err()
            {
                return;
            }
        }
    }

    pub(super) fn send_to_all(&mut self, frame: &Frame) {
        for peer in self.connections.values_mut() {
            peer.connection.send(frame.clone());
        }
    }
}

pub(super) fn error_frame(error: &Error) -> Frame {
    Frame::of(&Err::<(), _>(error))
}

fn stalled(ranks: Vec<usize>, waited: Duration) -> Error {
    messages::timed_out(ranks, "stalled during start-up; look for a stopped process", waited)
}
