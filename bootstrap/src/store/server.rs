//! Serves PyTorch's store protocol from one thread.
//!
//! A client that breaks the protocol or a limit is dropped, and no other is affected. One that
//! does not read its replies is not read from, so it holds at most one request and one reply.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{io, mem};

use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token};
use tenon_transport_core::net::ForkSafe;

use super::sum;
use super::wire::{self, MAGIC, MAX_VALUE, NOT_READY, ParseError, READY, Request, Writer, invalid};
use crate::net::{Connection, PollThread};
use crate::{clock, net};

const LISTENER: Token = Token(0);
const STOP: Token = Token(1);

/// The most that the store holds, counting `ENTRY_COST` bytes of bookkeeping for each key.
const CAPACITY: usize = 256 << 20;
const ENTRY_COST: usize = 64;
const MAX_REPLY: usize = 4 * MAX_VALUE;

/// How many connections may have yet to send the magic number, and for how long.
const MAX_UNVALIDATED: usize = 256;
const VALIDATE_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon to accept again after running out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Serves until it is dropped, and then has closed its port.
pub(super) struct Server {
    _thread: PollThread,
    /// The addresses that were bound, with the real port if 0 was asked for. Never empty.
    pub addresses: Vec<SocketAddr>,
}

impl Server {
    pub(super) fn start(candidates: &[SocketAddr]) -> io::Result<Self> {
        let mut listeners = listen(candidates)?;
        let addresses = listeners.iter().map(|one| one.local_addr()).collect::<Result<_, _>>()?;
        let poll = Poll::new()?;
        for listener in &mut listeners {
            poll.registry().register(&mut **listener, LISTENER, Interest::READABLE)?;
        }
        let serve = move |poll| {
            let service = Service {
                poll,
                listeners,
                accept_at: None,
                clients: HashMap::new(),
                unvalidated: VecDeque::new(),
                waiters: HashSet::new(),
                table: Table::default(),
            };
            service.run().unwrap_or_else(|error| tracing::error!("the store stopped: {error}"));
        };
        Ok(Self {
            _thread: PollThread::spawn("tenon-store", poll, STOP, Box::new(serve))?,
            addresses,
        })
    }
}

/// Binds the first of `candidates` that this host has and, for clients that lack its family, the
/// first of the other family that can be bound.
fn listen(candidates: &[SocketAddr]) -> io::Result<Vec<ForkSafe<TcpListener>>> {
    let bind = |&at: &SocketAddr| {
        ForkSafe::open(|| tenon_transport_core::net::bind(at).map(TcpListener::from_std))
    };
    let mut absent = io::Error::other("the host has no address");
    for address in candidates {
        match bind(address) {
            Ok(first) => {
                let mut others = candidates.iter().filter(|at| at.is_ipv4() != address.is_ipv4());
                return Ok([first]
                    .into_iter()
                    .chain(others.find_map(|at| bind(at).ok()))
                    .collect());
            }
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => absent = error,
            Err(error) => return Err(error),
        }
    }
    Err(absent)
}

struct Client {
    connection: Connection,
    /// The keys that the client is waiting for, if it has sent a `Wait`.
    awaited: Option<Vec<Vec<u8>>>,
}

struct Service {
    poll: Poll,
    listeners: Vec<ForkSafe<TcpListener>>,
    accept_at: Option<Instant>,
    clients: HashMap<Token, Client>,
    /// Clients that have not sent the magic number, oldest first, with their deadlines.
    unvalidated: VecDeque<(Token, Instant)>,
    /// The tokens of the clients that are in a wait.
    waiters: HashSet<usize>,
    table: Table,
}

impl Service {
    fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            let due =
                self.unvalidated.front().map(|&(_, due)| due).into_iter().chain(self.accept_at);
            net::wait(&mut self.poll, &mut events, due.min())?;
            for event in &events {
                match event.token() {
                    STOP => return Ok(()),
                    LISTENER => self.accept(),
                    token => self.serve_or_disconnect(token),
                }
            }
            let now = clock::now();
            if self.accept_at.take_if(|at| *at <= now).is_some() {
                self.accept();
            }
            while let Some(&(token, _)) = self.unvalidated.front().filter(|&&(_, due)| due <= now) {
                self.disconnect(token);
            }
            if mem::take(&mut self.table.grew) {
                self.release_waiters();
            }
        }
    }

    fn accept(&mut self) {
        loop {
            let registry = self.poll.registry();
            let next =
                self.listeners.iter().find_map(|l| Connection::accept(l, registry).transpose());
            let connection = match next {
                Some(Ok(connection)) => connection,
                None => return,
                Some(Err(error)) => {
                    tracing::debug!("the store cannot accept: {error}");
                    self.accept_at = Some(clock::now() + ACCEPT_RETRY);
                    return;
                }
            };
            let token = connection.token();
            self.clients.insert(token, Client { connection, awaited: None });
            self.unvalidated.push_back((token, clock::now() + VALIDATE_TIMEOUT));
            self.serve_or_disconnect(token);
            if self.unvalidated.len() > MAX_UNVALIDATED
                && let Some((oldest, _)) = self.unvalidated.pop_front()
            {
                self.disconnect(oldest);
            }
        }
    }

    fn serve_or_disconnect(&mut self, token: Token) {
        if let Err(error) = self.serve(token) {
            tracing::trace!("the store drops a client: {error}");
            self.disconnect(token);
        }
    }

    fn serve(&mut self, token: Token) -> io::Result<()> {
        let Some(Client { connection, awaited }) = self.clients.get_mut(&token) else {
            return Ok(());
        };
        if let Some(index) = self.unvalidated.iter().position(|&(other, _)| other == token) {
            if connection.receive_with(|bytes| wire::parse(bytes, read_magic))?.is_none() {
                return Ok(());
            }
            self.unvalidated.remove(index);
        }
        while connection.flush()
            && let Some(request) = connection.receive_with(|b| wire::parse(b, Request::read))?
        {
            if let Some(reply) = self.table.apply(request, awaited)? {
                connection.send(reply.finish());
            }
        }
        if awaited.is_some() {
            self.waiters.insert(token.0);
        }
        Ok(())
    }

    fn release_waiters(&mut self) {
        self.waiters.retain(|&token| {
            let Some(client) = self.clients.get_mut(&Token(token)) else { return false };
            if client.awaited.take_if(|keys| self.table.has_all(keys)).is_some() {
                client.connection.send(Writer::default().raw([READY]).finish());
            }
            client.awaited.is_some()
        });
    }

    fn disconnect(&mut self, token: Token) {
        self.clients.remove(&token);
        self.unvalidated.retain(|&(other, _)| other != token);
        self.waiters.remove(&token.0);
    }
}

