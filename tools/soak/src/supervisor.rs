//! Runs one round: starts its ranks, injects its fault, waits for every rank to exit, and has
//! the oracle check their reports.

use std::thread::sleep;

use anyhow::{Context, Result, anyhow};
use rustix::process::Signal;

use crate::job::Job;
use crate::network::{FirewallAction, Network};
use crate::protocol::{Command, Counts, Report};
use crate::round::{Fault, HEARTBEAT, Resume, Round};
use crate::{churn, oracle};

/// Runs `round`, and returns how much the ranks that finished it had checked.
pub(crate) fn run(round: &Round) -> Result<Counts> {
    if round.needs_a_network() {
        Network::isolated(|network| run_on(Some(network), round))
    } else {
        run_on(None, round)
    }
}

fn run_on(network: Option<&Network>, round: &Round) -> Result<Counts> {
    let mut job = Job::start(round)?;
    let outcome = inject_fault(network, round, &mut job).and_then(|()| match round.fault {
        Fault::Churn => churn::judge(round, &job.histories),
        _ => oracle::judge(round, &job.histories),
    });
    outcome.map_err(|error| anyhow!("{error:#}{job}"))
}

/// Lets the ranks begin, injects the fault, and waits until they have all exited.
fn inject_fault(network: Option<&Network>, round: &Round, job: &mut Job) -> Result<()> {
    let (all, survivors) = (Vec::from_iter(0..round.size), round.survivors());
    let victim = round.victim;
    let network = || network.context("the round has no network of its own");
    let finish = |job: &Job| survivors.iter().try_for_each(|&rank| job.send(rank, Command::Finish));

    job.await_report(&all, |report| matches!(report, Report::Connected))?;
    let connection = round.broken_pair().map(|_| network()?.busiest()).transpose()?;
    if let Some(megabits) = round.megabits {
        network()?.throttle(megabits)?;
    }
    all.iter().try_for_each(|&rank| job.send(rank, Command::Begin))?;
    sleep(round.fault_delay);
    match round.fault {
        Fault::None | Fault::Exit { .. } => {}
        Fault::Churn => return churn::kill_and_replace(round, job),
        Fault::Delay(time) => job.send(victim, Command::Compute(time))?,
        Fault::Abort => job.send(victim, Command::Abort)?,
        Fault::Kill => job.signal(victim, Signal::KILL)?,
        Fault::TwoKills { second, gap } => {
            job.signal(victim, Signal::KILL)?;
            sleep(gap);
            job.signal(second, Signal::KILL)?;
        }
        Fault::BriefStop(time) => {
            job.signal(victim, Signal::STOP)?;
            sleep(time);
            job.signal(victim, Signal::CONT)?;
        }
        Fault::LongStop(resume) => {
            job.signal(victim, Signal::STOP)?;
            match resume {
                Resume::Failed => job.await_report(&survivors, |r| matches!(r, Report::Failed(..))),
                Resume::Shrunk => job.await_report(&survivors, |r| matches!(r, Report::Shrunk(_))),
                Resume::Exited => finish(job).and_then(|()| job.await_exit(&survivors)),
            }?;
            job.signal(victim, Signal::CONT)?;
        }
        Fault::Suspension(time) => {
            all.iter().try_for_each(|&rank| job.signal(rank, Signal::STOP))?;
            sleep(time);
            // The victim resumes last, so that the others' calls cannot complete at once.
            let mut others = all.iter().filter(|&&rank| rank != victim);
            others.try_for_each(|&rank| job.signal(rank, Signal::CONT))?;
            sleep(HEARTBEAT / 10);
            job.signal(victim, Signal::CONT)?;
        }
        // No rank is told to finish, so their calls go on until one needs what is broken.
        Fault::Reset { .. } => {
            network()?.filter(connection, FirewallAction::Reset)?;
            return job.await_exit(&all);
        }
        Fault::BlackHole { .. } => {
            network()?.filter(connection, FirewallAction::Drop)?;
            return job.await_exit(&all);
        }
        Fault::ResetAll(time) => {
            network()?.filter(None, FirewallAction::Reset)?;
            let Some(time) = time else { return job.await_exit(&all) };
            sleep(time);
            network()?.heal()?;
        }
    }
    finish(job)?;
    job.await_exit(&all)
}
