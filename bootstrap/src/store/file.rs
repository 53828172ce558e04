//! A store in a folder, with one file for each key.
//!
//! A value appears by a rename, so readers take no lock and never see half of one. Writers take
//! turns under one lock, which the kernel frees if its holder dies.

use std::fs::TryLockError;
use std::io::{self, Read};
use std::path::{self, Path};
use std::thread;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use sha2::{Digest, Sha256};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::private::{OpenFolder, PrivateFolder};
use super::wire::MAX_VALUE;
use super::{Store, Timeouts, check_size, no_counter, sum};
use crate::{clock, interrupt};

/// A store in a folder that every rank can reach, as with `store=file:///folder`.
///
/// Its files go in the subfolder `tenon-<user id>`, which no other user can enter, so all ranks
/// must run as one user. Across hosts, the file system must support `flock`. Values are limited to
/// 8 MiB. An operation blocks the thread that polls it. The files stay when the store is dropped.
///
/// ```
/// use std::sync::Arc;
/// use tenon::Config;
/// use tenon::store::FileStore;
///
/// # let folder = tempfile::tempdir()?;
/// let config = Config::new().rank(0).size(2).with_store(Arc::new(FileStore::open(&folder)?));
/// # Ok::<(), tenon::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FileStore {
    folder: PrivateFolder,
    timeouts: Timeouts,
}

impl FileStore {
    /// The store in `folder`, which is created if need be.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if the folder cannot be created, or another user has made the
    /// subfolder.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let own = folder.as_ref().join(format!("tenon-{}", rustix::process::geteuid().as_raw()));
        let made = path::absolute(&own).and_then(|own| PrivateFolder::create_all(&own));
        let folder = made.map_err(|error| unusable(&own, &error))?;
        Ok(Self { folder, timeouts: Timeouts::DEFAULT })
    }

    /// Sets the longest that one operation waits for other writers: 10 seconds unless set.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeouts: self.timeouts.each(timeout), ..self }
    }

    /// No operation will wait beyond `deadline`.
    pub(crate) fn until(self, deadline: Instant) -> Self {
        Self { timeouts: self.timeouts.until(deadline), ..self }
    }

    fn locked<T>(&self, work: impl FnOnce(&OpenFolder) -> io::Result<T>) -> io::Result<T> {
        let folder = self.folder.open()?;
        let lock = folder.create("lock")?;
        acquire(|| lock.try_lock(), self.timeouts.deadline())?;
        let outcome = work(&folder);
        // Unlock explicitly: if another thread has forked meanwhile, the child shares the lock, and
        // closing this descriptor would not release it.
        lock.unlock().and(outcome)
    }

    fn explain(&self, error: io::Error) -> Error {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem, TimedOut, Unsupported};
        let kind = match error.kind() {
            PermissionDenied | ReadOnlyFilesystem | Unsupported => {
                return unusable(self.folder.path(), &error);
            }
            TimedOut => ErrorKind::Timeout,
            _ => ErrorKind::Rendezvous,
        };
        Error::new(kind, format!("file://{}: {}", self.folder.path().display(), Error::from(error)))
    }
}

#[async_trait]
impl Store for FileStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        check_size(MAX_VALUE, "value", value.len())?;
        self.locked(|folder| write(folder, key, value)).map_err(|error| self.explain(error))
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.folder
            .open()
            .and_then(|folder| read(&folder, key))
            .map_err(|error| self.explain(error))
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let total = self.locked(|folder| {
            let counter = read(folder, key)?;
            let total = sum(counter.as_deref(), delta);
            // Rank 0 polls by adding zero, which should cost a shared file system no write.
            if let Some(total) = total.filter(|_| delta != 0 || counter.is_none()) {
                write(folder, key, total.to_string().as_bytes())?;
            }
            Ok(total)
        });
        total.map_err(|error| self.explain(error))?.ok_or_else(|| no_counter(key, delta))
    }
}

fn read(folder: &OpenFolder, key: &str) -> io::Result<Option<Vec<u8>>> {
    let Some(file) = folder.read(&file_name(key))? else { return Ok(None) };
    if file.metadata()?.len() > MAX_VALUE as u64 {
        return Err(io::Error::other(format!("the value of `{key}` is over the limit")));
    }
    let mut value = Vec::new();
    file.take(MAX_VALUE as u64).read_to_end(&mut value)?;
    Ok(Some(value))
}

/// Replaces a value atomically. The caller holds the lock, so all writers can use one temporary
/// file, and a crash leaves at most that one behind.
fn write(folder: &OpenFolder, key: &str, value: &[u8]) -> io::Result<()> {
    let _ = folder.remove("draft");
    io::Write::write_all(&mut folder.create("draft")?, value)?;
    folder.rename("draft", &file_name(key))
}

/// A name that any file system takes, whatever the length, letter case and slashes of `key`.
pub(crate) fn file_name(key: &str) -> String {
    format!("{:.32x}", Sha256::digest(key))
}

/// Takes a file lock by polling, since a blocking `flock` takes no deadline.
pub(super) fn acquire(
    try_lock: impl Fn() -> Result<(), TryLockError>,
    deadline: Instant,
) -> io::Result<()> {
    loop {
        match try_lock() {
            Err(TryLockError::WouldBlock) if clock::now() >= deadline => {
                let message = "another process keeps the store locked; check that none is stopped";
                return Err(io::Error::new(io::ErrorKind::TimedOut, message));
            }
            Err(TryLockError::WouldBlock) => {
                interrupt::check().map_err(io::Error::other)?;
                clock::sleep(Duration::from_millis(1), thread::sleep);
            }
            outcome => return Ok(outcome?),
        }
    }
}

pub(super) fn unusable(folder: &Path, error: &io::Error) -> Error {
    let message = format!(
        "cannot keep a store in {}: {error}; set `store` to a folder of your own that every rank \
         can write to and lock files in, or to tcp://host:port",
        folder.display()
    );
    Error::new(ErrorKind::Config, message)
}
