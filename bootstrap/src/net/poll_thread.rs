//! A thread that serves the sockets of one poller until it is dropped.

use std::thread::{self, JoinHandle};
use std::{io, mem};

use mio::{Poll, Token, Waker};
use tenon_transport_core::net::forks;

/// Dropping it stops the thread, and waits for that.
pub(crate) struct PollThread {
    stop: Waker,
    thread: Option<JoinHandle<()>>,
    forks: u64,
}

impl PollThread {
    /// `serve` must return once `poll` reports `stop`.
    pub(crate) fn spawn(
        name: &str,
        poll: Poll,
        stop: Token,
        serve: Box<dyn FnOnce(Poll) + Send>,
    ) -> io::Result<Self> {
        let stop = Waker::new(poll.registry(), stop)?;
        let thread = thread::Builder::new().name(name.into()).spawn(move || serve(poll))?;
        Ok(Self { stop, thread: Some(thread), forks: forks() })
    }
}

impl Drop for PollThread {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.forks != forks() {
            // A forked child does not have the thread, and must not stop its parent's.
            mem::forget(thread);
        } else if let (Some(thread), Ok(())) = (thread, self.stop.wake()) {
            let _ = thread.join();
        }
    }
}
