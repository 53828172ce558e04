//! Runs one round: starts its ranks, injects its fault, and sees them all out.

use std::thread::sleep;

use anyhow::{Context, Result, anyhow};
use rustix::process::Signal;

use crate::job::Job;
use crate::network::{Network, Treatment};
use crate::round::{Fault, HEARTBEAT, Resume, Round};
use crate::talk::{Order, Report, Tally};
use crate::verdict;

/// Returns what the ranks that finished had checked.
pub(crate) fn conduct(round: &Round) -> Result<Tally> {
    if round.needs_a_network() {
        Network::isolated(|network| conduct_on(Some(network), round))
    } else {
        conduct_on(None, round)
    }
}

fn conduct_on(network: Option<&Network>, round: &Round) -> Result<Tally> {
    let mut job = Job::start(round)?;
    let verdict =
        perform(network, round, &mut job).and_then(|()| verdict::judge(round, &job.stories));
    verdict.map_err(|error| anyhow!("{error:#}{job}"))
}

fn perform(network: Option<&Network>, round: &Round, job: &mut Job) -> Result<()> {
    let (all, survivors) = (Vec::from_iter(0..round.size), round.survivors());
    let victim = round.victim;
    let network = || network.context("the round has no network of its own");
    let finish = |job: &Job| survivors.iter().try_for_each(|&rank| job.order(rank, Order::Finish));

    job.await_report(&all, |report| matches!(report, Report::Connected))?;
    let connection = round.broken_pair().map(|_| network()?.busiest()).transpose()?;
    if let Some(megabits) = round.megabits {
        network()?.throttle(megabits)?;
    }
    all.iter().try_for_each(|&rank| job.order(rank, Order::Begin))?;
    sleep(round.moment);
    match round.fault {
        Fault::None | Fault::Exit { .. } => {}
        Fault::Delay(time) => job.order(victim, Order::Compute(time))?,
        Fault::Abort => job.order(victim, Order::Abort)?,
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
            network()?.filter(connection, Treatment::Reset)?;
            return job.await_exit(&all);
        }
        Fault::BlackHole { .. } => {
            network()?.filter(connection, Treatment::Drop)?;
            return job.await_exit(&all);
        }
        Fault::ResetAll(time) => {
            network()?.filter(None, Treatment::Reset)?;
            let Some(time) = time else { return job.await_exit(&all) };
            sleep(time);
            network()?.heal()?;
        }
    }
    finish(job)?;
    job.await_exit(&all)
}
