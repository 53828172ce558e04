//! The proxy's thread: it drains the ring into the [`Poster`], and rests when nothing moves.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tenon_transport_core::{Error, Result};

use super::poster::Poster;
use super::ring::{Ring, Scribbled};
use super::{SLOTS, Words};

/// The most writes that are taken before any is posted, so that the card starts early.
const BATCH: u64 = 64;
/// How long the proxy stays awake after its last work, if threads feed it.
const SPIN: Duration = Duration::from_micros(50);
/// The same if kernels do. They cannot wake it, so a nap delays their next write.
const SPIN_FOR_KERNELS: Duration = Duration::from_millis(1);
/// A nap lasts this fraction of the time for which nothing has moved, up to [`LONGEST_NAP`].
const NAP_DIVISOR: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// What the thread shares with its conduit. Unpark it after raising a flag.
pub(super) struct Shared {
    pub(super) ring: Ring<Words, SLOTS>,
    abandoned: Vec<AtomicBool>,
    /// One more peer may have been abandoned.
    news: AtomicBool,
    pub(super) stop: AtomicBool,
    failures: Mutex<Vec<Error>>,
}

impl Shared {
    pub(super) fn new(words: Words, ranks: usize) -> Self {
        Self {
            ring: Ring::new(words),
            abandoned: (0..ranks).map(|_| AtomicBool::new(false)).collect(),
            news: AtomicBool::new(false),
            stop: AtomicBool::new(false),
            failures: Mutex::default(),
        }
    }

    pub(super) fn abandon(&self, peer: usize) {
        self.abandoned.get(peer).inspect(|flag| flag.store(true, Release));
        self.news.store(true, Release);
    }

    fn is_abandoned(&self, peer: usize) -> bool {
        self.abandoned[peer].load(Acquire)
    }

    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        if !self.ring.has_failed() {
            return Ok(());
        }
        let failures = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        let counts = |error: &&Error| !error.ranks().iter().any(|&peer| self.is_abandoned(peer));
        failures.iter().find(counts).cloned().map_or(Ok(()), Err)
    }

    /// Serves the ring until it is told to stop, or meets a failure that is no one peer's.
    pub(super) fn serve(&self, poster: &mut Poster, for_kernels: bool) {
        let spin = if for_kernels { SPIN_FOR_KERNELS } else { SPIN };
        let mut idle_since = None;
        while !self.stop.load(Acquire) {
            match self.step(poster) {
                Ok(true) => idle_since = None,
                Ok(false) => match idle_since.get_or_insert_with(Instant::now).elapsed() {
                    // The feeder may be waiting for this very core.
                    idle if idle < spin => thread::yield_now(),
                    idle => self.ring.doze(poster.taken(), || {
                        if for_kernels || poster.ended() < poster.taken() {
                            thread::park_timeout((idle / NAP_DIVISOR).min(LONGEST_NAP));
                        } else {
                            thread::park();
                        }
                    }),
                },
                Err(error) => {
                    poster.failures.push(error);
                    break;
                }
            }
        }
        // No kernel may go on waiting for a proxy that has stopped.
        self.report(poster);
        self.ring.publish(poster.ended(), true);
    }

    /// One round, which returns whether anything moved.
    fn step(&self, poster: &mut Poster) -> Result<bool> {
        let (taken, ended, failures) = (poster.taken(), poster.ended(), poster.failures.len());
        let (requests, news) =
            (poster.costs.requests, self.news.load(Acquire) && self.news.swap(false, Acquire));
        if news {
            let peers = (0..self.abandoned.len()).filter(|&peer| self.is_abandoned(peer));
            peers.for_each(|peer| poster.abandon(peer));
        }
        poster.reap()?;
        for ticket in taken..taken + BATCH {
            match self.ring.take(ticket) {
                Ok(None) => break,
                Ok(Some(write)) if ticket < ended + SLOTS as u64 => poster.accept(write)?,
                Ok(Some(_)) | Err(Scribbled) => {
                    return Err(poster.refusal("its slot in the ring was filled out of turn"));
                }
            }
        }
        poster.post();
        let reported = news || poster.failures.len() != failures;
        if reported {
            self.report(poster);
        }
        let published = reported || poster.ended() != ended;
        if published {
            self.ring.publish(poster.ended(), !poster.failures.is_empty());
        }
        Ok(published || poster.taken() != taken || poster.costs.requests != requests)
    }

    #[cold]
    fn report(&self, poster: &Poster) {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner).clone_from(&poster.failures);
    }
}
