//! A thread that makes one call of an exchange, while the caller does something else.
//!
//! Each of the call's waits has the exchange's timeout, and ends if the group fails. So the thread
//! always ends, and a wait for it needs no deadline of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tenon_bootstrap::interrupt;
use tenon_collectives::ext::describe;
use tenon_engine::Communicator;
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::error::invalid;
use crate::peers::Peers;

/// How long a wait for the thread sleeps at a time, if nothing can interrupt it.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// What the thread does.
type Job = Box<dyn FnOnce(&Peers) -> Result<()> + Send>;

/// A call in flight. Dropping it before the call has ended fails the exchange, and stops the thread.
pub(super) struct Background {
    /// Only the destructor takes it.
    thread: Option<JoinHandle<()>>,
    shared: Arc<Shared>,
    communicator: Communicator,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    ended: Condvar,
    must_stop: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Set when the call has ended, and the thread holds nothing of the exchange any longer.
    outcome: Option<Result<()>>,
    waker: Option<Waker>,
    /// Whether the thread went on to run the user's waker.
    has_woken: bool,
}

impl Background {
    pub(super) fn start(peers: &Peers, job: Job) -> Result<Self> {
        let (communicator, peers) = (peers.communicator.share()?, peers.share()?);
        let shared = Arc::<Shared>::default();
        let theirs = shared.clone();
        let thread = thread::Builder::new().name("tenon-exchange".into());
        let thread = thread.spawn(move || theirs.run(peers, job)).map_err(|error| {
            invalid(format!(
                "cannot start a thread: {error}; raise the limit on threads, or make the whole call"
            ))
        })?;
        Ok(Self { thread: Some(thread), shared, communicator })
    }

    /// Whether the call has ended. If it has not, `waker` is woken when it does.
    pub(super) fn poll(&self, waker: Option<&Waker>) -> Result<bool> {
        self.check_process()?;
        // Cloning and dropping a waker run the user's code, so both happen outside the lock.
        let mut waker = waker.cloned();
        let mut state = self.shared.state();
        if let Some(outcome) = state.outcome.clone() {
            return outcome.map(|()| true);
        }
        std::mem::swap(&mut state.waker, &mut waker);
        Ok(false)
    }

    /// Waits for the call, and returns its outcome. An interrupt fails the exchange.
    pub(super) fn finish(self) -> Result<()> {
        self.check_process()?;
        loop {
            let state = self.shared.state();
            if let Some(outcome) = &state.outcome {
                return outcome.clone();
            }
            drop(self.shared.ended.wait_timeout(state, interrupt::bound(LONGEST_SLEEP)));
            if interrupt::check().is_err() {
                let (group, me) = (&self.communicator, self.communicator.rank());
                let error = interrupt::error(&group.name(me)).blaming([group.members()[me]]);
                group.fail(error.clone());
                return Err(error);
            }
        }
    }

    /// Fails in a forked child, which has no such thread, and may have inherited a held lock.
    fn check_process(&self) -> Result<()> {
        if self.communicator.is_inherited() { self.communicator.check() } else { Ok(()) }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The body of the thread.
    fn run(&self, peers: Peers, job: Job) {
        let must_stop = || self.must_stop.load(Relaxed);
        let call = AssertUnwindSafe(|| interrupt::interruptible(&must_stop, || job(&peers)));
        let outcome = catch_unwind(call).unwrap_or_else(|_| {
            let error = Error::new(ErrorKind::Aborted, "it panicked");
            Err(peers.communicator.reject(&describe(&peers.call), error))
        });
        if let Err(error) = &outcome {
            // The peers may be waiting, and this rank's `receive` may be a long way off.
            peers.communicator.fail(error.clone());
        }
        drop(peers);

        let mut state = self.state();
        let waker = state.waker.take();
        (state.outcome, state.has_woken) = (Some(outcome), waker.is_some());
        drop(state);
        self.ended.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.communicator.is_inherited() {
            // The handle names a thread of the parent process.
            return std::mem::forget(thread);
        }
        let mut state = self.shared.state();
        let (is_running, has_woken) = (state.outcome.is_none(), state.has_woken);
        let _waker = state.waker.take();
        drop(state);
        if is_running {
            let (group, me) = (&self.communicator, self.communicator.rank());
            let message = format!(
                "{} dropped the exchange between the halves of a call; call `receive` first",
                group.name(me)
            );
            group.fail(Error::new(ErrorKind::Aborted, message).blaming([group.members()[me]]));
            self.shared.must_stop.store(true, Relaxed);
        }
        // A waker may wait for a lock that this thread holds, or may itself be what drops the call.
        // The thread then has nothing else left to do.
        if !has_woken {
            let _ = thread.join();
        }
    }
}
