//! The rounds of a run, and what every rank saw in them.

use anyhow::Result;
use indicatif::ProgressBar;
use tenon::{Float, Group, Op};

use super::memory::{Clock, Memory};
use super::workload::Workload;
use crate::bench::progress;

/// MoRI's three, and the first of its timed rounds, which it drops.
const WARM_UPS: usize = 4;

pub(super) struct Measured {
    pub(super) dispatch: Times,
    pub(super) combine: Times,
    pub(super) copy: Times,
    /// By rank: the distinct pairs of one of its tokens and a node that it went to.
    pub(super) node_visits: Vec<u64>,
    /// By rank: the tokens that reached its experts, once each.
    pub(super) received: Vec<u64>,
    /// For each transport that carried any.
    pub(super) crossed: Vec<Crossed>,
    /// Over all ranks.
    pub(super) wrong: u64,
}

/// Microseconds, by rank and then by round. They are NaN if there was no clock.
pub(super) struct Times(pub(super) Vec<Vec<f64>>);

/// The bytes that all ranks together moved over one transport in one round.
pub(super) struct Crossed {
    pub(super) transport: String,
    pub(super) dispatch: u64,
    pub(super) combine: u64,
}

impl Times {
    fn gather(world: &mut Group, own: &[f64]) -> tenon::Result<Self> {
        let mut all = vec![0.0; own.len() * world.size()];
        world.all_gather(own, &mut all)?;
        Ok(Self(all.chunks(own.len()).map(Vec::from).collect()))
    }

    /// The median over rounds of the slowest rank's time.
    pub(super) fn typical(&self) -> f64 {
        let rounds = self.0[0].len();
        let slowest =
            |round: usize| self.0.iter().map(|times| times[round]).fold(f64::NAN, f64::max);
        let mut times: Vec<_> = (0..rounds).map(slowest).collect();
        times.sort_by(f64::total_cmp);
        times[(rounds - 1) / 2].midpoint(times[rounds / 2])
    }
}

pub(super) fn measure<T: Float, S: Memory>(
    world: &mut Group,
    workload: &mut Workload<T, S>,
    mut clock: Option<impl Clock>,
    iters: usize,
) -> Result<Measured> {
    let rounds = WARM_UPS + iters;
    let progress = match world.rank() {
        0 => progress::bar(rounds, "rounds"),
        _ => ProgressBar::hidden(),
    };
    let mut wrong = [workload.check()? as u64];
    world.all_reduce(&mut wrong, Op::Sum)?;

    let (mut dispatch, mut combine, mut copy) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        let handle = time(world, &mut clock, &mut dispatch, || workload.dispatch())?;
        time(world, &mut clock, &mut combine, || workload.combine(&handle))?;
        progress.inc(1);
    }
    let crossed = count_bytes(world, workload)?;
    let mut copier = workload.copier()?;
    for _ in 0..rounds {
        time(world, &mut clock, &mut copy, &mut copier)?;
    }

    let node_visits = workload.node_visits(world);
    Ok(Measured {
        dispatch: Times::gather(world, &dispatch[WARM_UPS..])?,
        combine: Times::gather(world, &combine[WARM_UPS..])?,
        copy: Times::gather(world, &copy[WARM_UPS..])?,
        node_visits: gather(world, node_visits)?,
        received: gather(world, workload.tokens_received())?,
        crossed,
        wrong: wrong[0],
    })
}

/// Starts `phase` on all ranks together, and adds its time on this one to `times`.
fn time<R>(
    world: &mut Group,
    clock: &mut Option<impl Clock>,
    times: &mut Vec<f64>,
    phase: impl FnOnce() -> tenon::Result<R>,
) -> tenon::Result<R> {
    world.barrier()?;
    let (outcome, micros) = match clock {
        Some(clock) => clock.time(phase)?,
        None => (phase()?, f64::NAN),
    };
    times.push(micros);
    Ok(outcome)
}

fn gather(world: &mut Group, own: usize) -> tenon::Result<Vec<u64>> {
    let mut all = vec![0; world.size()];
    world.all_gather(&[own as u64], &mut all).map(|()| all)
}

/// Runs one more round, and reads the transports' counters around each phase.
fn count_bytes<T: Float, S: Memory>(
    world: &mut Group,
    workload: &mut Workload<T, S>,
) -> Result<Vec<Crossed>> {
    let registry = tenon::registry();
    let transports: Vec<_> = registry.names().collect();
    let totals = |world: &mut Group| {
        // A call may return before all that it sent has left, but its peers' calls cannot.
        world.barrier()?;
        let traffic = world.traffic();
        let total = |&name: &&str| {
            let links = traffic.iter().filter(|link| link.transport == name);
            links.map(|link| link.bytes_sent + link.bytes_mapped).sum()
        };
        let mut totals: Vec<u64> = transports.iter().map(total).collect();
        world.all_reduce(&mut totals, Op::Sum).map(|()| totals)
    };
    let before = totals(world)?;
    let handle = workload.dispatch()?;
    let between = totals(world)?;
    workload.combine(&handle)?;
    workload.synchronize()?;
    let after = totals(world)?;
    // Reading the counters moves a few bytes itself, and the same number each time.
    let again = totals(world)?;

    let crossed = transports.iter().enumerate().map(|(index, &transport)| {
        let grown = |from: &[u64], to: &[u64]| to[index] - from[index];
        let net = |from, to| grown(from, to).saturating_sub(grown(&after, &again));
        let (dispatch, combine) = (net(&before, &between), net(&between, &after));
        Crossed { transport: transport.into(), dispatch, combine }
    });
    Ok(crossed.filter(|crossed| crossed.dispatch + crossed.combine > 0).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_typical_time_is_the_median_of_each_rounds_slowest_rank() {
        assert_eq!(Times(vec![vec![1.0, 9.0, 2.0], vec![5.0, 1.0, 3.0]]).typical(), 5.0);
    }
}
