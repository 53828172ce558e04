//! The proxy thread: it moves writes from the FIFO to the [`Sender`], and sleeps when there is
//! nothing to do.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tenon_transport_core::fifo::{BadStamp, Fifo, SLOTS, Words};
use tenon_transport_core::{Error, Result};

use super::sender::Sender;

/// The most writes that are taken before any is posted, so that the card starts early.
const BATCH: u64 = 64;
/// How long the proxy spins after its last work, if its producers are threads.
const SPIN: Duration = Duration::from_micros(50);
/// The same if its producers are kernels. They cannot wake it, so a sleep delays their next write.
const SPIN_FOR_KERNELS: Duration = Duration::from_millis(1);
/// A timed sleep lasts the idle time so far divided by this, up to [`LONGEST_SLEEP`].
const SLEEP_DIVISOR: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// What the proxy thread shares with its RMA channel. Unpark the thread after setting a flag.
pub(super) struct Shared {
    pub(super) fifo: Fifo,
    abandoned: Vec<AtomicBool>,
    /// Set when a flag in `abandoned` may have changed.
    newly_abandoned: AtomicBool,
    pub(super) stop: AtomicBool,
    failures: Mutex<Vec<Error>>,
}

impl Shared {
    pub(super) fn new(words: Words, ranks: usize) -> Self {
        Self {
            fifo: Fifo::new(words),
            abandoned: (0..ranks).map(|_| AtomicBool::new(false)).collect(),
            newly_abandoned: AtomicBool::new(false),
            stop: AtomicBool::new(false),
            failures: Mutex::default(),
        }
    }

    pub(super) fn abandon(&self, peer: usize) {
        self.abandoned.get(peer).inspect(|flag| flag.store(true, Release));
        self.newly_abandoned.store(true, Release);
    }

    fn is_abandoned(&self, peer: usize) -> bool {
        self.abandoned[peer].load(Acquire)
    }

    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        if !self.fifo.has_failed() {
            return Ok(());
        }
        let failures = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        let counts = |error: &&Error| !error.ranks().iter().any(|&peer| self.is_abandoned(peer));
        failures.iter().find(counts).cloned().map_or(Ok(()), Err)
    }

    /// Serves the FIFO until it is told to stop, or meets a failure that does not concern just one
    /// peer.
    pub(super) fn serve(&self, sender: &mut Sender, for_kernels: bool) {
        let spin = if for_kernels { SPIN_FOR_KERNELS } else { SPIN };
        let mut idle_since = None;
        while !self.stop.load(Acquire) {
            match self.step(sender) {
                Ok(true) => idle_since = None,
                Ok(false) => match idle_since.get_or_insert_with(Instant::now).elapsed() {
                    // Yield rather than spin, since the producer may be waiting for this core.
                    idle if idle < spin => thread::yield_now(),
                    idle => self.fifo.sleep_if_empty(sender.taken(), || {
                        if for_kernels || sender.completed() < sender.taken() {
                            thread::park_timeout((idle / SLEEP_DIVISOR).min(LONGEST_SLEEP));
                        } else {
                            thread::park();
                        }
                    }),
                },
                Err(error) => {
                    sender.failures.push(error);
                    break;
                }
            }
        }
        // Mark the FIFO as failed, so that no kernel goes on waiting for a proxy that has stopped.
        self.report(sender);
        self.fifo.publish(sender.completed(), true);
    }

    /// Takes new writes, posts them and handles completions, once. Returns whether anything
    /// changed.
    fn step(&self, sender: &mut Sender) -> Result<bool> {
        let (taken, completed, failures) =
            (sender.taken(), sender.completed(), sender.failures.len());
        let (requests, newly_abandoned) = (
            sender.stats.requests,
            self.newly_abandoned.load(Acquire) && self.newly_abandoned.swap(false, Acquire),
        );
        if newly_abandoned {
            let peers = (0..self.abandoned.len()).filter(|&peer| self.is_abandoned(peer));
            peers.for_each(|peer| sender.abandon(peer));
        }
        sender.poll_completions()?;
        for ticket in taken..taken + BATCH {
            match self.fifo.take(ticket) {
                Ok(None) => break,
                Ok(Some(write)) if ticket < completed + SLOTS as u64 => sender.accept(write)?,
                Ok(Some(_)) | Err(BadStamp) => {
                    return Err(sender.invalid_write("its slot in the FIFO was filled out of turn"));
                }
            }
        }
        sender.post();
        let reported = newly_abandoned || sender.failures.len() != failures;
        if reported {
            self.report(sender);
        }
        let published = reported || sender.completed() != completed;
        if published {
            self.fifo.publish(sender.completed(), !sender.failures.is_empty());
        }
        Ok(published || sender.taken() != taken || sender.stats.requests != requests)
    }

    /// Copies the sender's failures to where `check` reads them.
    #[cold]
    fn report(&self, sender: &Sender) {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner).clone_from(&sender.failures);
    }
}
