//! Carries out the protocol's actions on sockets, and tells it what the sockets did.
//!
//! No method blocks, and none returns with an action left undone.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use tenon_transport_core::net::Interface;
use tenon_transport_core::{Error, Result};

use super::Charter;
use super::notes::{MAX_NOTE, Note, Role};
use super::protocol::{Action, DialFailure, Protocol};
use crate::auth::{Handshake, Identity, Listeners, Lobby, Purpose};
use crate::members::Members;
use crate::net::{Connection, Frame};

/// How soon to accept again after running out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

struct Line {
    rank: usize,
    connection: Connection,
    stage: Stage,
}

enum Stage {
    Calling(Handshake, Role),
    /// Authenticated, and waiting for the other end's `Note::Open`. Only the caller knows the role.
    Opening(Option<Role>),
    Up,
    /// Unusable, but held open lest the peer take its closing for this rank's death.
    Broken,
}

pub(super) struct Sockets {
    registry: Registry,
    lobby: Lobby,
    interface: Interface,
    members: Members,
    lines: HashMap<Token, Line>,
    accept_at: Option<Instant>,
    /// The last time that this process ran out of something, which no peer is to blame for.
    pub shortage: Option<Error>,
}

impl Sockets {
    pub(super) fn open(
        charter: &Charter,
        listeners: Listeners,
        registry: Registry,
    ) -> Result<Self> {
        let Charter { settings, members, key, .. } = *charter;
        let party = members.party(settings.rank());
        let me = Identity { key: key.clone(), purpose: Purpose::Control, party };
        Ok(Self {
            lobby: Lobby::open(me, listeners, 2 * members.len(), &registry)?,
            registry,
            interface: settings.ip_interface().clone(),
            members: members.clone(),
            lines: HashMap::new(),
            accept_at: None,
            shortage: None,
        })
    }

    pub(super) fn ready(&mut self, token: Token, protocol: &mut Protocol, now: Instant) {
        if token == Lobby::DOOR {
            return self.accept(now);
        }
        if let Some((party, connection)) = self.lobby.attend(token) {
            let (rank, me) = (party.rank, self.lobby.identity().party.rank);
            if rank < self.members.len() && rank != me && party == self.members.party(rank) {
                self.lines.insert(token, Line { rank, connection, stage: Stage::Opening(None) });
            }
        }
        loop {
            self.perform(protocol, now);
            if !self.read_one(token, protocol, now) {
                return;
            }
        }
    }

    /// Runs the timers, and returns when they must run again.
    pub(super) fn tick(&mut self, protocol: &mut Protocol, now: Instant) -> Instant {
        if self.accept_at.take_if(|at| *at <= now).is_some() {
            self.accept(now);
        }
        protocol.tick(now);
        self.perform(protocol, now);
        self.lobby.expire(now).into_iter().chain(self.accept_at).fold(protocol.due(), Instant::min)
    }

    pub(super) fn perform(&mut self, protocol: &mut Protocol, now: Instant) {
        while let Some(action) = protocol.actions.pop_front() {
            match action {
                Action::Dial(rank, role) => {
                    if let Err(failure) = self.dial(rank, role) {
                        protocol.dial_failed(rank, role, failure, now);
                    }
                }
                Action::Send(link, note) => {
                    if let Some(line) = self.lines.get_mut(&Token(link)) {
                        line.connection.send(Frame::of(&note));
                    }
                }
                Action::Close(link) => drop(self.lines.remove(&Token(link))),
            }
        }
    }

    /// Closes every socket.
    pub(super) fn hang_up(self) {
        for mut line in self.lines.into_values() {
            // The callee may be about to count this link as established.
            if matches!(line.stage, Stage::Opening(Some(_))) {
                line.connection.send(Frame::of(&Note::Goodbye));
            }
            // Unread input would turn the close into a reset, which can overtake the goodbye.
            let _ = line.connection.discard_input();
        }
    }

