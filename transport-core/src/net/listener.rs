//! Joins pairs through one set of listeners, for back ends that are built on stream sockets.
//!
//! Each side of a pair has a random token, which only its peer learns. The side with the lower
//! token dials, and first sends the other's token, which tells the listener whose call it is.
//! A caller that sends anything else, or nothing, is dropped and reported to nobody.
//! A forked child keeps no pair's socket, so a stream ends when its rank does.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry};
use socket2::Socket;

use super::{ForkSafe, nonce};
use crate::{Error, ErrorKind, PairId, Result};

type Token = [u8; 16];
/// Where a pair's socket goes, once it has one.
type Slot = OnceLock<ForkSafe<Socket>>;

/// The poller's name for listeners and callers. A pair's socket goes by its `PairId`.
const LOBBY: mio::Token = mio::Token(usize::MAX - 1);
/// How many more callers than are expected may wait. Beyond that, the oldest is dropped.
const STRAYS: usize = 64;

/// A connection that has yet to say whose it is.
#[derive(Debug)]
struct Caller {
    socket: ForkSafe<Socket>,
    token: Token,
    read: usize,
}

/// What a listener's lines have of its poller.
#[derive(Debug)]
struct Poller {
    registry: Registry,
    /// Whether it has ever reported an error on a socket.
    has_seen_error: AtomicBool,
}

/// The listeners and the poller of one device.
#[derive(Debug)]
pub struct Listener {
    poll: Poll,
    events: Events,
    poller: Arc<Poller>,
    interest: Interest,
    listeners: Vec<Socket>,
    callers: VecDeque<Caller>,
    expected: HashMap<Token, (PairId, Weak<Slot>)>,
}

impl Listener {
    /// Serves non-blocking `listeners`. Pairs are reported when they become readable, and with
    /// `writes` also when they become writable.
    pub fn new(listeners: Vec<Socket>, writes: bool) -> Result<Self> {
        let poll = Poll::new()?;
        let registry = poll.registry().try_clone()?;
        for listener in &listeners {
            registry.register(&mut SourceFd(&listener.as_raw_fd()), LOBBY, Interest::READABLE)?;
        }
        let interest =
            if writes { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        let (events, callers, expected) =
            (Events::with_capacity(256), VecDeque::new(), HashMap::new());
        let poller = Arc::new(Poller { registry, has_seen_error: AtomicBool::new(false) });
        Ok(Self { poll, events, poller, interest, listeners, callers, expected })
    }

    /// Makes one side of a connection.
    pub fn line(&mut self, id: PairId) -> Result<Connection> {
        let (token, socket) = (nonce()?, Arc::default());
        self.expected.insert(token, (id, Arc::downgrade(&socket)));
        let (poller, interest) = (self.poller.clone(), self.interest);
        Ok(Connection { id, token, socket, poller, interest, unsent: Vec::new() })
    }

    /// Answers calls, and adds the pairs whose sockets have become ready to `active`.
    pub fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        match self.poll.poll(&mut self.events, Some(Duration::ZERO)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error.into()),
            _ => {}
        }
        let mut visited = false;
        for event in &self.events {
            if event.is_error() {
                self.poller.has_seen_error.store(true, Ordering::Relaxed);
            }
            match event.token() {
                LOBBY => visited = true,
                mio::Token(id) => active.push(PairId(id)),
            }
        }
        if visited { self.answer(active) } else { Ok(()) }
    }

    fn answer(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        self.expected
            .retain(|_, (_, line)| line.upgrade().is_some_and(|line| line.get().is_none()));
        for caller in std::mem::take(&mut self.callers) {
            self.interview(caller, active)?;
        }
        for index in 0..self.listeners.len() {
            loop {
                let socket = match ForkSafe::open(|| Ok(self.listeners[index].accept()?.0)) {
                    Ok(socket) => socket,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                    Err(error) => return Err(error.into()),
                };
                socket.set_nonblocking(true)?;
                self.poller.registry.register(
                    &mut SourceFd(&socket.as_raw_fd()),
                    LOBBY,
                    Interest::READABLE,
                )?;
                self.interview(Caller { socket, token: Token::default(), read: 0 }, active)?;
            }
        }
        Ok(())
    }

    /// Puts a caller through, drops it, or has it wait.
    fn interview(&mut self, mut caller: Caller, active: &mut Vec<PairId>) -> Result<()> {
        while caller.read < size_of::<Token>() {
            match (&*caller.socket).read(&mut caller.token[caller.read..]) {
                Ok(count @ 1..) => caller.read += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.callers.push_back(caller);
                    if self.callers.len() > self.expected.len() + STRAYS {
                        self.callers.pop_front();
                    }
                    return Ok(());
                }
                _ => return Ok(()),
            }
        }
        if let Some((id, line)) = self.expected.remove(&caller.token)
            && let Some(line) = line.upgrade()
        {
            let source = &mut SourceFd(&caller.socket.as_raw_fd());
            self.poller.registry.reregister(source, mio::Token(id.0), self.interest)?;
            active.extend(line.set(caller.socket).ok().map(|()| id));
        }
        Ok(())
    }
}

