//! Starts and controls the ranks of one *round* of the soak test: one job, whose calls and fault
//! are drawn from a seed.
//!
//! Each rank is this same program, run with `--rank`. It reads [`Command`]s from its standard input
//! and writes [`Report`]s to its standard output, as JSON. Every wait for a report ends by the
//! round's deadline, and dropping the [`Job`] kills any process that is left.

use std::io::{BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{self, Child, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};

use crate::protocol::{Command, Report};
use crate::round::Round;

/// A round that takes longer than this has hung. Tenon's own timeout is much longer, so it cannot
/// end a hang and make the round look as if it had passed.
const LIMIT: Duration = Duration::from_secs(20);

/// What one rank has reported, and how it ended.
#[derive(Debug, Default)]
pub(crate) struct History {
    pub(crate) reports: Vec<Report>,
    pub(crate) exit: Option<ExitStatus>,
}

pub(crate) struct Job {
    seed: u64,
    store: SocketAddr,
    children: Vec<Child>,
    pub(crate) histories: Vec<History>,
    sender: Sender<(usize, Option<Report>)>,
    /// The reports of all ranks, each with the process's index. `None` means that the rank has closed
    /// its output, as it does when it exits.
    reports: Receiver<(usize, Option<Report>)>,
    deadline: Instant,
    /// Reserves the port on which rank 0 will serve the TCP store. While this socket is bound, the
    /// kernel picks that port for nobody else. It does not listen, so rank 0 can still bind there.
    _port: Socket,
}

impl Job {
    pub(crate) fn start(round: &Round) -> Result<Self> {
        let port = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        port.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        port.set_reuse_address(true)?;
        let store = port.local_addr()?.as_socket().context("the store has no IP address")?;
        let (sender, reports) = channel();
        let deadline = Instant::now() + LIMIT;
        let (children, histories, seed) = (vec![], vec![], round.seed);
        let mut job =
            Self { seed, store, children, histories, sender, reports, deadline, _port: port };
        (0..round.size).try_for_each(|rank| job.spawn(rank, &[]).map(drop))?;
        Ok(job)
    }

    /// Starts a process that plays `rank`, with more `variables`, and returns its index. The first
    /// processes' indices are their ranks.
    pub(crate) fn spawn(&mut self, rank: usize, variables: &[(&str, &str)]) -> Result<usize> {
        let mut child = process::Command::new(env::current_exe()?)
            .args([format!("--seed={}", self.seed), format!("--rank={rank}")])
            .env("TENON_STORE", format!("tcp://{}", self.store))
            .envs(variables.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, index) = (self.sender.clone(), self.children.len());
        thread::spawn(move || {
            let reports = serde_json::Deserializer::from_reader(output).into_iter();
            let mut reports = reports.map_while(Result::ok).map(Some).chain([None]);
            reports.try_for_each(|report| sender.send((index, report)))
        });
        self.children.push(child);
        self.histories.push(History::default());
        Ok(index)
    }

    pub(crate) fn send(&self, rank: usize, command: Command) -> Result<()> {
        if let Some(mut input) = self.children[rank].stdin.as_ref() {
            // The write fails if the rank has exited. That is no error here: `oracle` judges at the
            // end of the round whether each rank ended as it should.
            let _ = writeln!(input, "{}", serde_json::to_string(&command)?);
        }
        Ok(())
    }

    pub(crate) fn signal(&self, rank: usize, signal: Signal) -> Result<()> {
        // Once a child has been reaped, its id may be another process's.
        if self.histories[rank].exit.is_none() {
            kill_process(Pid::from_child(&self.children[rank]), signal)?;
        }
        Ok(())
    }

    /// Waits until each of `ranks` has made a report that `awaited` accepts, or has exited.
    pub(crate) fn await_report(
        &mut self,
        ranks: &[usize],
        awaited: impl Fn(&Report) -> bool,
    ) -> Result<()> {
        self.await_reports(ranks, |reports| reports.iter().any(&awaited))
    }

    /// Waits until `are_enough` accepts the reports of each of `ranks` that has not exited.
    pub(crate) fn await_reports(
        &mut self,
        ranks: &[usize],
        are_enough: impl Fn(&[Report]) -> bool,
    ) -> Result<()> {
        let is_pending =
            |history: &History| history.exit.is_none() && !are_enough(&history.reports);
        while let Some(late) = ranks.iter().find(|&&rank| is_pending(&self.histories[rank])) {
            match self.reports.recv_timeout(self.deadline.saturating_duration_since(Instant::now()))
            {
                Ok((rank, Some(Report::Violation(message)))) => bail!("rank {rank}: {message}"),
                Ok((rank, Some(report))) => self.histories[rank].reports.push(report),
                Ok((rank, None)) => self.histories[rank].exit = Some(self.children[rank].wait()?),
                Err(_) => bail!("a hang: still waiting for rank {late} after {LIMIT:?}"),
            }
        }
        Ok(())
    }

    pub(crate) fn await_exit(&mut self, ranks: &[usize]) -> Result<()> {
        self.await_report(ranks, |_| false)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.histories.iter().enumerate().try_for_each(|(rank, History { reports, exit })| {
            let exit = exit.map_or("running".into(), |status| status.to_string());
            write!(f, "\n  rank {rank} ({exit}): {reports:?}")
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
