//! Who drives the engine, and how they wait.
//!
//! The first thread that waits leads: it drives every task, and is the one that sleeps on the
//! devices. Other waiting threads follow, on a condition variable. The background thread drives
//! only while there is work and no leader. Whoever changes the engine while another thread is
//! asleep on the devices rings the bell, since what that thread armed may be out of date.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::{self};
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

const ROOMY: Backoff = Backoff { spins: 256, yields: Duration::from_millis(2) };
const CROWDED: Backoff = Backoff { spins: 0, ..ROOMY };
/// The background thread competes with the caller's computing, and a sleeper gets its CPU back
/// sooner than a thread that yielded.
const BACKGROUND: Backoff = Backoff { spins: 16, yields: Duration::ZERO };

/// While a task waits for something that cannot wake it, a thread sleeps for this share of the time
/// that it has waited, within these bounds.
const NAP_SHARE: u32 = 32;
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(2)];

/// A thread that never gets to sleep looks for an interrupt once in so many passes.
const LOOK_EVERY: u32 = 128;

/// For how many passes, and then since when, a thread has found nothing to do.
type Lull = (u32, Option<Instant>);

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

pub(crate) struct State {
    pub(crate) engine: Engine,
    /// `None` while a thread is asleep on it.
    sleep: Option<Sleep>,
    is_interrupted: bool,
    led: bool,
    followers: usize,
    /// How many of them have been woken, and count as contenders until they have the lock.
    called: usize,
    pub(crate) stopped: bool,
}

impl State {
    /// Does what must be done before a caller has its buffers back, or the lock is left to others.
    #[inline]
    fn tidy_up(&mut self) {
        self.engine.drop_released();
        if !self.engine.scheduler.connections.unrevoked.is_empty() {
            revocations::await_all(&mut self.engine);
        }
    }
}

pub(crate) type Guard<'a> = MutexGuard<'a, State>;

pub(crate) struct Driver {
    state: Mutex<State>,
    turn: Condvar,
    /// Threads that are blocked on the lock. A leader that sees one lets it in.
    contenders: AtomicUsize,
    wakeup: Arc<Wakeup>,
    backoff: Backoff,
    forks: u64,
}

impl Driver {
    pub(crate) fn new(engine: Engine, wakeup: Arc<Wakeup>, crowded: bool) -> Self {
        let sleep = Some(Sleep::default());
        let state = State {
            engine,
            sleep,
            is_interrupted: false,
            led: false,
            followers: 0,
            called: 0,
            stopped: false,
        };
        Self {
            state: Mutex::new(state),
            turn: Condvar::new(),
            contenders: AtomicUsize::new(0),
            wakeup,
            backoff: if crowded { CROWDED } else { ROOMY },
            forks: tenon_transport_core::net::forks(),
        }
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.forks != tenon_transport_core::net::forks()
    }

