//! `cargo xtask compare` and `cargo xtask cliffs`: the benchmarks behind `docs/performance.md`.
//!
//! | Word | Meaning here |
//! |---|---|
//! | Peer | Another library that does the same work, such as Open MPI or Gloo. Not another rank |
//! | Job | The work to time, such as an allreduce between two ranks over `tcp` |
//! | Case | One table of results: a job, its sizes, its peers and the speed-up to reach |
//! | Round | One run of Tenon and then of each peer, at a case's sizes |
//! | Cliff | A jump or a drop in Tenon's time between two sizes that are close together |
//! | Sweep | One run of Tenon alone at many such sizes, to find cliffs |
//!
//! | Step | Modules |
//! |---|---|
//! | What to measure | `case` and `job`; `metric` for figures other than time, such as GFLOP/s |
//! | Getting the peers ready | `peer_programs`, `pytorch` and `zentorch` |
//! | Running it | `tenon` and `peer`, which both return `timings` |
//! | Judging it | `results` compares Tenon with the peers, `verdict` with the targets, and `sweep` looks for cliffs |
//! | Publishing it | `page` edits the document, `plot` draws, and `machine` describes the host |
//!
//! This file runs Tenon and its peers in turn, round after round, so that a drift in the machine's
//! speed affects all of them alike.

mod case;
pub(crate) mod cliffs;
mod job;
mod machine;
mod metric;
mod page;
mod peer;
pub(crate) mod peer_programs;
mod plot;
mod pytorch;
mod results;
mod statistics;
mod sweep;
mod tenon;
mod timings;
mod verdict;
mod zentorch;

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};

use self::case::{CASES, Case};
use self::job::{Job, Size};
use self::page::Page;
use self::peer::Peer;
use self::peer_programs::PeerPrograms;
use self::pytorch::PyTorch;
use self::results::{Results, Rounds};
use self::sweep::Sweep;
use self::tenon::Tenon;
use self::timings::Timings;
use crate::venv::Torch;

/// A peer that is this many times slower than the fastest in the first round is not run again at
/// that size, since noise cannot explain such a gap.
const FAR_BEHIND: f64 = 5.0;
/// How many times a case's sweep is run, unless `--rounds` is lower. The median time counts.
const SWEEPS: usize = 3;

/// Measures Tenon against Open MPI, Gloo, PyTorch, DeepSpeed, zentorch and transformers, installing them if need be
#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many times to run Tenon and the peers in turn. The expert layer and Granite stop at 3
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,

    /// Run only the cases whose names contain one of these, such as shm-2 or gemm,granite
    #[arg(long, value_name = "TEXT,...")]
    only: Option<String>,

    /// Leave docs/performance.md and its plots as they are
    #[arg(long)]
    no_write: bool,

    #[command(flatten)]
    torch: Torch,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let cases = select(args.only.as_deref().unwrap_or_default())?;
    let peers = || cases.iter().flat_map(|case| case.peers);
    let programs = PeerPrograms::prepare(peers().any(|peer| matches!(peer, Peer::Zentorch(_))))?;
    let mut tenon = Tenon::build()?;
    if cases.iter().any(|case| case.job.is_in_python()) {
        let with_deepspeed = peers().any(|&peer| peer == Peer::DeepSpeed);
        let with_granite = cases.iter().any(|case| matches!(case.job, Job::Granite(_)));
        tenon = tenon.with_pytorch(PyTorch::prepare(&args.torch, with_deepspeed, with_granite)?);
    }

    let mut summaries = Vec::new();
    for case in cases {
        let rounds = args.rounds.get().min(case.job.most_rounds());
        let results = measure(case, rounds, &programs, &tenon)?;
        let (name, mut report, mut summary) =
            (case.job.name(), results.report(), results.summary());
        if !case.sweep.is_empty() {
            eprintln!("{name}: looking for cliffs");
            let sweep = Sweep::run(&tenon, case.job.for_sweep(), case.sweep, rounds.min(SWEEPS))?;
            report += &format!("\n{}", sweep.report()?);
            summary += &format!(". {}", sweep.summary()?);
        }
        report += &format!("\nMeasured on {}.\n", describe(case.job, &programs, &tenon)?);
        println!("{name}\n\n{report}");
        summaries.push(format!("{name}: {summary}"));
        if !args.no_write {
            let mut page = Page::open()?;
            if matches!(case.job, Job::Collective(..)) && case.sizes.len() > 1 {
                let plot = Page::save_plot(&name, &plot::draw(&results)?)?;
                report += &format!("\n![Time against size]({plot})\n");
            }
            page.replace(&name, &report)?;
            page.save()?;
        }
    }
    println!("{}", summaries.join("\n"));
    Ok(())
}

