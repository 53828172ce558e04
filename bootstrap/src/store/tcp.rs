//! A client of PyTorch's TCP store, which may also serve it.
//!
//! A connection is dropped after any error, so a late reply is never taken for a later request's.

use std::net::SocketAddr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use async_trait::async_trait;
use mio::Poll;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::server::Server;
use super::wire::{self, MAGIC, MAX_KEY, MAX_VALUE, ParseError, READY, Reader, Request};
use super::{Store, StoreAddress, Timeouts, check_size};
use crate::clock;
use crate::net::Connection;

/// A store that speaks the protocol of PyTorch's `TCPStore`, and sees the same keys.
///
/// `store=tcp://host:port` sets one up for as long as ranks connect; this type is for one that
/// lives longer. Keys are limited to 8 KiB and values to 8 MiB. An operation blocks the thread
/// that polls it, for at most the timeout, and connects first if need be.
///
/// ```
/// use std::{sync::Arc, time::Duration};
/// use tenon::Config;
/// use tenon::store::TcpStore;
///
/// let server = TcpStore::serve(([127, 0, 0, 1], 0).into())?;
/// let client = TcpStore::client(&server.url())?.timeout(Duration::from_secs(5));
/// let config = Config::new().rank(1).size(2).with_store(Arc::new(client));
/// # Ok::<(), tenon::Error>(())
/// ```
pub struct TcpStore {
    address: StoreAddress,
    timeouts: Timeouts,
    session: Mutex<Option<Session>>,
    server: Option<Server>,
}

impl TcpStore {
    /// A client of the store at `tcp://host:port`, which need not be up yet.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if `url` is malformed.
    pub fn client(url: &str) -> Result<Self> {
        let bad = |hint| Error::new(ErrorKind::Config, format!("bad store address: {hint}"));
        StoreAddress::from_url(url).map(Self::at).map_err(bad)
    }

    /// Serves a new store at `address` until the result, which is also a client, is dropped.
    /// Port 0 takes a free port.
    ///
    /// # Errors
    /// If `address` cannot be bound.
    pub fn serve(address: SocketAddr) -> Result<Self> {
        Self::bind(&[address]).map_err(|error| {
            Error::from(error).during(format_args!("serving a store at {address}"))
        })
    }

    /// Sets the longest that one operation takes: 10 seconds unless set.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeouts: self.timeouts.each(timeout), ..self }
    }

    /// The store's address, as `tcp://host:port`.
    pub fn url(&self) -> String {
        self.address.to_string()
    }

    pub(crate) fn at(address: StoreAddress) -> Self {
        Self { address, timeouts: Timeouts::DEFAULT, session: Mutex::default(), server: None }
    }

    pub(crate) fn bind(candidates: &[SocketAddr]) -> io::Result<Self> {
        let server = Server::start(candidates)?;
        let address = server.addresses[0].into();
        Ok(Self { server: Some(server), ..Self::at(address) })
    }

    /// No operation will outlast `deadline`.
    pub(crate) fn until(self, deadline: Instant) -> Self {
        Self { timeouts: self.timeouts.until(deadline), ..self }
    }

    fn with_session<T>(&self, operation: impl FnOnce(&mut Session) -> io::Result<T>) -> Result<T> {
        let mut slot = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        let deadline = self.timeouts.deadline();
        let attempt = || {
            let mut session = match slot.take() {
                Some(session) => Session { deadline, ..session },
                None => Session::open(&self.address, deadline)?,
            };
            let answer = operation(&mut session)?;
            *slot = Some(session);
            io::Result::Ok(answer)
        };
        attempt().map_err(|error| {
            let late = error.kind() == io::ErrorKind::TimedOut;
            let kind = if late { ErrorKind::Timeout } else { ErrorKind::Rendezvous };
            Error::new(kind, Error::from(error).to_string()).during(&self.address)
        })
    }
}

#[async_trait]
impl Store for TcpStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        check_size(MAX_VALUE, "value", value.len())?;
        let request = Request::Set { key: wire_key(key)?, value: value.to_vec() };
        self.with_session(|session| {
            session.connection.send(request.encode());
            // A set has no reply, so a ping after it shows that the server has applied it.
            session.ping()
        })
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let key = wire_key(key)?;
        self.with_session(|session| {
            // Asking for a missing key would end the connection.
            if session.ask(Request::Check(vec![key.clone()]), |reply| reply.array())? != [READY] {
                return Ok(None);
            }
            session.ask(Request::Get(key), |reply| Ok(Some(reply.value()?.to_vec())))
        })
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let request = Request::Add { key: wire_key(key)?, delta };
        self.with_session(|session| {
            session.ask(request, |reply| reply.array().map(i64::from_le_bytes))
        })
    }

    fn is_local(&self) -> bool {
        self.address.is_loopback()
    }

    fn server(&self) -> Option<(String, u16)> {
        Some(self.address.host_and_port())
    }
}

impl fmt::Debug for TcpStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let serving = self.server.is_some();
        f.debug_struct("TcpStore").field("url", &self.url()).field("serving", &serving).finish()
    }
}

/// PyTorch's client puts a slash before every key.
fn wire_key(key: &str) -> Result<Vec<u8>> {
    check_size(MAX_KEY - 1, "key", key.len())?;
    Ok([b"/", key.as_bytes()].concat())
}

struct Session {
    connection: Connection,
    poll: Poll,
    deadline: Instant,
}

impl Session {
    /// Tries each address of the host for an equal share of the time that is left.
    fn open(address: &StoreAddress, deadline: Instant) -> io::Result<Self> {
        let candidates = address.resolve()?;
        let mut first_error = None;
        for (tried, &candidate) in candidates.iter().enumerate() {
            let now = clock::now();
            let share = deadline.saturating_duration_since(now) / (candidates.len() - tried) as u32;
            match Self::connect(candidate, now + share) {
                Ok(session) => return Ok(Self { deadline, ..session }),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| io::Error::other("the host has no address")))
    }

    fn connect(address: SocketAddr, deadline: Instant) -> io::Result<Self> {
        let poll = Poll::new()?;
        let connection = Connection::dial(address, poll.registry())?;
        let mut session = Self { connection, poll, deadline };
        session.connection.send(Request::Validate(MAGIC).encode());
        let outcome = session.ping();
        // Dialling a local port that nobody listens on can connect the socket to itself.
        match session.connection.ends() {
            Some((near, far)) if near == far => Err(io::ErrorKind::ConnectionRefused.into()),
            _ => outcome.map(|()| session),
        }
    }

    fn ping(&mut self) -> io::Result<()> {
        const NONCE: [u8; 4] = *b"tnon";
        match self.ask(Request::Ping(NONCE), |reply| reply.array())? {
            NONCE => Ok(()),
            _ => Err(wire::invalid("what listens there is not a store")),
        }
    }

    fn ask<T>(
        &mut self,
        request: Request,
        read: impl Fn(&mut Reader) -> Result<T, ParseError>,
    ) -> io::Result<T> {
        self.connection.send(request.encode());
        self.connection.block_on(&mut self.poll, self.deadline, |connection| {
            connection.receive_with(|bytes| wire::parse(bytes, &read))
        })
    }
}