    /// Takes the lock for a caller from outside, who must hand it back to [`exit`](Self::exit).
    #[inline]
    pub(crate) fn enter(&self) -> Result<Guard<'_>> {
        let refusal = if self.is_inherited() {
            "this world belongs to the parent process; connect after forking"
        } else if IN_USER_CODE.get() {
            "a reduction function may not call Tenon"
        } else {
            return Ok(self.lock());
        };
        Err(Error::new(ErrorKind::InvalidArgument, refusal))
    }

    /// Does something to the engine that needs no waiting.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let mut state = self.enter()?;
        let result = act(&mut state.engine);
        self.exit(state);
        Ok(result)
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

    /// Releases the lock, making sure that what is left has a driver.
    #[inline]
    pub(crate) fn exit(&self, mut state: Guard<'_>) {
        state.tidy_up();
        self.alert(&mut state);
        if !state.led && state.followers > 0 {
            self.call_followers(&mut state);
        } else if !state.led && (state.engine.has_work() || state.stopped) {
            self.wakeup.unpark_progress_thread();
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

    /// Tells the other waiting threads of changes.
    #[inline]
    fn alert(&self, state: &mut State) {
        if state.sleep.is_none() && !std::mem::replace(&mut state.is_interrupted, true) {
            self.wakeup.interrupt_sleep();
        }
        if std::mem::take(&mut state.engine.scheduler.news) && state.followers > 0 {
            self.call_followers(state);
        }
    }

    #[cold]
    fn call_followers(&self, state: &mut State) {
        self.contenders.fetch_add(state.followers - state.called, Ordering::Relaxed);
        state.called = state.followers;
        self.turn.notify_all();
    }

    /// Drives or follows until `done`, or until this thread is interrupted. Whatever it waits for
    /// must have a deadline in the engine.
    #[inline]
    pub(crate) fn wait<'a>(
        &'a self,
        mut state: Guard<'a>,
        done: impl Fn(&Engine) -> bool,
    ) -> Guard<'a> {
        if state.led {
            self.alert(&mut state);
        }
        let mut lull = Lull::default();
        while !done(&state.engine) {
            if state.led {
                state = self.follow(state);
            } else {
                state.led = true;
                state = self.drive(state, self.backoff, &mut lull, |state| done(&state.engine));
                state.led = false;
                if !state.engine.scheduler.deferred.is_empty() {
                    self.exit(state);
                    (state, lull) = (self.lock(), Lull::default());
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

    fn follow<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        state.followers += 1;
        state = match interrupt::left() {
            None => self.turn.wait(state).unwrap_or_else(PoisonError::into_inner),
            Some(left) => {
                self.turn.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0
            }
        };
        state.followers -= 1;
        if state.called > 0 {
            state.called -= 1;
            self.contenders.fetch_sub(1, Ordering::Relaxed);
        }
        state
    }

    /// The body of the background thread.
    pub(crate) fn serve(&self) {
        let idle = |state: &State| state.led || state.stopped || !state.engine.has_work();
        loop {
            let mut state = self.lock();
            if state.stopped {
                return;
            }
            if idle(&state) {
                drop(state);
                thread::park();
            } else {
                state = self.drive(state, BACKGROUND, &mut Lull::default(), idle);
                state.tidy_up();
                self.alert(&mut state);
                Self::unlock(state);
            }
        }
    }

    /// Makes passes until `done`, or until the user's code must be run: an interrupt's check too.
    #[inline]
    fn drive<'a>(
        &'a self,
        mut state: Guard<'a>,
        backoff: Backoff,
        (idle, since): &mut Lull,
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
                passes = LOOK_EVERY;
                let stirred;
                (state, stirred) =
                    self.sleep(state, since.map_or(Duration::ZERO, |at| at.elapsed()), &done);
                if stirred {
                    (*idle, *since) = (0, None);
                }
            }
            self.alert(&mut state);
            if self.contenders.load(Ordering::Relaxed) > 0 && !done(&state) {
                state = self.make_way(state);
            }
            if passes == LOOK_EVERY {
                passes = 0;
                if interrupt::is_due() {
                    break;
                }
            }
        }
        state
    }

    #[cold]
    fn make_way<'a>(&'a self, state: Guard<'a>) -> Guard<'a> {
        drop(state);
        for _ in 0..1000 {
            thread::yield_now();
            if self.contenders.load(Ordering::Relaxed) == 0 {
                break;
            }
        }
        self.lock()
    }

    /// Arms, checks again, and sleeps. Also returns whether the check found something to do.
    #[cold]
    fn sleep<'a>(
        &'a self,
        mut state: Guard<'a>,
        waited: Duration,
        done: &dyn Fn(&State) -> bool,
    ) -> (Guard<'a>, bool) {
        let mut limit = Duration::ZERO;
        let swept = state.engine.guarded(|engine| {
            limit = watchdog::run_timers(engine, Instant::now());
            engine.scheduler.request_wakeup();
            false
        });
        state.engine.scheduler.naps = false;
        if swept || state.engine.pass() || state.engine.scheduler.news || done(&state) {
            return (state, true);
        }
        if state.engine.scheduler.naps {
            drop(state);
            thread::sleep((waited / NAP_SHARE).clamp(NAPS[0], NAPS[1]));
            return (self.lock(), false);
        }
        let Some(mut sleep) = state.sleep.take() else {
            // The background thread has been woken, and is on its way out.
            self.alert(&mut state);
            return (self.make_way(state), false);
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
        (state.sleep, state.is_interrupted) = (Some(sleep), false);
        (state, failed)
    }
}
