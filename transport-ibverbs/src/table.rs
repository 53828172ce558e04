//! The table of one device's connections, and the completion queues that they share.
//!
//! The device and any of its pairs may drain the completion queues. A connection that gets a
//! completion stays on the active list until the device's `poll` reports it, so it does not matter
//! who drained. Each connection reserves room for its worst case in one completion queue, which
//! therefore cannot overflow.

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
use crate::handshake::HELLO_INTERVAL;

/// The completions taken by one call.
const BATCH: usize = 32;
/// The number of connections that the first completion queue serves. Each further queue serves four
/// times as many, so that there are few to poll.
const FIRST_CAPACITY: usize = 15;
/// Reading the card's asynchronous events costs a system call. A caller that never sleeps makes it
/// once in this many drains.
const EVENTS_EVERY: u32 = 4096;

/// The handle on the table that the device and its pairs hold. The engine makes one call at a time,
/// so the lock is never contended.
#[derive(Clone)]
pub(crate) struct SharedTable {
    table: Arc<Mutex<ConnectionTable>>,
    forks: u64,
}

impl SharedTable {
    pub(crate) fn new(nic: &Arc<Nic>, counters: &Arc<Counters>) -> Result<Self> {
        Ok(Self {
            table: Arc::new(Mutex::new(ConnectionTable::new(nic, counters)?)),
            forks: forks(),
        })
    }

