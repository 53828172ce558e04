//! Random collectives on real processes, under random faults.
//!
//! A `round` is drawn from one seed. The `conductor` starts a `job` of copies of this program, each
//! of which plays a `rank`, and injects the fault. Ranks check their own results and `resources`,
//! and the `verdict` checks what they reported against the fault.

mod call;
mod conductor;
mod job;
mod kind;
mod rank;
mod resources;
mod round;
mod talk;
mod verdict;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::round::Round;

/// No round is begun once this many have failed, since each hang takes long to show.
const ENOUGH_FAILURES: u64 = 5;

/// Runs seeded random collectives on real processes, with random kills, stops and delays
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
    /// Play this rank in the round of `seed`
    #[arg(long, hide = true, requires = "seed")]
    rank: Option<usize>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    match args.rank {
        Some(rank) => rank::play(&Round::draw(seed), rank),
        None => soak(&args, seed),
    }
}

fn soak(args: &Args, first_seed: u64) -> Result<()> {
    println!("{} rounds from seed {first_seed}", args.rounds);
    let start = Instant::now();
    let [begun, failed, calls] = [0; 3].map(AtomicU64::new);
    let passed = Mutex::new(BTreeMap::<_, u64>::new());
    let work = || {
        while failed.load(Relaxed) < ENOUGH_FAILURES
            && let index = begun.fetch_add(1, Relaxed)
            && index < args.rounds
        {
            let round = Round::draw(first_seed.wrapping_add(index));
            match conductor::conduct(&round) {
                Ok(checked) => {
                    calls.fetch_add(checked, Relaxed);
                    *passed.lock().unwrap().entry(round.fault.name()).or_default() += 1;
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

    for (fault, rounds) in passed.into_inner()? {
        println!("{rounds:6} passed with {fault}");
    }
    println!("survivors checked {} results in {:.0?}", calls.into_inner(), start.elapsed());
    let failed = failed.into_inner();
    ensure!(failed == 0, "{failed} rounds failed");
    Ok(())
}
