//! The control plane: heartbeats, small messages and failure notices, on a thread and sockets of
//! its own.
//!
//! A *link* is a TCP connection between two ranks. Each rank has links to the ranks `2^k` places
//! away, and to any other that it has sent to. The thread keeps heartbeats going while the rank
//! computes, and calls no outside code but `wake`. Callers write to the sockets themselves, under
//! the same lock, so a process may exit straight after a send.
//!
//! `protocol` is the state machine, and has no I/O. `sockets` carries out its actions, and `packet`
//! is what crosses the wire.

mod packet;
mod protocol;
mod sockets;
#[cfg(test)]
mod tests;

use std::mem;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token, Waker};
pub use packet::MAX_PAYLOAD;
use protocol::Protocol;
use sockets::Sockets;
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::auth::{JobKey, Listeners};
use crate::config::JobSettings;
use crate::members::Members;
use crate::{clock, interrupt, lock, net};

const WAKER: Token = Token(1);

/// The longest that leaving waits for peers to acknowledge the goodbye.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(500);

/// What the control plane reports to its owner, in the order in which it learnt of it.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Event {
    /// A message that `from` sent to this rank, or flooded to all.
    Message { from: usize, payload: Vec<u8> },
    /// `rank` said goodbye on a link to this rank, or refused a connection. Other ranks are not
    /// told. Only a goodbye is `proven`, since a firewall can refuse a connection to a running
    /// rank.
    Left { rank: usize, proven: bool },
    /// `rank` died, fell silent or cannot be reached. Every survivor is told, once. Only `dead` is
    /// proof that the rank has stopped running.
    Failed { rank: usize, dead: bool, error: Error },
    /// The others gave this rank up. It is the last event.
    Fenced { error: Error },
}

/// What the control plane needs from the rendezvous.
pub(crate) struct Parameters<'a> {
    pub settings: &'a JobSettings,
    pub members: &'a Members,
    pub key: &'a JobKey,
    pub shortest_heartbeat: Duration,
}

/// One rank's end of the control plane. In a forked child every method does nothing.
pub struct Control {
    shared: Arc<Shared>,
    /// Wakes the thread. A world of one has no thread, and so no waker.
    waker: Option<Waker>,
    thread: Mutex<Option<JoinHandle<()>>>,
    forks: u64,
}

struct Shared {
    state: Mutex<State>,
    /// Signalled whenever the thread has done something.
    progress: Condvar,
    wake: Box<dyn Fn() + Send + Sync>,
}

struct State {
    protocol: Protocol,
    /// `None` in a world of one, and once the thread has ended.
    sockets: Option<Sockets>,
    /// How many of the queued events `wake` has been called for.
    notified: usize,
    /// Once the rank is leaving: when the thread stops, even if a peer has not closed its end.
    stop_by: Option<Instant>,
}

impl Control {
    /// `wake` is called, with no lock held, after events are queued. It must not block.
    pub(crate) fn start(
        parameters: &Parameters,
        listeners: Listeners,
        wake: Box<dyn Fn() + Send + Sync>,
    ) -> Result<Self> {
        let Parameters { settings, members, shortest_heartbeat: shortest, .. } = *parameters;
        let (me, limit) = (settings.rank(), settings.heartbeat());
        let protocol = Protocol::new(me, members.clone(), limit, shortest, Instant::now());
        let state = Mutex::new(State { protocol, sockets: None, notified: 0, stop_by: None });
        let shared = Arc::new(Shared { state, progress: Condvar::new(), wake });
        let (mut waker, mut thread) = (None, None);
        if members.len() > 1 {
            let poll = Poll::new()?;
            waker = Some(Waker::new(poll.registry(), WAKER)?);
            let sockets = Sockets::open(parameters, listeners, poll.registry().try_clone()?)?;
            lock(&shared.state).sockets = Some(sockets);
            let (shared, builder) = (shared.clone(), thread::Builder::new());
            thread = Some(builder.name("tenon-control".into()).spawn(move || shared.run(poll))?);
        }
        let thread = Mutex::new(thread);
        Ok(Self { shared, waker, thread, forks: tenon_transport_core::net::forks() })
    }

    /// Waits for the links that this rank dials. The rest are up once every rank has done so.
    pub(crate) fn wait_for_links(&self, limit: Duration) -> Result<()> {
        let deadline = clock::now() + limit;
        let mut state = lock(&self.shared.state);
        while !state.protocol.is_linked()? {
            if let Some(resource_error) =
                state.sockets.as_mut().and_then(|s| s.resource_error.take())
            {
                return Err(resource_error);
            }
            let left = deadline.checked_duration_since(clock::now()).ok_or_else(|| {
                let message = "the control links did not come up; check the firewall and `ports`";
                Error::new(ErrorKind::Timeout, message)
            })?;
            clock::sleep(left, |span| drop(self.shared.progress.wait_timeout(state, span)));
            interrupt::check()?;
            state = lock(&self.shared.state);
        }
        Ok(())
    }

