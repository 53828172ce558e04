//! Rank 0's connections to the other ranks, and the rounds that it runs over them.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry, Token};
use serde::Serialize;
use tenon_transport_core::{Error, Result};

use super::GRACE;
use super::messages::{self, MAX_MESSAGE, Request};
use crate::clock;
use crate::members::Members;
use crate::net::{self, Connection, Frame};

pub(super) struct Seat {
    pub rank: usize,
    pub connection: Connection,
}

impl Seat {
    pub(super) fn receive(&mut self) -> io::Result<Option<Request>> {
        self.connection.receive(MAX_MESSAGE)
    }
}

pub(super) struct Leader {
    pub seats: HashMap<Token, Seat>,
    poll: Poll,
    events: Events,
    timeout: Duration,
}

impl Leader {
    pub(super) fn new(timeout: Duration) -> io::Result<Self> {
        let events = Events::with_capacity(256);
        Ok(Self { seats: HashMap::new(), poll: Poll::new()?, events, timeout })
    }

    pub(super) fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    /// The sockets that are ready; none if the deadline came first.
    pub(super) fn wait(&mut self, deadline: Instant) -> io::Result<Vec<Token>> {
        net::wait(&mut self.poll, &mut self.events, Some(deadline))?;
        Ok(self.events.iter().map(|event| event.token()).collect())
    }

    /// Collects one part from every rank. An error that is already waiting goes before `mine`,
    /// which it may have caused.
    pub(super) fn gather(
        &mut self,
        mine: Result<Vec<u8>>,
        members: &Members,
    ) -> Result<Vec<Vec<u8>>> {
        let deadline = clock::now() + self.timeout;
        let mut parts = vec![None; members.len()];
        let mut impatient =
            self.collect(self.seats.keys().copied().collect(), &mut parts, members)?;
        parts[0] = Some(mine.map_err(|error| messages::passed_on(error, 0, &members.name(0)))?);
        while parts.contains(&None) {
            if let Some(waited) = impatient.or((clock::now() >= deadline).then_some(self.timeout)) {
                return Err(stalled(
                    (0..parts.len()).filter(|&r| parts[r].is_none()).collect(),
                    waited,
                ));
            }
            let ready = self.wait(deadline)?;
            impatient = self.collect(ready, &mut parts, members)?;
        }
        Ok(parts.into_iter().flatten().collect())
    }

    /// Returns the timeout of a rank that will wait no longer, if there is one.
    fn collect(
        &mut self,
        ready: Vec<Token>,
        parts: &mut [Option<Vec<u8>>],
        members: &Members,
    ) -> Result<Option<Duration>> {
        let mut impatient = None;
        for token in ready {
            let Some(seat) = self.seats.get_mut(&token) else { continue };
            let rank = seat.rank;
            let lost = |error| messages::lost(rank, &members.name(rank), &error);
            while let Some(request) = seat.receive().map_err(lost)? {
                match request {
                    Request::Exchange(Ok(part)) => parts[rank] = Some(part),
                    Request::Exchange(Err(error)) => {
                        return Err(messages::passed_on(error, rank, &members.name(rank)));
                    }
                    // With no part before it, it crossed the answer to the last round.
                    Request::Expired(_) if parts[rank].is_none() => {}
                    Request::Expired(waited) => impatient = Some(waited),
                    Request::Join(_) => return Err(lost(io::Error::other("it joined twice"))),
                }
            }
        }
        Ok(impatient)
    }

    /// Answers a round. It reads nothing, since a rank that has had its last answer may hang up.
    pub(super) fn broadcast<T: Serialize>(&mut self, items: &[T]) -> Result<()> {
        let deadline = clock::now() + self.timeout;
        self.send_to_all(&Frame::of(&Ok::<_, Error>(items)));
        loop {
            let unsent = |seat: &mut Seat| (!seat.connection.flush()).then_some(seat.rank);
            let mut behind: Vec<_> = self.seats.values_mut().filter_map(unsent).collect();
            if behind.is_empty() {
                return Ok(());
            }
            if clock::now() >= deadline {
                behind.sort_unstable();
                return Err(stalled(behind, self.timeout));
            }
            self.wait(deadline)?;
        }
    }

    /// Tells every rank of `error`. Closing a socket can destroy what was last written to it, so
    /// this waits briefly for them to hang up first, except for those that are to blame.
    pub(super) fn dismiss(mut self, error: &Error) {
        let deadline = clock::now() + GRACE;
        self.send_to_all(&verdict(error));
        self.seats.retain(|_, seat| !error.ranks().contains(&seat.rank));
        loop {
            self.seats.retain(|_, seat| seat.connection.discard_input().is_ok());
            if self.seats.is_empty() || clock::now() >= deadline || self.wait(deadline).is_err() {
                return;
            }
        }
    }

    pub(super) fn send_to_all(&mut self, frame: &Frame) {
        for seat in self.seats.values_mut() {
            seat.connection.send(frame.clone());
        }
    }
}

pub(super) fn verdict(error: &Error) -> Frame {
    Frame::of(&Err::<(), _>(error))
}

fn stalled(ranks: Vec<usize>, waited: Duration) -> Error {
    messages::overdue(ranks, "stalled during start-up; look for a stopped process", waited)
}
