//! Where accepted connections wait until they have proved themselves.
//!
//! Those that fail, stall or are crowded out are dropped without a word; a real rank dials again.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};
use tenon_transport_core::Result;
use tenon_transport_core::net::{ForkSafe, Interface};

use super::{Handshake, Identity, Party};
use crate::net::Connection;

const PATIENCE: Duration = Duration::from_secs(10);
/// How many connections may wait, beyond one for each rank.
const SPARE_ROOM: usize = 64;

/// A rank's listeners, which serve rendezvous first and control afterwards.
#[derive(Default)]
pub(crate) struct Listeners {
    sockets: Vec<ForkSafe<TcpListener>>,
    companion: Option<Box<dyn Send + Sync>>,
}

impl Listeners {
    pub(crate) fn open(interface: &Interface) -> Result<Self> {
        let adopt = |listener| ForkSafe::open(|| Ok(TcpListener::from_std(listener)));
        let sockets = interface.listen()?.into_iter().map(adopt).collect::<io::Result<_>>()?;
        Ok(Self { sockets, companion: None })
    }

    /// Keeps `companion` until the listeners close, which is when the rank leaves its world.
    pub(crate) fn keep(&mut self, companion: impl Send + Sync + 'static) {
        self.companion = Some(Box::new(companion));
    }

    pub(crate) fn addresses(&self) -> Vec<SocketAddr> {
        self.sockets.iter().filter_map(|listener| listener.local_addr().ok()).collect()
    }
}

struct Visitor {
    connection: Connection,
    handshake: Handshake,
    deadline: Instant,
}

pub(crate) struct Lobby {
    me: Identity,
    listeners: Listeners,
    /// Oldest first.
    visitors: BTreeMap<Token, Visitor>,
    capacity: usize,
}

impl Lobby {
    /// The token of the listeners: when it is ready, call [`accept`](Self::accept).
    pub(crate) const DOOR: Token = Token(0);

    pub(crate) fn open(
        me: Identity,
        mut listeners: Listeners,
        ranks: usize,
        registry: &Registry,
    ) -> io::Result<Self> {
        for listener in &mut listeners.sockets {
            registry.register(&mut **listener, Self::DOOR, Interest::READABLE)?;
        }
        Ok(Self { me, listeners, visitors: BTreeMap::new(), capacity: ranks + SPARE_ROOM })
    }

    pub(crate) fn close(mut self, registry: &Registry) -> io::Result<Listeners> {
        self.listeners
            .sockets
            .iter_mut()
            .try_for_each(|listener| registry.deregister(&mut **listener))?;
        Ok(self.listeners)
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.me
    }

    /// After an error connections may be left waiting, with no new event to say so.
    pub(crate) fn accept(&mut self, registry: &Registry, now: Instant) -> io::Result<()> {
        for listener in &self.listeners.sockets {
            while let Some(connection) = Connection::accept(listener, registry)? {
                let (handshake, deadline) = (Handshake::answer(), now + PATIENCE);
                self.visitors
                    .insert(connection.token(), Visitor { connection, handshake, deadline });
                if self.visitors.len() > self.capacity {
                    self.visitors.pop_first();
                }
            }
        }
        Ok(())
    }

    /// Hands over the connection of `token` if it is here and has now proved itself. More may have
    /// arrived behind the handshake, so the caller must read at once.
    pub(crate) fn attend(&mut self, token: Token) -> Option<(Party, Connection)> {
        let visitor = self.visitors.get_mut(&token)?;
        let outcome = visitor.handshake.advance(&self.me, &mut visitor.connection).transpose()?;
        let Visitor { connection, .. } = self.visitors.remove(&token)?;
        let party = outcome.inspect_err(|error| tracing::debug!("dropped a visitor: {error}"));
        Some((party.ok()?, connection))
    }

    /// Drops those whose time is up, and returns when the next one's will be.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let oldest = self.visitors.first_entry()?;
            if oldest.get().deadline > now {
                return Some(oldest.get().deadline);
            }
            oldest.remove();
        }
    }
}
