//! A transport of one's own: Unix sockets in a temporary folder.
//!
//!     tenon run -n 2 -- target/release/examples/custom_transport
//!     cargo test --example custom_transport    # the conformance suite
//!
//! Each side of a pair listens on a path, which is its address. The side with the lower path dials.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::io::{self, IoSlice, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tempfile::TempDir;
use tenon::transport::{Device, DeviceInfo, Pair, PairId, Settings, Sleep};
use tenon::{Config, Error, ErrorKind, Group, Op, Registry, Result};

struct UnixDevice {
    folder: TempDir,
    sockets: Sockets,
}

/// The sockets of the pairs that exist, which the device must be able to sleep on.
#[derive(Clone, Default)]
struct Sockets(Arc<Mutex<HashMap<PairId, Socket>>>);

struct Socket {
    listener: UnixListener,
    stream: OnceCell<UnixStream>,
    /// Whether the last send found no room.
    full: bool,
}

struct UnixPair {
    id: PairId,
    path: String,
    sockets: Sockets,
}

impl Sockets {
    fn lock(&self) -> MutexGuard<'_, HashMap<PairId, Socket>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl UnixDevice {
    fn open(_: &Settings) -> Result<Self> {
        Ok(Self { folder: TempDir::new()?, sockets: Sockets::default() })
    }
}

impl Device for UnixDevice {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("Unix sockets")
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        let path = format!("{}/{}", self.folder.path().display(), id.0);
        let listener = UnixListener::bind(&path)?;
        listener.set_nonblocking(true)?;
        self.sockets.lock().insert(id, Socket { listener, stream: OnceCell::new(), full: false });
        Ok(Box::new(UnixPair { id, path, sockets: self.sockets.clone() }))
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        // Reporting every pair is correct. With many peers, a poller would be faster.
        active.extend(self.sockets.lock().keys());
        Ok(())
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        for socket in self.sockets.lock().values() {
            match socket.stream.get() {
                None => sleep.until_readable(&socket.listener),
                Some(stream) => {
                    sleep.until_readable(stream);
                    if socket.full {
                        sleep.until_writable(stream);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Socket {
    fn attach(&self, stream: UnixStream) -> io::Result<&UnixStream> {
        stream.set_nonblocking(true)?;
        Ok(self.stream.get_or_init(|| stream))
    }

    /// Would block until one side has dialled.
    fn stream(&self) -> io::Result<&UnixStream> {
        self.stream.get().map_or_else(|| self.attach(self.listener.accept()?.0), Ok)
    }
}

impl UnixPair {
    /// Does some I/O on the socket, where "would block" means that nothing moved.
    fn with(&self, io: impl FnOnce(&mut Socket) -> io::Result<usize>) -> Result<usize> {
        match self.sockets.lock().get_mut(&self.id).map(io) {
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            Some(result) => Ok(result?),
            None => Err(Error::new(ErrorKind::Transport, "the socket is gone")),
        }
    }
}

impl Pair for UnixPair {
    fn address(&self) -> Vec<u8> {
        self.path.clone().into_bytes()
    }

    fn connect(&mut self, remote: &[u8]) -> Result<()> {
        let remote = String::from_utf8_lossy(remote);
        if *self.path < *remote {
            self.with(|socket| socket.attach(UnixStream::connect(&*remote)?).map(|_| 0))?;
        }
        Ok(())
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        self.with(|socket| {
            let sent = socket.stream()?.write_vectored(bytes);
            socket.full = sent.is_err();
            sent
        })
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        self.with(|socket| match socket.stream()?.read(into)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            count => Ok(count),
        })
    }
}

impl Drop for UnixPair {
    fn drop(&mut self) {
        self.sockets.lock().remove(&self.id);
    }
}

fn registry() -> Registry {
    tenon::registry().with("unix", UnixDevice::open)
}

fn main() -> Result<()> {
    let mut world = Group::connect(Config::new().transport("unix"), &registry())?;
    let mut ones = vec![1u32; 1 << 20];
    world.all_reduce(&mut ones, Op::Sum)?;
    assert!(ones.iter().all(|&sum| sum as usize == world.size()));
    println!("{} ranks added up {} numbers over Unix sockets", world.size(), ones.len());
    Ok(())
}

#[cfg(test)]
tenon::conformance!(tenon::testkit::Subject::new(registry(), "transport=unix"));