    /// Returns whether anything happened.
    fn read_one(&mut self, token: Token, protocol: &mut Protocol, now: Instant) -> bool {
        let Some(Line { rank, connection, stage }) = self.lines.get_mut(&token) else {
            return false;
        };
        let (rank, link) = (*rank, token.0);
        match stage {
            &mut Stage::Calling(ref mut handshake, role) => {
                match handshake.advance(self.lobby.identity(), connection) {
                    Ok(None) => return false,
                    Ok(Some(_)) => {
                        connection.send(Frame::of(&Note::Open(role)));
                        *stage = Stage::Opening(Some(role));
                    }
                    Err(error) => self.drop_unopened(token, error, protocol, now),
                }
            }
            &mut Stage::Opening(dialled) => match connection.receive(MAX_NOTE) {
                Ok(None) => return false,
                Ok(Some(Note::Open(asked))) => {
                    let role = dialled.unwrap_or(asked);
                    if dialled.is_none() {
                        connection.send(Frame::of(&Note::Open(role)));
                    }
                    if role == Role::Lifeline {
                        connection.keep_alive();
                    }
                    *stage = Stage::Up;
                    protocol.link_up(rank, (link, role), dialled.is_some(), now);
                }
                Ok(Some(_)) => {
                    self.drop_unopened(token, ErrorKind::InvalidData.into(), protocol, now);
                }
                Err(error) => self.drop_unopened(token, error, protocol, now),
            },
            Stage::Up => match connection.receive(MAX_NOTE) {
                Ok(None) => return false,
                Ok(Some(note)) => protocol.received(rank, link, note, now),
                Err(error) => match error.kind() {
                    ErrorKind::UnexpectedEof => protocol.link_closed(rank, link, now),
                    // On Linux a write fails so only if a FIN came before the reset.
                    ErrorKind::BrokenPipe if cfg!(target_os = "linux") => {
                        protocol.link_closed(rank, link, now);
                    }
                    ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                        protocol.link_reset(rank, link, now);
                    }
                    _ => {
                        *stage = Stage::Broken;
                        protocol.link_broken(rank, link, &error.to_string(), now);
                    }
                },
            },
            Stage::Broken => {
                let _ = connection.discard_input();
                return false;
            }
        }
        true
    }

    /// Closes a connection that failed before it was up. Only its caller cares.
    fn drop_unopened(
        &mut self,
        token: Token,
        why: io::Error,
        protocol: &mut Protocol,
        now: Instant,
    ) {
        if let Some(Line { rank, stage, .. }) = self.lines.remove(&token)
            && let Stage::Calling(_, role) | Stage::Opening(Some(role)) = stage
        {
            protocol.dial_failed(rank, role, dial_failure(why), now);
        }
    }

    fn accept(&mut self, now: Instant) {
        if let Err(error) = self.lobby.accept(&self.registry, now) {
            self.shortage = Some(Error::from(error).during("accepting a control connection"));
            self.accept_at = Some(now + ACCEPT_RETRY);
        }
    }

    fn dial(&mut self, rank: usize, role: Role) -> Result<(), DialFailure> {
        let callee = self.members.party(rank);
        let address = (self.interface.pick(&callee.addresses))
            .map_err(|error| DialFailure::Unreachable(error.to_string()))?;
        let mut connection = Connection::dial(address, &self.registry).map_err(|error| {
            if let Some(code @ (libc::EMFILE | libc::ENFILE)) = error.raw_os_error() {
                let shortage = Error::from(io::Error::from_raw_os_error(code));
                self.shortage = Some(shortage.during("opening a control connection"));
            }
            dial_failure(error)
        })?;
        let handshake = Handshake::call(self.lobby.identity(), callee, &mut connection)
            .map_err(dial_failure)?;
        let stage = Stage::Calling(handshake, role);
        self.lines.insert(connection.token(), Line { rank, connection, stage });
        Ok(())
    }
}

fn dial_failure(error: io::Error) -> DialFailure {
    match error.kind() {
        // A failed handshake means that the port has passed to another process.
        ErrorKind::ConnectionRefused | ErrorKind::InvalidData => DialFailure::Refused,
        ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
            DialFailure::Unreachable(error.to_string())
        }
        _ => DialFailure::Interrupted(Error::from(error).to_string()),
    }
}
