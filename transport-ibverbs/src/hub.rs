//! The connections of one device, and the completion queues that they share.
//!
//! The device and any of its pairs may drain the queues. A connection that a completion touches
//! stays listed until the device reports it, so it does not matter who drained. Every connection
//! has its worst case reserved in one queue, which therefore cannot overflow.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytemuck::Zeroable;
use rustc_hash::FxHashMap;
use rustix::fd::OwnedFd;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tenon_transport_core::net::forks;
use tenon_transport_core::{Error, ErrorKind, PairId, Result, Sleep};
use tenon_verbs::sys::ibv_wc;
use tenon_verbs::{CompletionChannel, CompletionQueue, Nic};

use crate::connection::{COMPLETIONS, Connection, Token};
use crate::counters::Counters;
use crate::door::PATIENCE;

/// The completions taken by one call.
const BATCH: usize = 32;
/// The connections of the first queue. Each further one is four times as large, so there are few.
const FIRST_SEATS: usize = 15;
/// A caller that never sleeps pays the system call for the card's events once in this many drains.
const EVENTS_EVERY: u32 = 4096;

/// The hub, as the device and its pairs hold it. The engine makes one call at a time, so the lock
/// is never contended.
#[derive(Clone)]
pub(crate) struct Shared {
    hub: Arc<Mutex<Hub>>,
    forks: u64,
}

impl Shared {
    pub(crate) fn new(nic: &Arc<Nic>, counters: &Arc<Counters>) -> Result<Self> {
        Ok(Self { hub: Arc::new(Mutex::new(Hub::new(nic, counters)?)), forks: forks() })
    }

