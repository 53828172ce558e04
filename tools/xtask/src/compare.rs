//! `cargo xtask compare`: the order in which Tenon and its peers run, and where the results go.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};

use crate::case::{CASES, Case};
use crate::job::{Job, Size};
use crate::page::Page;
use crate::peer::Peer;
use crate::python::environment::Torch;
use crate::pytorch::PyTorch;
use crate::results::{Results, Rounds, Timings};
use crate::sweep::Sweep;
use crate::tenon::Tenon;
use crate::toolbox::Toolbox;
use crate::{machine, plot};

/// A peer this many times slower than another is beyond what noise could make the fastest.
const HOPELESS: f64 = 5.0;
/// The most sweeps to take the median of.
const SWEEPS: usize = 3;

/// Measures Tenon against Open MPI, Gloo, PyTorch and DeepSpeed, installing them if need be
#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many times to run Tenon and the peers in turn
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,

    /// Run only the cases whose names contain this, such as shm-2
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,

    /// Leave docs/performance.md and its plots as they are
    #[arg(long)]
    no_write: bool,

    #[command(flatten)]
    torch: Torch,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let cases = select(args.only.as_deref().unwrap_or_default())?;
    let toolbox = Toolbox::prepare()?;
    let mut tenon = Tenon::build()?;
    if cases.iter().any(|case| matches!(case.job, Job::PyTorch(..))) {
        let with_deepspeed = cases.iter().any(|case| case.peers.contains(&Peer::DeepSpeed));
        tenon = tenon.with_pytorch(PyTorch::prepare(&args.torch, with_deepspeed)?);
    }

    let mut verdicts = Vec::new();
    for case in cases {
        let results = measure(case, args.rounds.get(), &toolbox, &tenon)?;
        let (name, mut report, mut verdict) =
            (case.job.name(), results.report(), results.verdict());
        if !case.sweep.is_empty() {
            eprintln!("{name}: looking for cliffs");
            let sweep = Sweep::run(&tenon, case.job, case.sweep, args.rounds.get().min(SWEEPS))?;
            report += &format!("\n{}", sweep.report()?);
            verdict += &format!(". {}", sweep.verdict()?);
        }
        let machine = match case.job {
            Job::PyTorch(..) => {
                format!("{}; {}", machine::describe(), tenon.pytorch()?.description)
            }
            _ => toolbox.describe(),
        };
        report += &format!("\nMeasured on {machine}.\n");
        println!("{name}\n\n{report}");
        verdicts.push(format!("{name}: {verdict}"));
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
    println!("{}", verdicts.join("\n"));
    Ok(())
}

fn select(text: &str) -> Result<Vec<&'static Case>> {
    let cases: Vec<_> = CASES.iter().filter(|case| case.job.name().contains(text)).collect();
    let names: Vec<_> = CASES.iter().map(|case| case.job.name()).collect();
    ensure!(!cases.is_empty(), "no case's name contains {text:?}; they are {}", names.join(", "));
    Ok(cases)
}

fn measure<'a>(
    case: &'a Case,
    rounds: usize,
    toolbox: &Toolbox,
    tenon: &Tenon,
) -> Result<Results<'a>> {
    let mut results = Results::new(case);
    let runnable = |peer: Peer| case.sizes.iter().copied().filter(move |&size| peer.can_run(size));
    let mut agendas: Vec<Vec<Size>> =
        results.peers.iter().map(|(peer, _)| runnable(*peer).collect()).collect();

    for round in 0..rounds {
        eprintln!("{}: round {} of {rounds}", case.job.name(), round + 1);
        results.record(tenon.bench(case.job, case.sizes)?)?;

        for ((peer, runs), agenda) in results.peers.iter_mut().zip(&mut agendas) {
            if agenda.is_empty() {
                runs.0.push(Timings::new());
                continue;
            }
            let attempt = peer.attempt(case.job, agenda, toolbox, tenon)?;
            // A crash is cheap to try again, but a hang is not.
            if attempt.timed_out && round == 0 {
                agenda.retain(|size| attempt.timings.contains_key(size));
            }
            runs.0.push(attempt.timings);
        }
        if round == 0 {
            for ((_, runs), agenda) in results.peers.iter().zip(&mut agendas) {
                agenda.retain(|&size| !is_hopeless(runs, size, &results));
            }
        }
    }
    Ok(results)
}

fn is_hopeless(peer: &Rounds, size: Size, results: &Results) -> bool {
    let times = peer.time(0, size).zip(results.fastest_rival(0, size));
    times.is_some_and(|(time, fastest)| time > HOPELESS * fastest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::{LARGE, SMALL, example};

    #[test]
    fn a_peer_is_given_up_only_where_it_was_measured_far_behind_a_rival() {
        let results = example();
        let hopeless = |peer: usize, size| is_hopeless(&results.peers[peer].1, size, &results);
        assert!(hopeless(1, SMALL));
        assert!(!hopeless(1, LARGE), "it gave no result");
        assert!(!hopeless(0, SMALL), "only the bare loop is far ahead");
    }

    #[test]
    fn a_filter_that_matches_nothing_lists_the_cases() {
        assert_eq!(select("all-reduce-shm").unwrap().len(), 4);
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
