//! Which thread drives the engine, and how threads wait.
//!
//! The first thread that waits becomes the leader: it drives every task, and is the one that sleeps
//! on the devices. Other waiting threads are followers, and block on a condition variable. The
//! progress thread drives only while there is work and no leader. Whoever changes the engine while
//! another thread is asleep on the devices wakes that thread, since the events that it armed may be
//! out of date.
//!
//! A caller that makes blocking calls back to back would wake the progress thread after each, and
//! then have to take the lock back from it. So once such a call has displaced that thread, it *naps*: it
//! wakes by the clock, and steps in only when a whole nap has passed with no such call ending.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use tenon_bootstrap::interrupt;
use tenon_transport_core::{Error, ErrorKind, Result, Sleep};

use super::{Engine, Wakeup, revocations, watchdog};

/// How an idle thread passes the time before it sleeps.
#[derive(Clone, Copy)]
struct Backoff {
    /// Passes during which it keeps its CPU.
    spins: u32,
    /// The time for which it then offers its CPU to others between passes.
    yields: Duration,
}

/// For a host with a CPU for every rank.
const DEDICATED: Backoff = Backoff { spins: 256, yields: Duration::from_millis(2) };
/// For a host with more ranks than CPUs, where spinning would only delay the awaited peer.
const OVERSUBSCRIBED: Backoff = Backoff { spins: 0, ..DEDICATED };
/// For the progress thread. It competes with the caller's computing, and a thread that sleeps gets
/// its CPU back sooner than one that yields.
const PROGRESS_THREAD: Backoff = Backoff { spins: 16, yields: Duration::ZERO };

/// Work that a blocking call leaves behind may wait for two of these.
const NAP: Duration = Duration::from_micros(100);

/// While a task waits for something that cannot wake a thread, the thread sleeps for the time that
/// it has waited so far, divided by this and clamped to the bounds below.
const SHORT_SLEEP_DIVISOR: u32 = 32;
const SHORT_SLEEP_BOUNDS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(2)];

/// A thread that never gets to sleep checks for a user's interrupt once in so many passes.
const INTERRUPT_CHECK_EVERY: u32 = 128;

/// For how many passes, and then since when, a thread has found nothing to do.
type Idleness = (u32, Option<Instant>);

thread_local! {
    static IN_USER_CODE: Cell<bool> = const { Cell::new(false) };
}

/// Runs the user's code from inside a task. If it calls Tenon, it gets an error, not a deadlock.
pub fn run_user_code<T>(code: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IN_USER_CODE.set(self.0);
        }
    }
    let _restore = Restore(IN_USER_CODE.replace(true));
    code()
}

/// What the engine's lock protects.
pub(crate) struct State {
    pub(crate) engine: Engine,
    /// The descriptors to sleep on. It is `None` while a thread is asleep on them.
    sleep: Option<Sleep>,
    /// Whether the thread that is asleep has been woken already.
    is_sleeper_woken: bool,
    /// Whether a caller's thread is driving the engine.
    has_leader: bool,
    /// How many threads are blocked on [`Driver::changed`].
    followers: usize,
    /// How many of them have been woken, and count as contenders until they have the lock.
    woken: usize,
    /// Tells the progress thread to exit.
    pub(crate) stopped: bool,
}

impl State {
    /// Drops released groups, and waits until no device can touch the buffers of a call that has
    /// ended. It must run before a caller gets its buffers back.
    #[inline]
    fn tidy_up(&mut self) {
        self.engine.drop_released();
        if !self.engine.scheduler.connections.unrevoked.is_empty() {
            revocations::await_all(&mut self.engine);
        }
    }
}

pub(crate) type Guard<'a> = MutexGuard<'a, State>;

