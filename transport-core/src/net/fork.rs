//! Keeps sockets out of forked children.
//!
//! Peers learn that a rank has died when its connections close. A forked child, such as a data
//! loader, that held copies of the sockets would keep them open. One lock covers opening, closing
//! and forking, so that at a fork `OPEN` lists exactly the descriptors that are open.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type OpenDescriptors = MutexGuard<'static, BTreeSet<RawFd>>;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static FORKS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The lock on `OPEN`, held from just before this thread forks until just after.
    static HELD: Cell<Option<OpenDescriptors>> = const { Cell::new(None) };
}

/// A file descriptor that a forked child does not keep. In the child its number stays valid, but
/// refers to `/dev/null`.
///
/// `S` must own its descriptor, and must not be swapped for another through `DerefMut`.
#[derive(Debug)]
pub struct ForkSafe<S: AsRawFd> {
    inner: ManuallyDrop<S>,
    fd: RawFd,
}

impl<S: AsRawFd> ForkSafe<S> {
    /// Runs `open` while no thread can fork. It must not block, nor open or drop a `ForkSafe`.
    ///
    /// # Errors
    /// Those of `open`.
    pub fn open(open: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        install_handlers();
        let mut descriptors = descriptors();
        let inner = open()?;
        let fd = inner.as_raw_fd();
        descriptors.insert(fd);
        Ok(Self { inner: ManuallyDrop::new(inner), fd })
    }
}

impl<S: AsRawFd> Deref for ForkSafe<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.inner
    }
}

impl<S: AsRawFd> DerefMut for ForkSafe<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.inner
    }
}

impl<S: AsRawFd> Drop for ForkSafe<S> {
    fn drop(&mut self) {
        let mut descriptors = descriptors();
        descriptors.remove(&self.fd);
        // SAFETY: `inner` is dropped only here, and not used again.
        unsafe { ManuallyDrop::drop(&mut self.inner) };
    }
}

/// A counter that rises in the child at every fork. Save it when you start a thread or open a
/// device: if it differs later, the caller is a forked child, which has neither.
#[inline]
pub fn forks() -> u64 {
    install_handlers();
    FORKS.load(Ordering::Relaxed)
}

fn descriptors() -> OpenDescriptors {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
fn install_handlers() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handlers never unwind, and the child's makes only async-signal-safe calls.
        let code = unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
        if code != 0 {
            tracing::warn!("forked children will keep this rank's sockets: error {code}");
        }
    });
}

extern "C" fn prepare() {
    let _ = HELD.try_with(|held| held.set(Some(descriptors())));
}

extern "C" fn in_parent() {
    drop(HELD.try_with(Cell::take));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Ok(Some(descriptors)) = HELD.try_with(Cell::take) else { return };
    // SAFETY: every registered descriptor is open and owned by a `ForkSafe`, which still owns an
    // open one afterwards. The child has no other thread, and `null` is ours alone.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
        if null < 0 {
            return;
        }
        for &fd in descriptors.iter() {
            libc::dup2(null, fd);
            libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        }
        libc::close(null);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_forked_child_does_not_hold_a_stream_open_and_knows_that_it_is_one() {
        let (near, mut far) = UnixStream::pair().unwrap();
        let near = ForkSafe::open(|| Ok(near)).unwrap();
        let (mut report, reporter) = UnixStream::pair().unwrap();
        let before = forks();

        // SAFETY: the child makes only async-signal-safe calls, on memory that it owns.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                let valid = libc::fcntl(near.as_raw_fd(), libc::F_GETFD) == libc::FD_CLOEXEC;
                let facts = [u8::from(valid), u8::from(forks() != before)];
                libc::write(reporter.as_raw_fd(), facts.as_ptr().cast(), facts.len());
                libc::sleep(20);
                libc::_exit(0);
            }
            child
        };
        assert!(child > 0);

        drop(near);
        let mut facts = [0; 2];
        for stream in [&far, &report] {
            stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        }
        let (end, reported) = (far.read(&mut [0]), report.read_exact(&mut facts));
        // SAFETY: `child` is our own child, and has not been reaped.
        unsafe {
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, std::ptr::null_mut(), 0);
        }
        reported.unwrap();
        assert_eq!((end.unwrap(), facts, forks()), (0, [1, 1], before));
    }
}