/// Reads the `Validate` request. It looks at five bytes at most, so that a stray client cannot make
/// the server buffer more.
fn read_magic(input: &mut wire::Reader) -> Result<(), ParseError> {
    let valid = input.array()? == [0] && input.array()? == MAGIC.to_le_bytes();
    valid.then_some(()).ok_or(ParseError::Invalid("no magic number"))
}

#[derive(Default)]
struct Table {
    entries: HashMap<Vec<u8>, Vec<u8>>,
    bytes: usize,
    /// Whether a key was created since waiters were last looked at.
    grew: bool,
}

impl Table {
    /// Applies a request, and returns the reply if one is due now. The protocol has no way to
    /// report an error but to disconnect.
    fn apply(
        &mut self,
        request: Request,
        awaited: &mut Option<Vec<Vec<u8>>>,
    ) -> io::Result<Option<Writer>> {
        let reply = Writer::default();
        Ok(Some(match request {
            Request::Validate(MAGIC) => return Ok(None),
            Request::Validate(_) => return Err(invalid("a wrong magic number")),
            Request::Set { key, value } => return self.insert(key, value).map(|()| None),
            Request::CompareSet { key, expected, desired } => match self.entries.get(&key) {
                Some(current) if *current != expected => reply.blob(current),
                None if !expected.is_empty() => reply.blob(&expected),
                _ => {
                    let reply = reply.blob(&desired);
                    self.insert(key, desired)?;
                    reply
                }
            },
            Request::Get(key) => self.values(&[key])?,
            Request::MultiGet(keys) => self.values(&keys)?,
            Request::Add { key, delta } => {
                let total = sum(self.entries.get(&key).map(Vec::as_slice), delta)
                    .ok_or_else(|| invalid("an add that overflows, or is not to a counter"))?;
                self.insert(key, total.to_string().into_bytes())?;
                reply.raw(total.to_le_bytes())
            }
            Request::Check(keys) | Request::Wait(keys) if self.has_all(&keys) => reply.raw([READY]),
            Request::Check(_) => reply.raw([NOT_READY]),
            Request::Wait(keys) => {
                *awaited = Some(keys);
                return Ok(None);
            }
            Request::CancelWait => {
                *awaited = None;
                reply.raw([NOT_READY])
            }
            Request::Delete(key) => reply.raw(i64::from(self.remove(&key)).to_le_bytes()),
            Request::Ping(nonce) => reply.raw(nonce),
        }))
    }

    fn has_all(&self, keys: &[Vec<u8>]) -> bool {
        keys.iter().all(|key| self.entries.contains_key(key))
    }

    fn values(&self, keys: &[Vec<u8>]) -> io::Result<Writer> {
        let mut room = MAX_REPLY;
        keys.iter().try_fold(Writer::default(), |reply, key| {
            let value = self.entries.get(key).ok_or_else(|| invalid("a get of a missing key"))?;
            room = room.checked_sub(value.len()).ok_or_else(|| invalid("too long a reply"))?;
            Ok(reply.blob(value))
        })
    }

    fn insert(&mut self, key: Vec<u8>, value: Vec<u8>) -> io::Result<()> {
        let freed = self.entries.get(&key).map_or(0, |old| cost(&key, old));
        let bytes = self.bytes - freed + cost(&key, &value);
        if bytes > CAPACITY {
            return Err(invalid("the store is full"));
        }
        self.bytes = bytes;
        self.grew |= self.entries.insert(key, value).is_none();
        Ok(())
    }

    fn remove(&mut self, key: &[u8]) -> bool {
        self.entries.remove(key).inspect(|old| self.bytes -= cost(key, old)).is_some()
    }
}

fn cost(key: &[u8], value: &[u8]) -> usize {
    ENTRY_COST + key.len() + value.len()
}
