//! Runs one round: starts its ranks, injects its fault, and sees them all out.

use std::thread::sleep;

use anyhow::{Result, anyhow};
use rustix::process::Signal;

use crate::job::Job;
use crate::round::{Fault, Resume, Round};
use crate::talk::{Order, Report};
use crate::verdict;

/// Returns how many results the survivors checked.
pub(crate) fn conduct(round: &Round) -> Result<u64> {
    let mut job = Job::start(round)?;
    let verdict = perform(round, &mut job).and_then(|()| verdict::judge(round, &job.stories));
    verdict.map_err(|error| anyhow!("{error:#}{job}"))
}

fn perform(round: &Round, job: &mut Job) -> Result<()> {
    let (all, survivors) = (Vec::from_iter(0..round.size), round.survivors());
    let victim = round.victim;
    let finish = |job: &Job| survivors.iter().try_for_each(|&rank| job.order(rank, Order::Finish));

    job.await_report(&all, |report| matches!(report, Report::Connected))?;
    sleep(round.moment);
    match round.fault {
        Fault::None => {}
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
                Resume::Failed => job.await_report(&survivors, |r| matches!(r, Report::Failed(_))),
                Resume::Shrunk => job.await_report(&survivors, |r| matches!(r, Report::Shrunk(_))),
                Resume::Exited => finish(job).and_then(|()| job.await_exit(&survivors)),
            }?;
            job.signal(victim, Signal::CONT)?;
        }
    }
    finish(job)?;
    job.await_exit(&all)
}
