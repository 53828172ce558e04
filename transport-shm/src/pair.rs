//! Two rings and a socket. The side that dials makes the rings, and sends them first of all.

use std::any::Any;
use std::collections::HashMap;
use std::io::IoSlice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use tenon_transport_core::net::Connection;
use tenon_transport_core::{Buffer, Error, ErrorKind, Lend, Memory, Pair, Result, Share};

use crate::buffer::{self, Key, ShmBuffer};
use crate::ring::{Consumer, Mapped, Producer, Watcher};
use crate::socket::{self, Message};

/// The most buffers that the peer may have sent and the engine not yet asked for.
const MAX_UNCLAIMED: usize = 4096;

/// What the device needs to know of a pair. The engine never calls the two at once.
#[derive(Default)]
pub(crate) struct Status {
    watcher: OnceLock<Watcher<Mapped>>,
    /// The socket has something to read.
    knocked: AtomicBool,
}

impl Status {
    pub(crate) fn is_connecting(&self) -> bool {
        self.watcher.get().is_none()
    }

    /// A pair that is still connecting may have to try again to send its rings.
    pub(crate) fn can_move(&self) -> bool {
        self.watcher.get().is_none_or(Watcher::can_move)
    }

    /// Asks the peer to knock, and returns whether it is safe to sleep.
    pub(crate) fn doze(&self) -> bool {
        self.watcher.get().is_none_or(Watcher::doze)
    }

    pub(crate) fn wake(&self, knocked: bool) {
        self.knocked.fetch_or(knocked, Relaxed);
        self.watcher.get().into_iter().for_each(Watcher::wake);
    }
}

pub(crate) struct ShmPair {
    line: Connection,
    device: Arc<str>,
    status: Arc<Status>,
    rings: Option<(Producer<Mapped>, Consumer<Mapped>)>,
    /// The rings' memory, until it has been sent.
    unsent: Option<ShmBuffer>,
    unclaimed: HashMap<Key, Memory>,
    closed: bool,
}

impl ShmPair {
    pub(crate) fn new(line: Connection, device: Arc<str>, status: Arc<Status>) -> Self {
        Self {
            line,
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
        let (producer, consumer, watcher) = unsafe { Mapped::attach(memory, dialled) }?;
        self.rings = Some((producer, consumer));
        let _ = self.status.watcher.set(watcher);
        Ok(())
    }

    /// Does whatever the socket needs before the rings are used.
    #[inline]
    fn attend(&mut self) -> Result<()> {
        if self.rings.is_none() || self.status.knocked.load(Relaxed) {
            self.drain()
        } else {
            Ok(())
        }
    }

    #[cold]
    fn drain(&mut self) -> Result<()> {
        self.status.knocked.store(false, Relaxed);
        while let Some(socket) = self.line.socket()?.filter(|_| !self.closed) {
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

fn knock(line: &mut Connection) {
    if let Ok(Some(socket)) = line.socket() {
        socket::wake(socket);
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Transport, "the peer closed it")
}

impl Pair for ShmPair {
    fn address(&self) -> Vec<u8> {
        self.line.address(self.device.as_bytes())
    }

    fn connect(&mut self, remote: &[u8]) -> Result<()> {
        if self.line.connect(remote, |name| Ok(socket::dial(name)?))? {
            self.unsent = Some(ShmBuffer::new(Mapped::BYTES)?);
        }
        self.drain()
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        self.attend()?;
        match &mut self.rings {
            Some((producer, _)) if !self.closed => producer.write(bytes, || knock(&mut self.line)),
            // Reading reports the end, once it has taken all that came before.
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
        self.attend()?;
        let lent = self.rings.as_mut().map_or(Ok(&[][..]), |(_, consumer)| consumer.peek())?;
        if lent.is_empty() && self.closed { Err(closed()) } else { Ok(lent) }
    }

    fn consume(&mut self, count: usize) {
        if let Some((_, consumer)) = &mut self.rings {
            consumer.consume(count, || knock(&mut self.line));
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
        self.attend()?;
        match self.line.socket()? {
            Some(socket) if self.rings.is_some() => socket::share(socket, key, descriptor),
            _ => Ok(false),
        }
    }

    fn import(&mut self, remote_key: &[u8]) -> Result<Memory> {
        self.drain()?;
        let memory = self.unclaimed.remove(remote_key);
        memory.ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "the peer named a buffer that it never sent")
        })
    }
}
