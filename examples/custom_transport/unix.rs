//! A whole transport: Unix sockets in a temporary folder.
//!
//! Each side of a pair listens on a path, which is its address. The side with the lower path
//! connects, and the other accepts.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::io::{self, IoSlice, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tempfile::TempDir;
use tenon::transport::{Device, DeviceInfo, Key, Pair, PairId, Settings, Sleep, keys};
use tenon::{Error, ErrorKind, Result};

keys! {
    /// Where each rank makes its folder of sockets, if not in the system's temporary folder.
    static FOLDER: Key<Option<PathBuf>> = Key::new("unix_folder", None, |text| Ok(Some(text.into())));
}

pub(crate) struct UnixDevice {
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
    pub(crate) fn open(settings: &Settings) -> Result<Self> {
        let parent = settings.get(&FOLDER).unwrap_or_else(std::env::temp_dir);
        let folder = TempDir::new_in(parent).map_err(|error| {
            Error::new(
                ErrorKind::Config,
                format!("{error}; set `unix_folder` to a writable folder"),
            )
        })?;
        Ok(Self { folder, sockets: Sockets::default() })
    }
}

impl Device for UnixDevice {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(format!("Unix sockets in {}", self.folder.path().display()))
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

    /// The connected stream. It is a "would block" error until one side has connected.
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
