//! `cargo xtask cliffs`: looking for sizes at which Tenon changes algorithm badly.

use std::num::NonZeroUsize;

use anyhow::Result;

use super::job::{ALL_REDUCE, Job, Size, Transport};
use super::page::Page;
use super::sweep::Sweep;
use super::tenon::Tenon;
use super::{machine, page};

/// Sweeps Tenon's all-reduce from 8 B to 64 MiB, and finds the worst steps in time
#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many sweeps to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,

    /// Leave docs/performance.md as it is
    #[arg(long)]
    no_write: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (tenon, sizes) = (Tenon::build()?, sizes());
    let mut rows =
        vec![["Case", "Worst rise", "Where", "Worst fall", "Where"].map(From::from).into()];
    for transport in [Transport::Shm, Transport::Tcp] {
        for ranks in 2..=4 {
            let job = Job::Collective(ALL_REDUCE, transport.between(ranks));
            eprintln!("{}", job.name());
            let steps = Sweep::run(&tenon, job, &sizes, args.rounds.get())?.worst_steps()?;
            let cells = steps.into_iter().flat_map(|step| [page::factor(step.factor), step.place]);
            rows.push([job.name()].into_iter().chain(cells).collect());
        }
    }

    let table = page::table(&rows);
    println!("{table}");
    if !args.no_write {
        let mut page = Page::open()?;
        page.replace("cliffs", &format!("{table}\nMeasured on {}.\n", machine::describe()))?;
        page.save()?;
    }
    Ok(())
}

/// Every power of two, and the size half way to the next.
fn sizes() -> Vec<Size> {
    let sizes = (3..26).flat_map(|power| [1 << power, 3 << (power - 1)]);
    sizes.chain([1 << 26]).map(Size).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sweep_takes_half_steps_from_8_bytes_to_64_mebibytes() {
        let sizes = sizes();
        assert_eq!(sizes[..4], [8, 12, 16, 24].map(Size));
        assert_eq!(sizes[sizes.len() - 2..], [48 << 20, 64 << 20].map(Size));
    }
}