/// The hardware, and the versions of the peers that `job` has.
fn describe(job: Job, programs: &PeerPrograms, tenon: &Tenon) -> Result<String> {
    Ok(match (job, programs.zentorch()) {
        _ if job.is_in_python() => {
            format!("{}; {}", machine::describe(), tenon.pytorch()?.description)
        }
        (Job::GroupedGemm(_) | Job::Layer(_), Ok(zentorch)) => {
            format!("{}, {}", programs.describe(), zentorch.description)
        }
        _ => programs.describe(),
    })
}

fn select(text: &str) -> Result<Vec<&'static Case>> {
    let is_chosen = |case: &&Case| text.split(',').any(|part| case.job.name().contains(part));
    let cases: Vec<_> = CASES.iter().filter(is_chosen).collect();
    let names: Vec<_> = CASES.iter().map(|case| case.job.name()).collect();
    ensure!(!cases.is_empty(), "no case's name contains {text:?}; they are {}", names.join(", "));
    Ok(cases)
}

/// Runs Tenon and then each peer of `case`, `rounds` times over. After the first round, a peer is
/// no longer run at the sizes where it hung or was [far behind](FAR_BEHIND). Nor is one that
/// has proved unusable.
fn measure<'a>(
    case: &'a Case,
    rounds: usize,
    programs: &PeerPrograms,
    tenon: &Tenon,
) -> Result<Results<'a>> {
    let mut results = Results::new(case);
    let runnable = |peer: Peer| case.sizes.iter().copied().filter(move |&size| peer.can_run(size));
    let mut sizes_by_peer: Vec<Vec<Size>> =
        results.peers.iter().map(|(peer, _)| runnable(*peer).collect()).collect();

    for round in 0..rounds {
        eprintln!("{}: round {} of {rounds}", case.job.name(), round + 1);
        results.record(tenon.bench(case.job, case.sizes)?)?;
        for (index, variant) in case.variants.iter().enumerate() {
            let rows = tenon.bench_with(case.job, variant.weights, case.sizes)?;
            results.record_variant(index, &rows);
        }

        for (index, sizes_left) in sizes_by_peer.iter_mut().enumerate() {
            let (peer, runs) = &mut results.peers[index];
            if sizes_left.is_empty() {
                runs.0.push(Timings::new());
                continue;
            }
            let run = peer.run(case.job, sizes_left, programs, tenon)?;
            // A peer that hangs would use up its whole time limit in every round, so stop asking it
            // for the sizes that it did not reach. A crash costs little time, so a peer that
            // crashed is asked for them again.
            if run.timed_out && round == 0 {
                sizes_left.retain(|size| run.timings.contains_key(size));
            }
            runs.0.push(run.timings);
            if let Some(reason) = run.unusable {
                sizes_left.clear();
                results.disqualify(index, reason);
            }
        }
        if round == 0 {
            for ((_, runs), sizes_left) in results.peers.iter().zip(&mut sizes_by_peer) {
                sizes_left.retain(|&size| !is_far_behind(runs, size, &results));
            }
        }
    }
    Ok(results)
}

/// Whether, in the first round, `peer` took over [`FAR_BEHIND`] times as long as the fastest peer.
fn is_far_behind(peer: &Rounds, size: Size, results: &Results) -> bool {
    let times = peer.time(0, size).zip(results.fastest_peer(0, size));
    times.is_some_and(|(time, fastest)| time > FAR_BEHIND * fastest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::results::tests::{LARGE, SMALL, example};

    #[test]
    fn a_peer_is_given_up_only_where_it_was_measured_far_behind_another() {
        let results = example();
        let far_behind = |peer: usize, size| is_far_behind(&results.peers[peer].1, size, &results);
        assert!(far_behind(1, SMALL));
        assert!(!far_behind(1, LARGE), "it gave no result");
        assert!(!far_behind(0, SMALL), "only the bare loop is far ahead");
    }

    #[test]
    fn a_filter_that_matches_nothing_lists_the_cases() {
        assert_eq!(select("all-reduce-shm").unwrap().len(), 4);
        assert_eq!(select("moe-layer,granite").unwrap().len(), 3);
        assert!(select("udp").err().unwrap().to_string().contains("all-reduce-tcp-4"));
    }

    #[test]
    fn the_page_has_a_place_for_every_result() {
        let mut page = Page::open().unwrap();
        let cases = CASES.iter().map(|case| case.job.name());
        for name in cases.chain(["cliffs".into()]) {
            assert_eq!(page.replace(&name, "").map_err(|error| error.to_string()), Ok(()));
        }
    }
}