    /// Fails in a forked child, which would ring the parent's doorbells and take its completions.
    #[inline]
    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, Hub>> {
        if self.forks != forks() {
            let message = "a forked child cannot use its parent's RDMA device; connect anew";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(self.hub.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

struct Member {
    connection: Connection,
    id: PairId,
    /// Its place in `queues`.
    queue: usize,
    listed: bool,
}

impl Member {
    #[inline]
    fn list(&mut self, token: Token, active: &mut Vec<Token>) {
        if !std::mem::replace(&mut self.listed, true) {
            active.push(token);
        }
    }
}

struct Queue {
    completions: Arc<CompletionQueue>,
    seats: usize,
    taken: usize,
}

pub(crate) struct Hub {
    members: FxHashMap<Token, Member>,
    tokens: u64,
    /// Those to report.
    active: Vec<Token>,
    /// Those that may have to knock again or await the cause of a failure, for which `timer` ends a sleep.
    timed: Vec<Token>,
    timer: OwnedFd,
    queues: Vec<Queue>,
    max_seats: usize,
    channel: Arc<CompletionChannel>,
    batch: [ibv_wc; BATCH],
    until_events: u32,
    nic: Arc<Nic>,
    counters: Arc<Counters>,
}

impl Hub {
    fn new(nic: &Arc<Nic>, counters: &Arc<Counters>) -> Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        Ok(Self {
            members: FxHashMap::default(),
            tokens: 0,
            active: Vec::new(),
            timed: Vec::new(),
            timer: timer.map_err(std::io::Error::from)?,
            queues: Vec::new(),
            max_seats: (nic.context().attributes()?.max_cqe as usize / COMPLETIONS).max(1),
            channel: CompletionChannel::new(nic.context())?,
            batch: Zeroable::zeroed(),
            until_events: 0,
            nic: nic.clone(),
            counters: counters.clone(),
        })
    }

    /// Makes a connection that is reported as `id`.
    pub(crate) fn add(&mut self, id: PairId) -> Result<Token> {
        // An old event must not fail the new connection.
        self.read_events();
        let queue = self.queue_with_a_seat()?;
        let token = Token(self.tokens);
        self.tokens += 1;
        let connection =
            Connection::new(&self.nic, &self.counters, &self.queues[queue].completions, token)?;
        self.queues[queue].taken += 1;
        self.members.insert(token, Member { connection, id, queue, listed: false });
        self.active.reserve(self.members.len());
        Ok(token)
    }

    fn queue_with_a_seat(&mut self) -> Result<usize> {
        // A seat is free only once the completions of its last holder are gone.
        self.drain();
        if let Some(index) = self.queues.iter().position(|queue| queue.taken < queue.seats) {
            return Ok(index);
        }
        let seats = self.queues.last().map_or(FIRST_SEATS, |last| 4 * last.seats);
        let seats = seats.min(self.max_seats);
        let completions = CompletionQueue::new(&self.channel, seats * COMPLETIONS)?;
        // Another thread may be asleep on the channel already.
        completions.arm()?;
        self.queues.push(Queue { completions, seats, taken: 0 });
        Ok(self.queues.len() - 1)
    }

    /// Stops a connection at once.
    pub(crate) fn remove(&mut self, token: Token) {
        if let Some(member) = self.members.remove(&token) {
            self.queues[member.queue].taken -= 1;
            self.active.retain(|&other| other != token);
        }
    }

    #[inline]
    pub(crate) fn connection(&mut self, token: Token) -> &mut Connection {
        &mut self
            .members
            .get_mut(&token)
            .expect("a connection lasts as long as its pair")
            .connection
    }

    pub(crate) fn connect(&mut self, token: Token, remote: &[u8]) -> Result<()> {
        self.connection(token).connect(remote)?;
        self.timed.push(token);
        Ok(())
    }

    /// The connection, brought up to date unless it is `ready` as it is.
    #[inline]
    pub(crate) fn refresh(
        &mut self,
        token: Token,
        ready: impl FnOnce(&Connection) -> bool,
    ) -> &mut Connection {
        if !ready(self.connection(token)) {
            self.drain();
        }
        self.connection(token)
    }

    /// Hands to their connections at least all the completions that are there now.
    pub(crate) fn drain(&mut self) {
        if let Err(error) = self.take_completions() {
            self.fail_all(&error);
        }
        if !self.timed.is_empty() {
            self.tend_timed();
        }
        match self.until_events.checked_sub(1) {
            Some(left) => self.until_events = left,
            None => self.read_events(),
        }
    }

    fn take_completions(&mut self) -> Result<()> {
        for queue in &self.queues {
            // Bounded, since peers refill the queue as it empties.
            for _ in 0..(queue.seats * COMPLETIONS).div_ceil(BATCH) {
                let completions = queue.completions.poll(&mut self.batch)?;
                for completion in completions {
                    let token = Token::of(completion);
                    if let Some(member) = self.members.get_mut(&token) {
                        member.connection.complete(completion);
                        member.list(token, &mut self.active);
                        if member.connection.awaits_cause() && !self.timed.contains(&token) {
                            self.timed.push(token);
                        }
                    }
                }
                if completions.len() < BATCH {
                    break;
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn tend_timed(&mut self) {
        self.timed.retain(|&token| {
            let Some(member) = self.members.get_mut(&token) else { return false };
            if member.connection.is_knocking() {
                member.connection.knock();
            }
            let awaits_cause = member.connection.awaits_cause();
            if awaits_cause {
                self.until_events = 0;
            }
            let waits = awaits_cause || member.connection.is_knocking();
            if !waits {
                member.list(token, &mut self.active);
            }
            waits
        });
    }

    #[cold]
    fn read_events(&mut self) {
        self.until_events = EVENTS_EVERY;
        while let Some(event) = self.nic.context().next_event() {
            if let Some(error) = self.nic.event_error(event) {
                self.fail_all(&error);
            }
        }
    }

    #[cold]
    fn fail_all(&mut self, error: &Error) {
        for (&token, member) in &mut self.members {
            member.connection.fail(error.clone());
            member.list(token, &mut self.active);
        }
    }

    pub(crate) fn poll(&mut self, active: &mut Vec<PairId>) {
        self.drain();
        for token in self.active.drain(..) {
            if let Some(member) = self.members.get_mut(&token) {
                member.listed = false;
                active.push(member.id);
            }
        }
    }

    pub(crate) fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        // In this order, a completion is either drained here or wakes the channel.
        self.channel.clear();
        self.queues.iter().try_for_each(|queue| queue.completions.arm())?;
        self.drain();
        // An event that has come, or that comes, ends the sleep, and the next drain reads it.
        self.until_events = 0;
        if !self.active.is_empty() {
            sleep.cancel();
        }
        sleep.until_readable(&*self.channel);
        sleep.until_readable(&**self.nic.context());
        if !self.timed.is_empty() {
            self.set_timer(PATIENCE)?;
            sleep.until_readable(&self.timer);
        }
        Ok(())
    }

    /// Setting the timer also makes it unreadable until it expires.
    fn set_timer(&self, after: Duration) -> std::io::Result<()> {
        let it_value = Timespec::try_from(after).map_err(std::io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        Ok(time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).map(drop)?)
    }
}
