//! Tenon's own threads, which help whichever thread calls a kernel.
//!
//! Decoding a token makes a few calls of some hundred microseconds for each layer. A call into a
//! rayon pool from outside sleeps until a worker has woken, and allocates now and then. Here the
//! caller starts at once, and offers *seats* to helpers, which stay awake for a moment after each
//! job. When the caller runs out of work it withdraws the empty seats, so it never waits for a
//! helper that has not started.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, Mutex};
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

static POOL: Mutex<Option<Pool>> = Mutex::new(None);

struct Pool {
    /// The process that has these threads. A forked child starts its own.
    process: u32,
    helpers: Vec<Thread>,
    offer: Arc<Offer>,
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
    let Ok(mut pool) = POOL.try_lock() else { return job() };
    let process = process::id();
    pool.take_if(|pool| pool.process != process);
    let pool =
        pool.get_or_insert_with(|| Pool { process, helpers: Vec::new(), offer: Arc::default() });
    let seats = pool.grow((threads - 1).min(MOST_HELPERS));

    pool.offer.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
    pool.offer.state.store(seats as u64, Release);
    pool.helpers[..seats].iter().for_each(Thread::unpark);
    job();
    pool.offer.state.fetch_and(!(WORKING - 1), Relaxed);
    // Each helper is in its last piece of work.
    while pool.offer.state.load(Acquire) != 0 {
        thread::yield_now();
    }
}

impl Pool {
    /// Starts helpers until there are `wanted`, and returns how many of those there are.
    fn grow(&mut self, wanted: usize) -> usize {
        while self.helpers.len() < wanted {
            let (offer, builder) = (self.offer.clone(), thread::Builder::new());
            match builder.name("tenon-kernels".into()).spawn(move || help(&offer)) {
                Ok(helper) => self.helpers.push(helper.thread().clone()),
                Err(_) => break,
            }
        }
        self.helpers.len().min(wanted)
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
