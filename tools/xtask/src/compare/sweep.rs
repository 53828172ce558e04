//! Running Tenon alone at sizes close together, and finding the worst steps in its time.
//!
//! A switch of algorithm made too early shows as a time that grows faster than the size. One made
//! too late shows as a time that falls.

use anyhow::{Context, Result};

use super::job::{Job, Size};
use super::page;
use super::statistics::median;
use super::tenon::Tenon;

/// A rise or a fall by more than this factor is a cliff, since noise cannot explain it.
const CLIFF: f64 = 1.3;

pub(crate) struct Sweep {
    job: Job,
    points: Vec<Point>,
}

struct Point {
    size: Size,
    time: f64,
    choice: String,
}

/// How the time changes from one size to the next, and a description of those two points.
pub(crate) struct Step {
    pub(crate) factor: f64,
    pub(crate) place: String,
}

impl Sweep {
    /// Takes the median of `rounds` runs at each size.
    pub(crate) fn run(tenon: &Tenon, job: Job, sizes: &[Size], rounds: usize) -> Result<Self> {
        let runs = (0..rounds).map(|_| tenon.bench(job, sizes)).collect::<Result<Vec<_>>>()?;
        let point = |(index, &size): (usize, &Size)| {
            let time = median(runs.iter().map(|rows| rows[index].time_us))?;
            Some(Point { size, time, choice: runs.first()?[index].choice.clone() })
        };
        Ok(Self { job, points: sizes.iter().enumerate().filter_map(point).collect() })
    }

    /// The worst rise and the worst fall.
    pub(crate) fn worst_steps(&self) -> Result<[Step; 2]> {
        let steps = self.worst_step(rise).zip(self.worst_step(fall));
        steps.map(From::from).context("a sweep needs two sizes")
    }

    /// Whether there is a cliff, in one line.
    pub(crate) fn summary(&self) -> Result<String> {
        let [rise, fall] = self.worst_steps()?.map(|step| step.factor);
        let outcome = if rise.max(fall) > CLIFF { "A cliff" } else { "No cliff" };
        Ok(format!("{outcome}: worst rise {rise:.2}×, worst fall {fall:.2}× (limit {CLIFF}×)"))
    }

    /// The summary and where the worst steps are, in Markdown.
    pub(crate) fn report(&self) -> Result<String> {
        let ([rise, fall], summary) = (self.worst_steps()?.map(|step| step.place), self.summary()?);
        Ok(format!("{summary}. They are from {rise}, and from {fall}.\n"))
    }

    fn worst_step(&self, measure: fn(&Point, &Point) -> f64) -> Option<Step> {
        let pairs = self.points.windows(2);
        let steps = pairs.map(|pair| (measure(&pair[0], &pair[1]), &pair[0], &pair[1]));
        let (factor, from, to) = steps.max_by(|a, b| a.0.total_cmp(&b.0))?;
        let [from, to] = [from, to].map(|Point { size, time, choice }| {
            format!("{} ({} µs, {choice})", self.job.show(*size), page::number(*time))
        });
        Some(Step { factor, place: format!("{from} to {to}") })
    }
}

/// How many times faster than the size the time grows.
fn rise(from: &Point, to: &Point) -> f64 {
    (to.time / from.time) / (to.size.0 as f64 / from.size.0 as f64)
}

/// How many times longer the smaller size takes.
fn fall(from: &Point, to: &Point) -> f64 {
    from.time / to.time
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::job::{ALL_REDUCE, Transport};

    fn sweep(points: &[(u64, f64)]) -> Sweep {
        let point = |&(size, time)| Point { size: Size(size), time, choice: "ring".into() };
        let job = Job::Collective(ALL_REDUCE, Transport::Shm.between(2));
        Sweep { job, points: points.iter().map(point).collect() }
    }

    #[test]
    fn a_rise_is_relative_to_the_growth_in_size_and_a_fall_is_not() {
        assert_eq!(
            sweep(&[(8, 1.0), (32, 4.0), (48, 12.0), (64, 8.0)]).report().unwrap(),
            "A cliff: worst rise 2.00×, worst fall 1.50× (limit 1.3×). They are from \
             32 B (4.00 µs, ring) to 48 B (12.0 µs, ring), and from \
             48 B (12.0 µs, ring) to 64 B (8.00 µs, ring).\n"
        );
    }

    #[test]
    fn a_time_that_is_flat_and_then_in_proportion_has_no_cliff() {
        assert!(sweep(&[(1, 5.0), (2, 5.0), (4, 10.0)]).summary().unwrap().starts_with("No cliff"));
    }
}
