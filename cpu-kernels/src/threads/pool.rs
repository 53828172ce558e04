//! Tenon's own threads, which help whichever thread calls a kernel.
//!
//! Decoding a token makes a few calls of some hundred microseconds for each layer. A call into a
//! rayon pool from outside sleeps until a worker has woken, and allocates now and then. Here the
//! caller starts at once, and offers *seats* to helpers, which stay awake for a moment after each
//! job. When the caller runs out of work it withdraws the empty seats, so it never waits for a
//! helper that has not started.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{process, ptr};

/// How long a helper looks for another job before it sleeps.
const LINGER: Duration = Duration::from_micros(200);
/// Keeps a mistyped `RAYON_NUM_THREADS` from exhausting the system's threads.
const MOST_HELPERS: usize = 4095;

/// One helper at work, in [`Offer::state`].
const WORKING: u64 = 1 << 32;

type Job<'a> = &'a (dyn Fn() + Sync);

/// The pool of the last process to use one, which is leaked. It is under no lock, since a forked
/// child could find that held for ever.
static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

struct Pool {
    /// The process that has these threads. A forked child starts its own.
    process: u32,
    /// A caller holds this for as long as it uses `offer`.
    helpers: Mutex<Vec<Thread>>,
    offer: Offer,
}

#[derive(Default)]
struct Offer {
    /// Points to the caller's job whenever `state` is not zero.
    job: AtomicPtr<Job<'static>>,
    /// The empty seats, plus [`WORKING`] for each helper that has taken one and not finished.
    state: AtomicU64,
}

/// Runs `job`, which must not unwind, on this thread and on up to `threads - 1` helpers. It runs
/// here alone if the helpers are busy with another thread's job, or cannot be started.
pub(super) fn run(threads: usize, job: Job<'_>) {
    let pool = Pool::of_this_process();
    let Ok(mut helpers) = pool.helpers.try_lock() else { return job() };
    let wanted = (threads - 1).min(MOST_HELPERS);
    while helpers.len() < wanted {
        let builder = thread::Builder::new().name("tenon-kernels".into());
        let Ok(helper) = builder.spawn(|| help(&pool.offer)) else { break };
        helpers.push(helper.thread().clone());
    }
    let seats = helpers.len().min(wanted);

    pool.offer.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
    pool.offer.state.store(seats as u64, Release);
    helpers[..seats].iter().for_each(Thread::unpark);
    job();
    pool.offer.state.fetch_and(!(WORKING - 1), Relaxed);
    // Each helper is in its last piece of work.
    while pool.offer.state.load(Acquire) != 0 {
        thread::yield_now();
    }
}

impl Pool {
    fn of_this_process() -> &'static Self {
        let process = process::id();
        // SAFETY: the pointer is null, or is to a pool that is never freed.
        if let Some(pool) = unsafe { POOL.load(Acquire).as_ref() }
            && pool.process == process
        {
            return pool;
        }
        // Two threads that get here together each make a pool, and only one of those is used again.
        let (helpers, offer) = Default::default();
        let pool: &Self = Box::leak(Box::new(Self { process, helpers, offer }));
        POOL.store(ptr::from_ref(pool).cast_mut(), Release);
        pool
    }
}

fn help(offer: &Offer) -> ! {
    let take_seat = |state| (state % WORKING > 0).then(|| state - 1 + WORKING);
    let mut idle_since = Instant::now();
    loop {
        if offer.state.fetch_update(AcqRel, Relaxed, take_seat).is_ok() {
            // SAFETY: the caller stored its job before it offered this seat, and does not return
            // until this helper has left the count of those at work.
            unsafe { (*offer.job.load(Relaxed))() };
            offer.state.fetch_sub(WORKING, Release);
            idle_since = Instant::now();
        } else if idle_since.elapsed() < LINGER {
            thread::yield_now();
        } else {
            thread::park();
            idle_since = Instant::now();
        }
    }
}
