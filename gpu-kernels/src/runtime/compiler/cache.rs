//! The files in which compiled kernels are kept.
//!
//! A file is named by a hash of all that went into it, and starts with a hash of its contents. One
//! that is damaged, or cannot be read or written, only costs a compilation.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use tenon_transport_core::Result;

/// How long to wait for another process's compilation, since that process may have been stopped.
/// It must be far more than the slowest source takes, which is 20 s: ranks that give up early have
/// waited in vain, and then compete for the processors.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// The code in the file `name` of `folder`, which `compile` makes if it is not there.
///
/// A host's ranks usually all need the same kernel at once. So one compiles it, and the others wait
/// for that one, for at most `limit`.
pub(super) fn get(
    folder: &Path,
    name: &str,
    limit: Duration,
    compile: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let path = folder.join(name);
    if let Some(code) = read(&path) {
        return Ok(code);
    }
    let _turn = fs::create_dir_all(folder).ok().and_then(|()| Turn::take(&path, limit));
    if let Some(code) = read(&path) {
        return Ok(code);
    }
    let code = compile()?;
    if let Err(error) = write(folder, &path, &code) {
        tracing::info!("cannot keep {}: {error}", path.display());
    }
    Ok(code)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (hash, code) = file.split_first_chunk::<32>()?;
    (Sha256::digest(code)[..] == *hash).then(|| code.to_vec())
}

fn write(folder: &Path, path: &Path, code: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[&Sha256::digest(code)[..], code].concat())?;
    Ok(file.persist(path).map(drop)?)
}

/// A lock on a file beside the one that is being made. It only saves work, so races are harmless.
struct Turn(File, PathBuf);

impl Turn {
    fn take(path: &Path, limit: Duration) -> Option<Self> {
        let (path, began) = (path.with_extension("lock"), Instant::now());
        let file = File::create(&path).ok()?;
        loop {
            match file.try_lock() {
                Ok(()) => return Some(Self(file, path)),
                Err(TryLockError::WouldBlock) if began.elapsed() < limit => {
                    thread::sleep(Duration::from_millis(10));
                }
                Err(_) => return None,
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.1);
        // Closing it would not unlock it while a forked child has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering};

    use super::*;

    #[test]
    fn of_several_callers_one_compiles_and_the_rest_read_its_result() {
        let (folder, runs) = (tempfile::tempdir().unwrap(), AtomicU8::new(0));
        let compile = || {
            thread::sleep(Duration::from_millis(100));
            Ok(vec![runs.fetch_add(1, Ordering::Relaxed)])
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    assert_eq!(get(folder.path(), "a", LONGEST_WAIT, compile).unwrap(), [0])
                });
            }
        });
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_compiler_that_never_finishes_holds_others_up_only_until_their_limit() {
        let folder = tempfile::tempdir().unwrap();
        let _stuck = Turn::take(&folder.path().join("a"), Duration::ZERO).unwrap();
        let limit = Duration::from_millis(30);
        assert_eq!(get(folder.path(), "a", limit, || Ok(vec![7])).unwrap(), [7]);
    }
}
