//! Deciding when a job is over, stopping what is left of it, and saying how it went.
//!
//! Once a job has begun to stop, every wait for a rank has a deadline.

use std::process::ExitCode;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::event::Event;
use super::output::Relays;
use super::process::{Exit, Process};
use crate::stderr::report;

/// How long the other ranks get, after one fails, to notice and print their own errors.
const TIME_TO_REPORT: Duration = Duration::from_secs(2);
/// How long a rank of a failed job gets to exit after a signal.
const TIME_TO_STOP: Duration = Duration::from_secs(3);
/// How long a rank gets to exit after the user's signal. It may write a checkpoint first.
const TIME_TO_SAVE: Duration = Duration::from_secs(30);
/// How long processes that outlive their rank, such as a `tee`, get to finish writing.
const TIME_TO_FLUSH: Duration = Duration::from_secs(1);

/// Watches the ranks of one job until all have exited and their output has been copied.
pub(super) struct Supervisor {
    ranks: Vec<Process>,
    /// The ranks that have not exited.
    running: Vec<usize>,
    /// How ranks exited, in the order that the launcher noticed.
    exits: Vec<Exit>,
    relays: Relays,
    open_streams: usize,
    events: Receiver<Event>,
    keep_going: bool,
    /// The first signal that the launcher received.
    interruption: Option<Signal>,
    /// Whether the launcher has signalled the ranks, after which their exits are not reported.
    signalled: bool,
}

impl Supervisor {
    pub(super) fn new(
        ranks: Vec<Process>,
        relays: Relays,
        events: Receiver<Event>,
        keep_going: bool,
    ) -> Self {
        Self {
            running: (0..ranks.len()).collect(),
            ranks,
            exits: Vec::new(),
            open_streams: relays.streams(),
            relays,
            events,
            keep_going,
            interruption: None,
            signalled: false,
        }
    }

    pub(super) fn run(mut self) -> Result<ExitCode> {
        self.wait(None, |job| job.all_exited() || (!job.keep_going && job.failure().is_some()))?;
        if self.interruption.is_none() {
            self.wait(Some(TIME_TO_REPORT), Self::all_exited)?;
        }
        match self.interruption {
            Some(signal) => {
                self.stop(signal, TIME_TO_SAVE, "interrupted (again to kill); stopping")
            }
            None => self.stop(Signal::TERM, TIME_TO_STOP, "stopping"),
        }?;
        self.stop(Signal::KILL, TIME_TO_STOP, "killing")?;

        self.wait(Some(TIME_TO_FLUSH), Self::all_copied)?;
        self.relays.cut_off();
        self.ranks.iter().for_each(|rank| rank.signal(Signal::KILL));
        // Only the output already in the pipes is left. There is no deadline for copying it, since
        // the reader may be a pager.
        self.wait(None, Self::all_copied)?;

        let interruption = self.interruption.map(|signal| Exit::Killed(signal.as_raw()));
        Ok(interruption.or(self.failure()).unwrap_or(Exit::SUCCESS).status().into())
    }

    fn all_exited(&self) -> bool {
        self.running.is_empty()
    }

    fn all_copied(&self) -> bool {
        self.open_streams == 0
    }

    /// The first exit that fails the job. With `keep_going`, a rank that a signal killed does not
    /// count, unless every rank so far was killed.
    fn failure(&self) -> Option<Exit> {
        let killed = |exit: &Exit| matches!(exit, Exit::Killed(_));
        let losses_forgiven = self.keep_going && !self.exits.iter().all(killed);
        let fails = |exit: &Exit| *exit != Exit::SUCCESS && !(losses_forgiven && killed(exit));
        self.exits.iter().copied().find(fails)
    }

    /// Sends `signal` to every rank, tells the user `action`, and waits up to `timeout` for them.
    fn stop(&mut self, signal: Signal, timeout: Duration, action: &str) -> Result<()> {
        if self.all_exited() {
            return Ok(());
        }
        self.signalled = true;
        self.ranks.iter().for_each(|rank| rank.signal(signal));
        let running: Vec<_> = self.running.iter().map(usize::to_string).collect();
        let noun = if running.len() == 1 { "rank" } else { "ranks" };
        report(format_args!("{action} {noun} {}", running.join(", ")));
        self.wait(Some(timeout), Self::all_exited)
    }

    /// Handles events until `done` holds, `timeout` runs out, or the launcher is interrupted.
    fn wait(&mut self, timeout: Option<Duration>, done: impl Fn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while !done(self) {
            let event = match timeout {
                Some(limit) => self.events.recv_timeout(limit.saturating_sub(start.elapsed())).ok(),
                None => self.events.recv().ok(),
            };
            match event {
                Some(Event::ChildChanged) => self.collect_exits()?,
                Some(Event::StreamClosed) => self.open_streams -= 1,
                Some(Event::Interrupted(signal)) => {
                    self.interruption.get_or_insert(signal);
                    break;
                }
                None => break,
            }
        }
        Ok(())
    }

    fn collect_exits(&mut self) -> Result<()> {
        for rank in std::mem::take(&mut self.running) {
            let process = &self.ranks[rank];
            match process.peek_exit().with_context(|| format!("cannot wait for rank {rank}"))? {
                None => self.running.push(rank),
                Some(exit) => {
                    if exit != Exit::SUCCESS && !self.signalled {
                        report(format_args!("rank {rank} (pid {}) {exit}", process.id()));
                    }
                    self.exits.push(exit);
                }
            }
        }
        Ok(())
    }
}