    /// Fails in a forked child, which would ring the parent's doorbells and take its completions.
    #[inline]
    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, ConnectionTable>> {
        if self.forks != forks() {
            let message = "a forked child cannot use its parent's RDMA device; connect anew";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(self.table.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

struct Entry {
    connection: Connection,
    id: PairId,
    /// The index of its completion queue in `queues`.
    queue: usize,
    /// Whether it is on the active list.
    listed: bool,
}

impl Entry {
    #[inline]
    fn list(&mut self, token: Token, active: &mut Vec<Token>) {
        if !std::mem::replace(&mut self.listed, true) {
            active.push(token);
        }
    }
}

struct Queue {
    completions: Arc<CompletionQueue>,
    /// How many connections the queue has room for.
    capacity: usize,
    /// How many connections use it.
    used: usize,
}

pub(crate) struct ConnectionTable {
    entries: FxHashMap<Token, Entry>,
    next_token: u64,
    /// The connections that the next `poll` reports.
    active: Vec<Token>,
    /// The connections that need a timer: to repeat a hello, or to stop waiting for the cause of a
    /// failure.
    timed: Vec<Token>,
    /// Ends a sleep while `timed` is not empty.
    timer: OwnedFd,
    queues: Vec<Queue>,
    max_capacity: usize,
    channel: Arc<CompletionChannel>,
    batch: [ibv_wc; BATCH],
    /// The drains that are left before the card's events are read.
    until_events: u32,
    nic: Arc<Nic>,
    counters: Arc<Counters>,
}

impl ConnectionTable {
    fn new(nic: &Arc<Nic>, counters: &Arc<Counters>) -> Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        Ok(Self {
            entries: FxHashMap::default(),
            next_token: 0,
            active: Vec::new(),
            timed: Vec::new(),
            timer: timer.map_err(std::io::Error::from)?,
            queues: Vec::new(),
            max_capacity: (nic.context().attributes()?.max_cqe as usize / COMPLETIONS).max(1),
            channel: CompletionChannel::new(nic.context())?,
            batch: Zeroable::zeroed(),
            until_events: 0,
            nic: nic.clone(),
            counters: counters.clone(),
        })
    }

    /// Makes a connection that is reported as `id`.
    pub(crate) fn add(&mut self, id: PairId) -> Result<Token> {
        // Read pending events first, or an old one would fail the new connection.
        self.read_events();
        let queue = self.queue_with_room()?;
        let token = Token(self.next_token);
        self.next_token += 1;
        let connection =
            Connection::new(&self.nic, &self.counters, &self.queues[queue].completions, token)?;
        self.queues[queue].used += 1;
        self.entries.insert(token, Entry { connection, id, queue, listed: false });
        self.active.reserve(self.entries.len());
        Ok(token)
    }

    fn queue_with_room(&mut self) -> Result<usize> {
        // The room of a removed connection is free only once its completions have been drained.
        self.drain();
        if let Some(index) = self.queues.iter().position(|queue| queue.used < queue.capacity) {
            return Ok(index);
        }
        let capacity = self.queues.last().map_or(FIRST_CAPACITY, |last| 4 * last.capacity);
        let capacity = capacity.min(self.max_capacity);
        let completions = CompletionQueue::new(&self.channel, capacity * COMPLETIONS)?;
        // Another thread may be asleep on the channel already.
        completions.arm()?;
        self.queues.push(Queue { completions, capacity, used: 0 });
        Ok(self.queues.len() - 1)
    }

    /// Stops a connection at once.
    pub(crate) fn remove(&mut self, token: Token) {
        if let Some(entry) = self.entries.remove(&token) {
            self.queues[entry.queue].used -= 1;
            self.active.retain(|&other| other != token);
        }
    }

    #[inline]
    pub(crate) fn connection(&mut self, token: Token) -> &mut Connection {
        &mut self
            .entries
            .get_mut(&token)
            .expect("a connection lasts as long as its pair")
            .connection
    }

    pub(crate) fn connect(&mut self, token: Token, remote: &[u8]) -> Result<()> {
        self.connection(token).connect(remote)?;
        self.timed.push(token);
        Ok(())
    }

    /// The connection of `token`. Unless it is `ready` already, the completion queues are drained
    /// first.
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

    /// Passes every waiting completion to its connection, and then runs any timers and reads any
    /// events that are due.
    pub(crate) fn drain(&mut self) {
        if let Err(error) = self.take_completions() {
            self.fail_all(&error);
        }
        if !self.timed.is_empty() {
            self.run_timers();
        }
        match self.until_events.checked_sub(1) {
            Some(left) => self.until_events = left,
            None => self.read_events(),
        }
    }

    fn take_completions(&mut self) -> Result<()> {
        for queue in &self.queues {
            // Bounded, since peers refill the queue as it empties.
            for _ in 0..(queue.capacity * COMPLETIONS).div_ceil(BATCH) {
                let completions = queue.completions.poll(&mut self.batch)?;
                for completion in completions {
                    let token = Token::of(completion);
                    if let Some(entry) = self.entries.get_mut(&token) {
                        entry.connection.complete(completion);
                        entry.list(token, &mut self.active);
                        if entry.connection.awaits_cause() && !self.timed.contains(&token) {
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

    /// Advances the connections in `timed`, and moves those that no longer wait to the active list.
    #[cold]
    fn run_timers(&mut self) {
        self.timed.retain(|&token| {
            let Some(entry) = self.entries.get_mut(&token) else { return false };
            if entry.connection.is_connecting() {
                entry.connection.on_timer();
            }
            let awaits_cause = entry.connection.awaits_cause();
            if awaits_cause {
                self.until_events = 0;
            }
            let waits = awaits_cause || entry.connection.is_connecting();
            if !waits {
                entry.list(token, &mut self.active);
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
        for (&token, entry) in &mut self.entries {
            entry.connection.fail(error.clone());
            entry.list(token, &mut self.active);
        }
    }

    pub(crate) fn poll(&mut self, active: &mut Vec<PairId>) {
        self.drain();
        for token in self.active.drain(..) {
            if let Some(entry) = self.entries.get_mut(&token) {
                entry.listed = false;
                active.push(entry.id);
            }
        }
    }

    pub(crate) fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        // Arm before draining, so that each completion is either drained here or wakes the
        // completion channel.
        self.channel.clear();
        self.queues.iter().try_for_each(|queue| queue.completions.arm())?;
        self.drain();
        // A pending or later event of the card ends the sleep, so have the next drain read the
        // events.
        self.until_events = 0;
        if !self.active.is_empty() {
            sleep.cancel();
        }
        sleep.until_readable(&*self.channel);
        sleep.until_readable(&**self.nic.context());
        if !self.timed.is_empty() {
            self.set_timer(HELLO_INTERVAL)?;
            sleep.until_readable(&self.timer);
        }
        Ok(())
    }

    /// Starts the timer. That also clears an earlier expiry, so the timer never has to be read.
    fn set_timer(&self, after: Duration) -> std::io::Result<()> {
        let it_value = Timespec::try_from(after).map_err(std::io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        Ok(time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).map(drop)?)
    }
}
