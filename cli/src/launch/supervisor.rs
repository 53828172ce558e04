//! Deciding when a job is over, stopping what is left of it, and saying how it went.
//!
//! Once a job has begun to stop, every wait for a rank has a deadline.

use std::process::ExitCode;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::Event;
use super::output::Relays;
use super::process::{Ending, Process};
use crate::report;

/// For the other ranks to notice a failure and say what it meant to them.
const TIME_TO_REPORT: Duration = Duration::from_secs(2);
/// For a rank of a failed job to obey a signal.
const TIME_TO_STOP: Duration = Duration::from_secs(3);
/// For a rank to obey the user's signal, perhaps by writing a checkpoint first.
const TIME_TO_SAVE: Duration = Duration::from_secs(30);
/// For processes that outlive their rank, such as a `tee`, to finish writing.
const TIME_TO_FLUSH: Duration = Duration::from_secs(1);

pub(super) struct Supervisor {
    ranks: Vec<Process>,
    running: Vec<usize>,
    /// How ranks ended, in the order that they were seen to.
    endings: Vec<Ending>,
    relays: Relays,
    open_streams: usize,
    events: Receiver<Event>,
    keep_going: bool,
    /// The first signal that the launcher received.
    interruption: Option<Signal>,
    /// Whether the launcher has signalled the ranks, after which their deaths are no news.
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
            endings: Vec::new(),
            open_streams: relays.streams(),
            relays,
            events,
            keep_going,
            interruption: None,
            signalled: false,
        }
    }

    pub(super) fn run(mut self) -> Result<ExitCode> {
        self.wait(None, |job| job.all_ended() || (!job.keep_going && job.failure().is_some()))?;
        if self.interruption.is_none() {
            self.wait(Some(TIME_TO_REPORT), Self::all_ended)?;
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
        // What remains is bounded, and goes at the pace of its reader, who may be using a pager.
        self.wait(None, Self::all_copied)?;

        let interruption = self.interruption.map(|signal| Ending::Killed(signal.as_raw()));
        Ok(interruption.or(self.failure()).unwrap_or(Ending::SUCCESS).status().into())
    }

    fn all_ended(&self) -> bool {
        self.running.is_empty()
    }

    fn all_copied(&self) -> bool {
        self.open_streams == 0
    }

    /// The first ending that fails the job. An elastic job may lose ranks to signals, but not all.
    fn failure(&self) -> Option<Ending> {
        let killed = |ending: &Ending| matches!(ending, Ending::Killed(_));
        let losses_forgiven = self.keep_going && !self.endings.iter().all(killed);
        let fails =
            |ending: &Ending| *ending != Ending::SUCCESS && !(losses_forgiven && killed(ending));
        self.endings.iter().copied().find(fails)
    }

    fn stop(&mut self, signal: Signal, patience: Duration, action: &str) -> Result<()> {
        if self.all_ended() {
            return Ok(());
        }
        self.signalled = true;
        self.ranks.iter().for_each(|rank| rank.signal(signal));
        let running: Vec<_> = self.running.iter().map(usize::to_string).collect();
        let noun = if running.len() == 1 { "rank" } else { "ranks" };
        report(format_args!("{action} {noun} {}", running.join(", ")));
        self.wait(Some(patience), Self::all_ended)
    }

    /// Handles events until `done` holds, `patience` runs out, or the launcher is interrupted.
    fn wait(&mut self, patience: Option<Duration>, done: impl Fn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while !done(self) {
            let event = match patience {
                Some(limit) => self.events.recv_timeout(limit.saturating_sub(start.elapsed())).ok(),
                None => self.events.recv().ok(),
            };
            match event {
                Some(Event::ChildChanged) => self.collect_endings()?,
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

    fn collect_endings(&mut self) -> Result<()> {
        for rank in std::mem::take(&mut self.running) {
            let process = &self.ranks[rank];
            match process.ending().with_context(|| format!("cannot wait for rank {rank}"))? {
                None => self.running.push(rank),
                Some(ending) => {
                    if ending != Ending::SUCCESS && !self.signalled {
                        report(format_args!("rank {rank} (pid {}) {ending}", process.id()));
                    }
                    self.endings.push(ending);
                }
            }
        }
        Ok(())
    }
}
