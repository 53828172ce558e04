//! A shared-memory pair: a ring for each direction, and a Unix socket.
//!
//! The side that dials the socket allocates both rings, and their descriptor is its first message.
//! Later messages carry the descriptors of shared buffers, or wake a side that sleeps.

use std::any::Any;
use std::collections::HashMap;
use std::io::IoSlice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use tenon_transport_core::net::Connection;
use tenon_transport_core::{Buffer, Error, ErrorKind, Lend, Memory, Pair, Result, Share};

use crate::buffer::{self, Key, ShmBuffer};
use crate::ring::{Consumer, Producer, SharedRing, Watcher};
use crate::socket::{self, Message};

/// The most buffers that the peer may have sent and the engine not yet asked for.
const MAX_UNCLAIMED: usize = 4096;

/// The state that a pair shares with its device. The engine never calls the two at once, so relaxed
/// atomics are enough.
#[derive(Default)]
pub(crate) struct Status {
    watcher: OnceLock<Watcher<SharedRing>>,
    /// The socket has something to read.
    socket_readable: AtomicBool,
}

impl Status {
    pub(crate) fn is_connecting(&self) -> bool {
        self.watcher.get().is_none()
    }

    /// Whether the device should report the pair. One that is still connecting always is, since it
    /// may have to try again to send its rings.
    pub(crate) fn can_move(&self) -> bool {
        self.watcher.get().is_none_or(Watcher::can_move)
    }

    /// Asks the peer to wake this side through the socket, and returns whether it is safe to sleep.
    pub(crate) fn prepare_sleep(&self) -> bool {
        self.watcher.get().is_none_or(Watcher::prepare_sleep)
    }

    /// Withdraws the request to be woken, and notes whether the socket has something to read.
    pub(crate) fn finish_sleep(&self, socket_readable: bool) {
        self.socket_readable.fetch_or(socket_readable, Relaxed);
        self.watcher.get().into_iter().for_each(Watcher::finish_sleep);
    }
}

pub(crate) struct ShmPair {
    connection: Connection,
    device: Arc<str>,
    status: Arc<Status>,
    rings: Option<(Producer<SharedRing>, Consumer<SharedRing>)>,
    /// The rings' memory, until it has been sent.
    unsent: Option<ShmBuffer>,
    /// The buffers that the peer has exported, and that the engine has not yet imported.
    unclaimed: HashMap<Key, Memory>,
    closed: bool,
}

impl ShmPair {
    pub(crate) fn new(connection: Connection, device: Arc<str>, status: Arc<Status>) -> Self {
        Self {
            connection,
            device,
            status,
            rings: None,
            unsent: None,
            unclaimed: HashMap::new(),
            closed: false,
        }
    }

    fn attach(&mut self, memory: &Memory, dialled: bool) -> Result<()> {
        // SAFETY: the memory was made for these rings alone, and each side attaches once, with the
        // opposite value of `dialled`.
        let (producer, consumer, watcher) = unsafe { SharedRing::attach(memory, dialled) }?;
        self.rings = Some((producer, consumer));
        let _ = self.status.watcher.set(watcher);
        Ok(())
    }

    /// Reads the socket if the rings have yet to arrive, or if the device has found it readable.
    #[inline]
    fn service_socket(&mut self) -> Result<()> {
        if self.rings.is_none() || self.status.socket_readable.load(Relaxed) {
            self.drain_socket()
        } else {
            Ok(())
        }
    }

    /// Sends the rings if this side still has to, and then handles every message that is waiting.
    #[cold]
    fn drain_socket(&mut self) -> Result<()> {
        self.status.socket_readable.store(false, Relaxed);
        while let Some(socket) = self.connection.socket()?.filter(|_| !self.closed) {
            if let Some(rings) = &self.unsent
                && let Some(descriptor) = rings.descriptor()
            {
                if !socket::share(socket, &rings.key, descriptor)? {
                    break;
                }
                let memory = rings.memory().clone();
                self.unsent = None;
                self.attach(&memory, true)?;
                continue;
            }
            match socket::receive(socket)? {
                None => break,
                Some(Message::Wake) => {}
                Some(Message::Closed) => self.closed = true,
                Some(Message::Buffer(_, rings)) if self.rings.is_none() => {
                    self.attach(&buffer::map(&rings)?, false)?;
                }
                Some(Message::Buffer(key, descriptor)) if self.unclaimed.len() < MAX_UNCLAIMED => {
                    self.unclaimed.insert(key, buffer::map(&descriptor)?);
                }
                Some(Message::Buffer(..)) => {
                    return Err(Error::new(ErrorKind::Protocol, "the peer sent too many buffers"));
                }
            }
        }
        Ok(())
    }
}

fn wake_peer(connection: &mut Connection) {
    if let Ok(Some(socket)) = connection.socket() {
        socket::wake(socket);
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Transport, "the peer closed it")
}

impl Pair for ShmPair {
    fn address(&self) -> Vec<u8> {
        self.connection.address(self.device.as_bytes())
    }

    fn connect(&mut self, remote: &[u8]) -> Result<()> {
        if self.connection.connect(remote, |name| Ok(socket::dial(name)?))? {
            self.unsent = Some(ShmBuffer::new(SharedRing::BYTES)?);
        }
        self.drain_socket()
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        self.service_socket()?;
        match &mut self.rings {
            Some((producer, _)) if !self.closed => {
                producer.write(bytes, || wake_peer(&mut self.connection))
            }
            // Not yet connected, or closed. A closed pair fails in `peek`, once all that the peer
            // sent has been read.
            _ => Ok(0),
        }
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        let lent = self.peek()?;
        let count = lent.len().min(into.len());
        into[..count].copy_from_slice(&lent[..count]);
        self.consume(count);
        Ok(count)
    }

    fn lender(&mut self) -> Option<&mut dyn Lend> {
        Some(self)
    }

    fn sharer(&mut self) -> Option<&mut dyn Share> {
        Some(self)
    }
}

impl Lend for ShmPair {
    fn peek(&mut self) -> Result<&[u8]> {
        self.service_socket()?;
        let lent = self.rings.as_mut().map_or(Ok(&[][..]), |(_, consumer)| consumer.peek())?;
        if lent.is_empty() && self.closed { Err(closed()) } else { Ok(lent) }
    }

    fn consume(&mut self, count: usize) {
        if let Some((_, consumer)) = &mut self.rings {
            consumer.consume(count, || wake_peer(&mut self.connection));
        }
    }
}

// SAFETY: a descriptor is filed under the key that came in the same message, and `buffer::map`
// gives a shared mapping of a file that cannot shrink.
unsafe impl Share for ShmPair {
    fn export(&mut self, buffer: &dyn Buffer) -> Result<bool> {
        let buffer = (buffer as &dyn Any).downcast_ref::<ShmBuffer>();
        let Some((key, descriptor)) = buffer.and_then(|b| Some((&b.key, b.descriptor()?))) else {
            return Err(Error::new(ErrorKind::Transport, "shm cannot share that buffer"));
        };
        self.service_socket()?;
        match self.connection.socket()? {
            Some(socket) if self.rings.is_some() => socket::share(socket, key, descriptor),
            _ => Ok(false),
        }
    }

    fn import(&mut self, remote_key: &[u8]) -> Result<Memory> {
        self.drain_socket()?;
        let memory = self.unclaimed.remove(remote_key);
        memory.ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "the peer named a buffer that it never sent")
        })
    }
}
