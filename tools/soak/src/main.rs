//! A soak test: random collectives on real processes, under random faults.
//!
//! The test is a series of rounds, and one seed determines all that a `round` does. For each, the
//! `supervisor` starts a `job` of copies of this program, which act as the `rank`s, and injects a
//! fault, if need be on a `network` of the round's own. The ranks check their own results and
//! `resources`, and report what happens to them over a small `protocol`. The `oracle` then decides
//! whether those reports are what Tenon promises under that fault. Rounds of `churn`, in which the job
//! also grows, have a supervisor, a rank and an oracle of their own.

mod call;
mod churn;
mod dropped_requests;
mod final_messages;
mod job;
mod kind;
mod messages;
mod network;
mod oracle;
mod protocol;
mod rank;
mod resources;
mod round;
mod supervisor;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::protocol::Counts;
use crate::round::Round;

/// No round is begun once this many have failed, since each hang takes long to show.
const ENOUGH_FAILURES: u64 = 5;

/// Runs seeded random collectives on real processes, under random faults of ranks and the network
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Args {
    /// How many rounds to run
    #[arg(long, default_value = "1000")]
    rounds: u64,
    /// The seed of the first round; each further round takes the next [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How many rounds to run at once
    #[arg(long, default_value = "4")]
    jobs: NonZeroUsize,
    /// Skip the rounds that need a network namespace, iproute2 and nftables
    #[arg(long)]
    no_network_faults: bool,
    /// Act as this rank in the round of `seed`
    #[arg(long, hide = true, requires = "seed")]
    rank: Option<usize>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    match args.rank {
        Some(rank) => rank::run(&Round::draw(seed), rank),
        None => soak(&args, seed),
    }
}

fn soak(args: &Args, first_seed: u64) -> Result<()> {
    if !args.no_network_faults {
        network::prepare().context(
            "network faults need iproute2, nftables, and either root or user namespaces; \
             `--no-network-faults` skips their rounds",
        )?;
    }
    println!("{} rounds from seed {first_seed}", args.rounds);
    let start = Instant::now();
    let [begun, failed, skipped] = [0; 3].map(AtomicU64::new);
    let passed = Mutex::new(BTreeMap::<_, (u64, u64)>::new());
    let total = Mutex::new(Counts::default());
    let work = || {
        while failed.load(Relaxed) < ENOUGH_FAILURES
            && let index = begun.fetch_add(1, Relaxed)
            && index < args.rounds
        {
            let round = Round::draw(first_seed.wrapping_add(index));
            if args.no_network_faults && round.needs_a_network() {
                skipped.fetch_add(1, Relaxed);
                continue;
            }
            match supervisor::run(&round) {
                Ok(counts) => {
                    *total.lock().unwrap() += counts;
                    let mut passed = passed.lock().unwrap();
                    let (rounds, slow) = passed.entry(round.fault.name()).or_default();
                    *rounds += 1;
                    *slow += u64::from(round.megabits.is_some());
                }
                Err(error) => {
                    failed.fetch_add(1, Relaxed);
                    let replay = format!("cargo xtask soak --rounds 1 --seed {}", round.seed);
                    eprintln!("\n{round:?}\n{error:#}\nreplay its draws with `{replay}`");
                }
            }
        }
    };
    thread::scope(|scope| (0..args.jobs.get()).for_each(|_| drop(scope.spawn(work))));

    for (fault, (rounds, slow)) in passed.into_inner()? {
        println!("{rounds:6} passed with {fault}, {slow} of them on a slow link");
    }
    if let skipped @ 1.. = skipped.into_inner() {
        println!("{skipped:6} were SKIPPED, since they need a network namespace");
    }
    let Counts { results, dropped_requests, grows, broken_grows } = total.into_inner()?;
    let time = start.elapsed();
    println!(
        "survivors checked {results} results and dropped {dropped_requests} requests in {time:.0?}"
    );
    println!("jobs grew {grows} times, and a death broke off {broken_grows} more attempts");
    let failed = failed.into_inner();
    ensure!(failed == 0, "{failed} rounds failed");
    Ok(())
}
