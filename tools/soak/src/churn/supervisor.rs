//! Kills ranks at random, often while the job shrinks or grows, and starts replacements.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use rustix::process::Signal;

use crate::job::Job;
use crate::protocol::{Command, Report};
use crate::round::{Round, up_to};

/// Runs the round's waves of kills, and waits until the job is whole again and has exited.
pub(crate) fn kill_and_replace(round: &Round, job: &mut Job) -> Result<()> {
    let (rng, anchor) = (&mut Rng::with_seed(!round.seed), round.victim);
    // The process that has each number.
    let mut holders = Vec::from_iter(0..round.size);
    // A `grow` that had begun before a replacement started may admit it, with no further attempt.
    let is_step = |report: &&Report| match report {
        Report::Entered(epoch) => epoch.members.len() == round.size,
        report => matches!(report, Report::Growing),
    };
    let steps = |reports: &[Report]| reports.iter().filter(is_step).count();
    for _ in 0..rng.usize(1..=4) {
        let mut victims = Vec::from_iter((0..round.size).filter(|&rank| rank != anchor));
        rng.shuffle(&mut victims);
        victims.truncate(if rng.bool() { 1 } else { rng.usize(1..round.size) });
        for &rank in &victims {
            job.signal(holders[rank], Signal::KILL)?;
            sleep(up_to(rng, Duration::from_millis(20)));
        }
        job.await_exit(&Vec::from_iter(victims.iter().map(|&rank| holders[rank])))?;
        let before = steps(&job.histories[anchor].reports);
        for rank in victims {
            holders[rank] =
                job.spawn(rank, &[("TENON_JOIN", if rng.bool() { "on" } else { "off" })])?;
        }
        if rng.u8(..4) > 0 {
            job.await_reports(&[anchor], |reports| steps(reports) > before)?;
        }
        sleep(up_to(rng, Duration::from_millis(40)));
    }
    holders.iter().try_for_each(|&process| job.send(process, Command::Finish))?;
    job.await_exit(&holders)
}