    /// Sends at most [`MAX_PAYLOAD`] bytes to one rank, in order, unless it is known to be gone.
    pub fn send(&self, to: usize, payload: &[u8]) {
        if fits(payload) {
            self.update(|state, now| state.protocol.send(to, payload.into(), now));
        }
    }

    /// Sends at most [`MAX_PAYLOAD`] bytes to every other live rank, once each, even if this rank
    /// or another dies straight after.
    pub fn flood(&self, payload: &[u8]) {
        if fits(payload) {
            self.update(|state, _| state.protocol.flood(payload.into()));
        }
    }

    /// Appends what has happened since the last call.
    pub fn take_events(&self, into: &mut Vec<Event>) {
        if !self.is_forked() {
            let mut state = lock(&self.shared.state);
            into.append(&mut state.protocol.events);
            state.notified = 0;
        }
    }

    /// Says goodbye on every link, then stops the thread and closes the sockets.
    pub fn leave(&self) {
        if self.is_forked() {
            return;
        }
        // The lock is held throughout, so that a second caller also returns only once the thread
        // has ended.
        let mut thread = lock(&self.thread);
        self.update(|state, now| {
            state.protocol.leave();
            state.stop_by.get_or_insert(now + GOODBYE_TIMEOUT);
        });
        // The thread itself gets here if `wake` drops the last owner; it then ends on its own.
        if let Some(thread) = thread.take().filter(|t| t.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }

    /// Changes the state and writes to the sockets, on the caller's thread.
    fn update(&self, change: impl FnOnce(&mut State, Instant)) {
        if self.is_forked() {
            return;
        }
        let mut guard = lock(&self.shared.state);
        let (state, now) = (&mut *guard, Instant::now());
        let due = state.protocol.due();
        change(state, now);
        if let Some(sockets) = &mut state.sockets {
            sockets.perform(&mut state.protocol, now);
        }
        let has_new_events = state.protocol.events.len() > state.notified;
        let plans_changed = state.protocol.due() < due || state.stop_by.is_some();
        drop(guard);
        match &self.waker {
            Some(waker) if has_new_events || plans_changed => drop(waker.wake()),
            None if has_new_events => (self.shared.wake)(),
            _ => {}
        }
    }

    fn is_forked(&self) -> bool {
        self.forks != tenon_transport_core::net::forks()
    }
}

impl std::fmt::Debug for Control {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Control").finish_non_exhaustive()
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.leave();
        // Only a forked child still has a handle here, to a thread that it does not have.
        mem::forget(self.thread.get_mut().map(Option::take));
    }
}

impl Shared {
    fn run(&self, mut poll: Poll) {
        let mut ready = Events::with_capacity(1024);
        let mut due = Some(Instant::now());
        while due.is_some() {
            let left = due.map(|due| due.saturating_duration_since(Instant::now()));
            let waited = net::wait_for(&mut poll, &mut ready, left);
            let mut state = lock(&self.state);
            due = match waited {
                Ok(()) => state.poll_once(&ready, Instant::now()),
                Err(error) => {
                    state.protocol.fence(Error::from(error).during("the control thread failed"));
                    None
                }
            };
            let queued = state.protocol.events.len();
            let has_new_events = queued > mem::replace(&mut state.notified, queued);
            drop(state);
            self.progress.notify_all();
            if has_new_events {
                (self.wake)();
            }
        }
        let sockets = lock(&self.state).sockets.take();
        sockets.into_iter().for_each(Sockets::close_all);
    }
}

impl State {
    /// Reads, then runs the timers. Returns when to come back, or `None` to stop.
    fn poll_once(&mut self, ready: &Events, now: Instant) -> Option<Instant> {
        let sockets = self.sockets.as_mut()?;
        for event in ready {
            sockets.ready(event.token(), &mut self.protocol, now);
        }
        let due = sockets.tick(&mut self.protocol, now);
        match self.stop_by {
            Some(stop_by) if now >= stop_by || self.protocol.has_left() => None,
            stop_by => Some(stop_by.map_or(due, |stop_by| stop_by.min(due))),
        }
    }
}

/// A larger payload is a bug in the caller, and would make the receiver give this rank up.
fn fits(payload: &[u8]) -> bool {
    let fits = payload.len() <= MAX_PAYLOAD;
    if !fits {
        tracing::error!("dropped a control message of {} bytes", payload.len());
    }
    fits
}
