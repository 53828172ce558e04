//! Carries failures between a channel's kernels and its group.
//!
//! The caller's thread may be blocked in the driver, behind a kernel that waits for a dead rank.
//! So a thread of the channel's own looks at both sides, and passes on what it finds.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tenon_collectives::Group;
use tenon_transport_core::{Error, ErrorKind, Result, engine};

use crate::{Gpu, Pinned, invalid};

const PERIOD: Duration = Duration::from_millis(10);

// `tenon::Fault` of the header.
const TIMED_OUT: u64 = 1;
const BAD_PUT: u64 = 2;
const BAD_SIGNAL: u64 = 3;

type Explain = Box<dyn Fn([u64; 4]) -> Error + Send>;

/// `tenon::Status` of the header.
#[repr(C)]
struct Status {
    aborted: AtomicU64,
    fault: [AtomicU64; 4],
}

pub(super) struct Watch {
    shared: Arc<Shared>,
    /// Dropping the sender stops the thread.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

struct Shared {
    status: Pinned,
    group: engine::Channel,
    timeout: Duration,
    explain: Mutex<Option<Explain>>,
}

impl Watch {
    pub(super) fn start(group: &Group, gpu: &Gpu) -> Result<Self> {
        let shared = Arc::new(Shared {
            status: Pinned::new(gpu, size_of::<Status>())?,
            group: group.channel().share()?,
            timeout: group.timeout(),
            explain: Mutex::default(),
        });
        let (watched, (running, stopped)) = (shared.clone(), channel());
        let watch = move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout)
                && watched.check().is_ok()
            {}
        };
        let thread = thread::Builder::new().name("tenon-gpu-watch".into()).spawn(watch)?;
        Ok(Self { shared, thread: Some((running, thread)) })
    }

    /// Where the device sees the status.
    pub(super) fn address(&self) -> u64 {
        self.shared.status.address()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.shared.check()
    }

    pub(super) fn fault(&self) -> Option<[u64; 4]> {
        self.shared.fault()
    }

    pub(super) fn explain_faults(&self, explain: Explain) {
        *self.shared.explain.lock().unwrap_or_else(PoisonError::into_inner) = Some(explain);
    }
}

impl Shared {
    fn status(&self) -> &Status {
        // SAFETY: the bytes are aligned and initialised, and the host touches them only so.
        unsafe { &*self.status.memory().as_ptr().cast() }
    }

    fn fault(&self) -> Option<[u64; 4]> {
        let fault = &self.status().fault;
        (fault[0].load(Acquire) != 0).then(|| fault.each_ref().map(|word| word.load(Relaxed)))
    }

    fn check(&self) -> Result<()> {
        if let (Some(fault), Ok(())) = (self.fault(), self.group.check()) {
            self.report(fault);
        }
        self.group.check().inspect_err(|_| self.status().aborted.store(1, Release))
    }

    #[cold]
    fn report(&self, fault @ [code, a, b, c]: [u64; 4]) {
        let (members, rank) = (self.group.members(), a as i64);
        let error = match (code, &*self.explain.lock().unwrap_or_else(PoisonError::into_inner)) {
            (TIMED_OUT, _) => {
                let (me, peer) = (members[self.group.rank()], members.get(a as usize).copied());
                let message = format!(
                    "a kernel on rank {me} timed out after {:?}: rank {} has not raised signal {b} \
                     to {c}; if that is only slowness, raise `timeout`",
                    self.timeout,
                    peer.unwrap_or(me),
                );
                return self.group.fail(Error::new(ErrorKind::Timeout, message).blaming(peer));
            }
            (BAD_PUT, _) => invalid(format!(
                "it put {c} bytes at {b} for rank {rank}; keep within the group and the window, \
                 at multiples of 16"
            )),
            (BAD_SIGNAL, _) => invalid(format!(
                "it named signal {} of rank {rank}, which does not exist",
                b as i64
            )),
            (_, Some(explain)) => explain(fault),
            (_, None) => Error::new(ErrorKind::Aborted, format!("it failed with {fault:?}")),
        };
        self.group.reject("a kernel", error);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.thread.take() {
            drop(running);
            // A forked child has no thread to wait for, and is told so by every call.
            if !self.shared.group.is_inherited() {
                let _ = thread.join();
            }
        }
    }
}
