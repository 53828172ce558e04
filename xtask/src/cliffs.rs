//! `cargo xtask cliffs`: looking for sizes at which Tenon changes algorithm badly.
//!
//! A switch made too early shows as a time that grows faster than the size. One made too late shows
//! as a time that falls.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};

use crate::case::{ALL_REDUCE, Job, Size, Transport};
use crate::page::{self, Page};
use crate::statistics::median;
use crate::tenon::{Row, Tenon};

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
            let job = Job { collective: ALL_REDUCE, transport, ranks };
            eprintln!("{}", job.name());
            let sweeps = (0..args.rounds.get()).map(|_| tenon.bench(job, &sizes));
            let points = medians(&sizes, &sweeps.collect::<Result<Vec<_>>>()?);
            let [rise, fall] = [rise, fall].map(|measure| worst_step(&points, measure));
            let (rise, fall) = rise.zip(fall).context("a sweep needs two sizes")?;
            rows.push([&[job.name()][..], &rise, &fall].concat());
        }
    }

    let table = page::table(&rows);
    println!("{table}");
    if !args.no_write {
        let mut page = Page::open()?;
        page.replace("cliffs", &table)?;
        page.save()?;
    }
    Ok(())
}

/// Every power of two, and the size half way to the next.
fn sizes() -> Vec<Size> {
    let sizes = (3..26).flat_map(|power| [1 << power, 3 << (power - 1)]);
    sizes.chain([1 << 26]).map(Size).collect()
}

struct Point {
    size: Size,
    time: f64,
    algorithm: String,
}

fn medians(sizes: &[Size], sweeps: &[Vec<Row>]) -> Vec<Point> {
    let point = |(index, &size): (usize, &Size)| {
        let time = median(sweeps.iter().map(|rows| rows[index].time_us))?;
        Some(Point { size, time, algorithm: sweeps.first()?[index].algorithm.clone() })
    };
    sizes.iter().enumerate().filter_map(point).collect()
}

/// How many times faster than the size the time grows.
fn rise(from: &Point, to: &Point) -> f64 {
    (to.time / from.time) / (to.size.0 as f64 / from.size.0 as f64)
}

/// How many times longer the smaller size takes.
fn fall(from: &Point, to: &Point) -> f64 {
    from.time / to.time
}

/// The greatest `measure` between neighbours, and where it is, as cells of the table.
fn worst_step(points: &[Point], measure: fn(&Point, &Point) -> f64) -> Option<[String; 2]> {
    let steps = points.windows(2).map(|pair| (measure(&pair[0], &pair[1]), &pair[0], &pair[1]));
    let (factor, from, to) = steps.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let [from, to] = [from, to].map(|Point { size, time, algorithm }| {
        format!("{size} ({} µs, {algorithm})", page::microseconds(*time))
    });
    Some([format!("{factor:.2}×"), format!("{from} to {to}")])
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

    #[test]
    fn a_rise_is_relative_to_the_growth_in_size_and_a_fall_is_not() {
        let points = [(8, 1.0), (32, 4.0), (48, 12.0), (64, 8.0)].map(|(size, time)| Point {
            size: Size(size),
            time,
            algorithm: "ring".into(),
        });
        let worst = |measure| worst_step(&points, measure).unwrap();
        assert_eq!(worst(rise), ["2.00×", "32 B (4.00 µs, ring) to 48 B (12.0 µs, ring)"]);
        assert_eq!(worst(fall), ["1.50×", "48 B (12.0 µs, ring) to 64 B (8.00 µs, ring)"]);
    }
}
