//! Starts the process of one rank, at the beginning or as a replacement.

use std::io;
use std::process::{Command, Stdio};
use std::sync::mpsc::Sender;

use anyhow::{Context, Result};

use super::Job;
use super::environment::Environment;
use super::event::Event;
use super::layout::Place;
use super::output::Relays;
use super::process::Process;
use super::restarts::Restarts;

pub(super) struct Starter<'a> {
    pub(super) job: &'a Job,
    pub(super) relays: Relays,
    pub(super) restarts: Option<Restarts>,
    environment: Environment,
    places: Vec<Place>,
}

impl<'a> Starter<'a> {
    pub(super) fn new(job: &'a Job, events: &Sender<Event>) -> Result<Self> {
        let restarts = |limit| Restarts::new(limit, job.layout.size(), events.clone());
        Ok(Self {
            job,
            relays: Relays::new(events.clone()).context("cannot create a pipe")?,
            restarts: job.restarts.map(restarts).transpose()?,
            environment: Environment::new(&job.layout)?,
            places: job.layout.places().collect(),
        })
    }

    pub(super) fn start(&mut self, rank: usize) -> Result<Process> {
        let mut command = Command::new(&self.job.program);
        command.args(&self.job.args).stdin(Stdio::null());
        self.environment.apply(&mut command, self.places[rank]);
        if let Some(restarts) = &self.restarts {
            restarts.apply(&mut command, rank);
        }
        if !(self.job.plain_rank_0 && rank == 0) {
            self.relays.attach(&mut command, rank, self.places.len()).with_context(|| {
                format!("cannot capture the output of rank {rank}; try fewer ranks")
            })?;
        }
        Process::spawn(command).map_err(|error| self.cannot_start(&error))
    }

    fn cannot_start(&self, error: &io::Error) -> anyhow::Error {
        let remedy = match error.kind() {
            io::ErrorKind::NotFound => "; give its path, or the name of a program on PATH",
            io::ErrorKind::PermissionDenied => "; make it executable, or name its interpreter",
            _ => "",
        };
        anyhow::anyhow!("cannot start {:?}: {error}{remedy}", self.job.program)
    }
}