/// The engine behind its lock, and the means for threads to take turns at driving it.
pub(crate) struct Driver {
    state: Mutex<State>,
    /// Followers wait here for a task to end, or for the leader to return.
    changed: Condvar,
    /// Threads that are blocked on the lock. A leader that sees one lets it in.
    contenders: AtomicUsize,
    /// How many blocking calls have ended and left work behind.
    handovers: AtomicUsize,
    /// The progress thread clears it before it takes the lock, so it sees all that it slept through.
    is_napping: AtomicBool,
    wakeup: Arc<Wakeup>,
    backoff: Backoff,
    /// The process's count of forks when the engine was made.
    forks: u64,
}

impl Driver {
    pub(crate) fn new(engine: Engine, wakeup: Arc<Wakeup>, crowded: bool) -> Self {
        let sleep = Some(Sleep::default());
        let state = State {
            engine,
            sleep,
            is_sleeper_woken: false,
            has_leader: false,
            followers: 0,
            woken: 0,
            stopped: false,
        };
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            contenders: AtomicUsize::new(0),
            handovers: AtomicUsize::new(0),
            is_napping: AtomicBool::new(false),
            wakeup,
            backoff: if crowded { OVERSUBSCRIBED } else { DEDICATED },
            forks: tenon_transport_core::net::forks(),
        }
    }

    /// Whether this process is a forked child of the one that made the engine.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.forks != tenon_transport_core::net::forks()
    }

    /// Takes the lock for a caller from outside, who must hand it back to [`exit`](Self::exit).
    #[inline(always)]
    pub(crate) fn enter(&self) -> Result<Guard<'_>> {
        self.admit().map(|()| self.lock())
    }

    /// Fails if this thread may not use the engine.
    #[inline(always)]
    pub(crate) fn admit(&self) -> Result<()> {
        let refusal = if self.is_inherited() {
            "this world belongs to the parent process; connect after forking"
        } else if IN_USER_CODE.get() {
            "a reduction function may not call Tenon"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, refusal))
    }

    /// Runs `act` under the lock, for anything that does not have to wait.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let mut state = self.enter()?;
        let result = act(&mut state.engine);
        self.exit(state);
        Ok(result)
    }

    /// Lets `look` read the engine, unless that stays locked for `limit`. It wakes nobody, and runs
    /// none of the work that [`exit`](Self::exit) does.
    pub(super) fn peek<T>(&self, limit: Duration, look: impl FnOnce(&Engine) -> T) -> Option<T> {
        let deadline = Instant::now() + limit;
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let state = loop {
            match self.state.try_lock() {
                Ok(state) => break Some(state),
                Err(TryLockError::Poisoned(poisoned)) => break Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) if Instant::now() >= deadline => break None,
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(20)),
            }
        };
        self.contenders.fetch_sub(1, Ordering::Relaxed);
        state.map(|state| look(&state.engine))
    }

    #[inline]
    fn lock(&self) -> Guard<'_> {
        match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.contenders.fetch_add(1, Ordering::Relaxed);
                let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
                self.contenders.fetch_sub(1, Ordering::Relaxed);
                state
            }
        }
    }

    /// Releases the lock. If work remains and no thread leads, it wakes a follower or the progress
    /// thread to take over.
    #[inline]
    pub(crate) fn exit(&self, state: Guard<'_>) {
        self.release(state, false);
    }

    /// Like [`exit`](Self::exit), at the end of a blocking call. It lets the progress thread nap on.
    #[inline]
    pub(crate) fn exit_blocking_call(&self, state: Guard<'_>) {
        self.release(state, true);
    }

    #[inline]
    fn release(&self, mut state: Guard<'_>, is_handover: bool) {
        state.tidy_up();
        self.notify_waiters(&mut state);
        if !state.has_leader && state.followers > 0 {
            self.wake_followers(&mut state);
        } else if !state.has_leader && (state.engine.has_work() || state.stopped) {
            self.handovers.fetch_add(usize::from(is_handover), Ordering::Relaxed);
            if !(is_handover && self.is_napping.load(Ordering::Relaxed)) {
                self.wakeup.unpark_progress_thread();
            }
        }
        Self::unlock(state);
    }

    /// Releases the lock, and runs the user's code that had to wait for that.
    #[inline]
    fn unlock(mut state: Guard<'_>) {
        if !state.engine.scheduler.deferred.is_empty() {
            let deferred = std::mem::take(&mut state.engine.scheduler.deferred);
            drop(state);
            deferred.run();
        }
    }

    /// Wakes the thread that is asleep on the devices, and the followers if a task has ended.
    #[inline]
    fn notify_waiters(&self, state: &mut State) {
        if state.sleep.is_none() && !std::mem::replace(&mut state.is_sleeper_woken, true) {
            self.wakeup.end_sleep();
        }
        if std::mem::take(&mut state.engine.scheduler.has_news) && state.followers > 0 {
            self.wake_followers(state);
        }
    }

    #[cold]
    fn wake_followers(&self, state: &mut State) {
        self.contenders.fetch_add(state.followers - state.woken, Ordering::Relaxed);
        state.woken = state.followers;
        self.changed.notify_all();
    }

    /// Leads or follows until `done`, or until the user interrupts this thread. There is no timeout
    /// here, so whatever `done` waits for must have a deadline in the engine.
    #[inline]
    pub(crate) fn wait<'a>(
        &'a self,
        mut state: Guard<'a>,
        done: impl Fn(&Engine) -> bool,
    ) -> Guard<'a> {
        if state.has_leader {
            self.notify_waiters(&mut state);
        }
        let mut idleness = Idleness::default();
        while !done(&state.engine) {
            if state.has_leader {
                state = self.follow(state);
            } else {
                state.has_leader = true;
                state = self.drive(state, self.backoff, &mut idleness, |state| done(&state.engine));
                state.has_leader = false;
                if !state.engine.scheduler.deferred.is_empty() {
                    self.exit(state);
                    (state, idleness) = (self.lock(), Idleness::default());
                }
            }
            // The check may take long or call Tenon, so another thread drives meanwhile.
            if !done(&state.engine) && interrupt::is_due() {
                self.exit(state);
                let interrupted = interrupt::check().is_err();
                state = self.lock();
                if interrupted {
                    break;
                }
            }
        }
        state
    }

    /// Blocks until the leader has news or returns, or it is time to check for an interrupt.
    fn follow<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        state.followers += 1;
        state = match interrupt::left() {
            None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            Some(left) => {
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0
            }
        };
        state.followers -= 1;
        if state.woken > 0 {
            state.woken -= 1;
            self.contenders.fetch_sub(1, Ordering::Relaxed);
        }
        state
    }

    /// The body of the progress thread.
    pub(crate) fn run_progress_thread(&self) {
        let idle = |state: &State| state.has_leader || state.stopped || !state.engine.has_work();
        let (handovers, mut at_last_nap) = (|| self.handovers.load(Ordering::Relaxed), 0);
        loop {
            let mut state = self.lock();
            if state.stopped {
                return;
            }
            if idle(&state) {
                let is_displaced = state.has_leader;
                drop(state);
                if is_displaced && handovers() != at_last_nap {
                    at_last_nap = self.nap();
                } else {
                    thread::park();
                }
            } else {
                let before = handovers();
                let done = |state: &State| idle(state) || handovers() != before;
                state = self.drive(state, PROGRESS_THREAD, &mut Idleness::default(), done);
                state.tidy_up();
                self.notify_waiters(&mut state);
                Self::unlock(state);
                if handovers() != before {
                    at_last_nap = self.nap();
                }
            }
        }
    }

    /// Sleeps until blocking calls have stopped ending, or there is new work. Returns the count of
    /// handovers by then.
    fn nap(&self) -> usize {
        self.is_napping.store(true, Ordering::Relaxed);
        let mut seen = self.handovers.load(Ordering::Relaxed);
        loop {
            let start = Instant::now();
            thread::park_timeout(NAP);
            let before = std::mem::replace(&mut seen, self.handovers.load(Ordering::Relaxed));
            if seen == before || start.elapsed() < NAP {
                self.is_napping.store(false, Ordering::Relaxed);
                return seen;
            }
        }
    }

    /// Makes passes until `done`, or until the user's code must run outside the lock: a waker, a
    /// destructor or the check for an interrupt.
    #[inline]
    fn drive<'a>(
        &'a self,
        mut state: Guard<'a>,
        backoff: Backoff,
        (idle, since): &mut Idleness,
        done: impl Fn(&State) -> bool,
    ) -> Guard<'a> {
        let done = |state: &State| done(state) || !state.engine.scheduler.deferred.is_empty();
        let mut passes = 0;
        while !done(&state) {
            passes += 1;
            if state.engine.pass() {
                (*idle, *since) = (0, None);
            } else if *idle < backoff.spins {
                *idle += 1;
                std::hint::spin_loop();
            } else if since.get_or_insert_with(Instant::now).elapsed() < backoff.yields {
                thread::yield_now();
            } else {
                passes = INTERRUPT_CHECK_EVERY;
                let found_work;
                (state, found_work) =
                    self.sleep(state, since.map_or(Duration::ZERO, |at| at.elapsed()), &done);
                if found_work {
                    (*idle, *since) = (0, None);
                }
            }
            self.notify_waiters(&mut state);
            if self.contenders.load(Ordering::Relaxed) > 0 && !done(&state) {
                state = self.yield_lock(state);
            }
            if passes == INTERRUPT_CHECK_EVERY {
                passes = 0;
                if interrupt::is_due() {
                    break;
                }
            }
        }
        state
    }

    /// Releases the lock until the threads that are blocked on it have had it, or for a short
    /// while.
    #[cold]
    fn yield_lock<'a>(&'a self, state: Guard<'a>) -> Guard<'a> {
        drop(state);
        for _ in 0..1000 {
            thread::yield_now();
            if self.contenders.load(Ordering::Relaxed) == 0 {
                break;
            }
        }
        self.lock()
    }

    /// Asks peers and devices for a wakeup, makes one more pass so that no event is missed, and
    /// sleeps. Also returns whether there was work to do instead.
    #[cold]
    fn sleep<'a>(
        &'a self,
        mut state: Guard<'a>,
        waited: Duration,
        done: &dyn Fn(&State) -> bool,
    ) -> (Guard<'a>, bool) {
        let mut limit = Duration::ZERO;
        let timers_acted = state.engine.guarded(|engine| {
            limit = watchdog::run_timers(engine, Instant::now());
            engine.scheduler.request_wakeup();
            false
        });
        state.engine.scheduler.cannot_wake = false;
        if timers_acted || state.engine.pass() || state.engine.scheduler.has_news || done(&state) {
            return (state, true);
        }
        if state.engine.scheduler.cannot_wake {
            let short =
                (waited / SHORT_SLEEP_DIVISOR).clamp(SHORT_SLEEP_BOUNDS[0], SHORT_SLEEP_BOUNDS[1]);
            // A sleep on the devices, which a message can end, lasts whole milliseconds.
            if short < Duration::from_millis(1) {
                drop(state);
                thread::sleep(short);
                return (self.lock(), false);
            }
            limit = limit.min(short);
        }
        let Some(mut sleep) = state.sleep.take() else {
            // The progress thread is still asleep on the devices. It will see this leader and step
            // back.
            self.notify_waiters(&mut state);
            return (self.yield_lock(state), false);
        };
        sleep.clear();
        self.wakeup.arm(&mut sleep);
        let failed = state.engine.guarded(|engine| {
            let armed = engine.scheduler.connections.arm(&mut sleep);
            armed.inspect_err(|error| engine.abort(&format!("lost a device: {error}"))).is_err()
        });
        if !failed {
            drop(state);
            sleep.wait(interrupt::bound(limit));
            state = self.lock();
            self.wakeup.clear();
        }
        (state.sleep, state.is_sleeper_woken) = (Some(sleep), false);
        (state, failed)
    }
}