/// Readable whenever [`Listener::poll`] has something to do.
impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}

/// One side of a connection, which gets its socket by dialling or from the listener.
#[derive(Debug)]
pub struct Connection {
    id: PairId,
    token: Token,
    socket: Arc<Slot>,
    poller: Arc<Poller>,
    interest: Interest,
    /// What is left to send of the other side's token.
    unsent: Vec<u8>,
}

impl Connection {
    /// This side's address: its token, then `location`, which says where its listeners are.
    pub fn address(&self, location: &[u8]) -> Vec<u8> {
        [&self.token, location].concat()
    }

    /// The `location` that an [`address`](Self::address) was made from.
    pub fn location(address: &[u8]) -> Result<&[u8]> {
        Ok(split(address)?.1)
    }

    /// Connects to the other side's address. If it falls to this side, calls `dial` with the other's
    /// location to start a non-blocking connect, and returns `true`.
    pub fn connect(
        &mut self,
        remote: &[u8],
        dial: impl FnOnce(&[u8]) -> Result<Socket>,
    ) -> Result<bool> {
        let (token, location) = split(remote)?;
        if self.token > *token {
            return Ok(false);
        }
        self.attach(dial(location)?, token)
    }

    /// Makes a new line of `socket`, which is connecting to the other side's address. If both sides
    /// do this in place of [`connect`](Self::connect), they have two connections.
    pub fn outgoing(&self, remote: &[u8], socket: Socket) -> Result<Self> {
        let poller = self.poller.clone();
        let mut line = Self { socket: Arc::default(), poller, unsent: Vec::new(), ..*self };
        line.attach(socket, split(remote)?.0)?;
        Ok(line)
    }

    /// Takes a socket that is connecting to the line whose token is `token`. Returns `false` if
    /// this line had one already.
    fn attach(&mut self, socket: Socket, token: &Token) -> Result<bool> {
        let socket = ForkSafe::open(|| Ok(socket))?;
        self.poller.registry.register(
            &mut SourceFd(&socket.as_raw_fd()),
            mio::Token(self.id.0),
            self.interest,
        )?;
        self.unsent = token.to_vec();
        Ok(self.socket.set(socket).is_ok())
    }

    /// The socket, once it is ready for the pair's own bytes.
    #[inline]
    pub fn socket(&mut self) -> Result<Option<&Socket>> {
        let Some(socket) = self.socket.get() else { return Ok(None) };
        while !self.unsent.is_empty() {
            match socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL) {
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(e)
                    if matches!(
                        e.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::NotConnected
                    ) =>
                {
                    return Ok(None);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Some(&**socket))
    }

    /// Fails if the connection had broken by the last [`Listener::poll`], for a line that is
    /// never read. While no socket has had an error, a connected line needs no system call for it.
    pub fn check(&mut self) -> Result<()> {
        let may_be_broken = self.poller.has_seen_error.load(Ordering::Relaxed);
        let Some(socket) = self.socket()?.filter(|_| may_be_broken) else { return Ok(()) };
        socket.take_error()?.map_or(Ok(()), |error| Err(error.into()))
    }
}

fn split(address: &[u8]) -> Result<(&Token, &[u8])> {
    let too_short = || Error::new(ErrorKind::Protocol, "the peer's address is too short");
    address.split_first_chunk().ok_or_else(too_short)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::thread;

    use super::*;

    #[test]
    fn a_reset_shows_on_a_line_that_is_never_read() {
        let peer = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(peer.local_addr().unwrap()).unwrap();
        let mut listener = Listener::new(Vec::new(), true).unwrap();
        let incoming = listener.line(PairId(1)).unwrap();
        let mut line = incoming.outgoing(&Token::default(), socket.into()).unwrap();
        line.check().unwrap();

        let accepted = Socket::from(peer.accept().unwrap().0);
        accepted.set_linger(Some(Duration::ZERO)).unwrap();
        drop(accepted);
        let error = (0..10_000).find_map(|_| {
            thread::sleep(Duration::from_millis(1));
            listener.poll(&mut Vec::new()).unwrap();
            line.check().err()
        });
        assert_eq!(error.unwrap().kind(), ErrorKind::Transport);
    }
}
