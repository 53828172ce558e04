//! Starting the ranks of a job on this host, and supervising them until they have all exited.
//!
//! The calling thread starts the ranks and supervises them. Other threads only copy output and
//! wait for signals, and tell it what happened through one queue of [`Event`](event::Event)s.

mod environment;
mod event;
mod layout;
mod output;
mod process;
mod supervisor;

use std::ffi::OsString;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::{env, io};

use anyhow::{Context, Result};

use self::environment::Environment;
pub(crate) use self::layout::{Layout, Nodes};
use self::output::Relays;
use self::process::Process;
use self::supervisor::Supervisor;

/// A program to run once for each rank.
pub(crate) struct Job {
    pub(crate) program: OsString,
    pub(crate) args: Vec<OsString>,
    pub(crate) layout: Layout,
    /// Whether the other ranks carry on when one fails.
    pub(crate) keep_going: bool,
    /// Whether rank 0 inherits standard output and error, so that a terminal stays a terminal.
    pub(crate) plain_rank_0: bool,
}

impl Job {
    /// A job of copies of this executable, whose rank 0 prints the results with no prefix.
    pub(crate) fn of_this_program(layout: Layout, args: Vec<OsString>) -> Result<Self> {
        let program = env::current_exe().context("cannot find this program's own file")?.into();
        Ok(Self { program, args, layout, keep_going: false, plain_rank_0: true })
    }

    /// Runs the job, and returns the status to exit with. No rank outlives the call.
    ///
    /// This takes over SIGINT and SIGTERM for good, so it should be the last thing a command does.
    pub(crate) fn run(&self) -> Result<ExitCode> {
        let (sender, events) = mpsc::channel();
        event::watch_signals(sender.clone()).context("cannot handle signals")?;
        let mut relays = Relays::new(sender).context("cannot create a pipe")?;
        let environment = Environment::new(&self.layout)?;

        let mut ranks = Vec::new();
        for place in self.layout.places() {
            let mut command = Command::new(&self.program);
            command.args(&self.args).stdin(Stdio::null());
            environment.apply(&mut command, place);
            if !(self.plain_rank_0 && place.rank == 0) {
                relays.attach(&mut command, place.rank, self.layout.size()).with_context(|| {
                    format!("cannot capture the output of rank {}; try fewer ranks", place.rank)
                })?;
            }
            ranks.push(Process::spawn(command).map_err(|error| self.cannot_start(error))?);
        }
        Supervisor::new(ranks, relays, events, self.keep_going).run()
    }

    fn cannot_start(&self, error: io::Error) -> anyhow::Error {
        let remedy = match error.kind() {
            io::ErrorKind::NotFound => "; give its path, or the name of a program on PATH",
            io::ErrorKind::PermissionDenied => "; make it executable, or name its interpreter",
            _ => "",
        };
        anyhow::anyhow!("cannot start {:?}: {error}{remedy}", self.program)
    }
}
