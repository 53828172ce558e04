//! Processes that no launcher names come to a store whose job has already formed.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;
use std::{process, thread};

use tenon::{Config, Group, Op};

use crate::common::processes::{Job, as_unconnected_rank, await_release, report};
use crate::restart::unused_addresses;

/// In a rank's process, takes one step each time that it is released, and does not return.
pub(crate) fn play_rank() {
    let Some((config, steps)) = as_unconnected_rank() else { return };
    let mut worlds = Vec::new();
    for step in steps.split_whitespace() {
        await_release();
        let mut connect = |config: Config| {
            worlds.push(tenon::connect(config)?);
            count(worlds.last_mut().unwrap())
        };
        let outcome = match step {
            "connect" => connect(config.clone()),
            "swap" => connect(config.clone().rank(1 - config.settings().unwrap().rank())),
            _ => count(&mut worlds[0]),
        };
        report(outcome.unwrap_or_else(|error| format!("{:?}: {error}", error.kind())));
    }
    await_release();
    drop(worlds);
    process::exit(0);
}

fn count(world: &mut Group) -> tenon::Result<String> {
    let mut count = [1_u32];
    world.all_reduce(&mut count, Op::Sum)?;
    Ok(count[0].to_string())
}

fn step(job: &mut Job) {
    (0..2).for_each(|rank| job.release(rank));
    (0..2).for_each(|rank| assert_eq!(job.line(rank), "2"));
}

pub(crate) fn check_reused_ports() {
    let [ours, theirs] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [reused, fresh] = [(); 2].map(|()| [(); 2].map(|()| unused_addresses()));
    let start = |folder: &Path, addresses: &[(Ipv4Addr, RangeInclusive<u16>)]| {
        let mut job = Job::start(2, "connect", |rank| {
            let (folder, (ip, ports)) = (folder.display(), &addresses[rank]);
            format!("store=file://{folder} interface={ip} ports={}-{}", ports.start(), ports.end())
        });
        step(&mut job);
        job
    };
    // Ranks take the lowest free ports, so the second job listens where the first did.
    drop(start(ours.path(), &reused));
    let _other = start(theirs.path(), &reused);
    start(ours.path(), &fresh);
}

pub(crate) fn check(url: &str) {
    let start = |steps, more: &str| {
        Job::start(2, steps, |_| format!("store={url} interface=127.0.0.1 {more}"))
    };
    let mut running = start("connect count swap", "");
    step(&mut running);

    // Rank 0 goes first, so that rank 1 shows that it left the store as it was.
    let mut late = start("connect", "");
    for rank in 0..2 {
        late.release(rank);
        let (error, taken) = (late.line(rank), format!("the number {rank} is taken"));
        assert!(error.starts_with("Rendezvous: another job holds the store"), "{error}");
        assert!(error.contains(&taken), "{error}");
    }
    step(&mut running);
    // Its own processes may connect again while their first world lasts, under any number.
    step(&mut running);
    step(&mut start("connect", "job=another"));
    drop(running);

    // A script runs two programs in turn on each rank, and rank 1 is the first to move on.
    let (mut first, mut second) = (start("connect", ""), start("connect", ""));
    step(&mut first);
    first.release(1);
    first.expect_success([1]);
    second.release(1);
    // Time enough for it to ask the first job's rank 0 about its number.
    thread::sleep(Duration::from_secs(1));
    first.release(0);
    first.expect_success([0]);
    second.release(0);
    (0..2).for_each(|rank| assert_eq!(second.line(rank), "2"));
}
