//! A thread that repeats a step at intervals.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tenon_transport_core::Result;
use tenon_transport_core::net::forks;

/// Runs until its step returns `false`, or until it is dropped.
pub(super) struct Periodic {
    /// Dropping the sender stops the thread.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
    forks: u64,
}

impl Periodic {
    pub(super) fn start(
        name: &str,
        period: Duration,
        mut step: impl FnMut() -> bool + Send + 'static,
    ) -> Result<Self> {
        let (running, stopped) = channel();
        let repeat = move || {
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) && step() {}
        };
        let thread = thread::Builder::new().name(name.into()).spawn(repeat)?;
        Ok(Self { thread: Some((running, thread)), forks: forks() })
    }
}

impl Drop for Periodic {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.thread.take() {
            drop(running);
            // A forked child has no thread to wait for.
            if self.forks == forks() {
                let _ = thread.join();
            }
        }
    }
}
