//! Runs the rounds of dispatch and combine, and gathers every rank's times and byte counts.

use anyhow::Result;
use indicatif::ProgressBar;
use tenon::{Float, Group, Op, Registry};

use super::memory::{Clock, Memory};
use super::workload::Workload;
use super::{Args, routing};
use crate::bench::progress;

/// Rounds whose times are dropped. MoRI's benchmark warms up for three, and drops a fourth.
const WARM_UPS: usize = 4;

pub(super) struct Measured {
    pub(super) dispatch: Times,
    pub(super) combine: Times,
    pub(super) copy: Times,
    /// By rank: the distinct pairs of one of its tokens and a node that it went to.
    pub(super) node_visits: Vec<u64>,
    /// By rank: the tokens that reached its experts, once each.
    pub(super) received: Vec<u64>,
    /// The bytes moved, for each transport that moved any.
    pub(super) crossed: Vec<Crossed>,
    /// The wrong elements on all ranks together.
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
    args: &Args,
    registry: &Registry,
) -> Result<Measured> {
    let rounds = WARM_UPS + args.iters;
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
    // One more round, with the transports' counters read around each phase.
    let before = bytes_moved(world, registry)?;
    let handle = workload.dispatch()?;
    let between = bytes_moved(world, registry)?;
    workload.combine(&handle)?;
    workload.synchronize()?;
    let crossed = Crossed::since(world, registry, &before, &between)?;
    drop(handle);

    let mut copier = workload.copier()?;
    for _ in 0..rounds {
        time(world, &mut clock, &mut copy, &mut copier)?;
    }

    let node_visits = routing::node_visits(args.shape, world);
    Ok(Measured {
        dispatch: Times::gather(world, &dispatch[WARM_UPS..])?,
        combine: Times::gather(world, &combine[WARM_UPS..])?,
        copy: Times::gather(world, &copy[WARM_UPS..])?,
        node_visits: gather(world, node_visits)?,
        received: gather(world, routing::distinct_tokens(&workload.expected_rows()))?,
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

/// The bytes that all ranks together have moved so far, over each transport of `registry`.
fn bytes_moved(world: &mut Group, registry: &Registry) -> tenon::Result<Vec<u64>> {
    // A rank's call may return before all its bytes have been sent. They have been once every
    // peer's call has returned too, which the barrier ensures.
    world.barrier()?;
    let traffic = world.traffic();
    let total = |name| {
        let links = traffic.iter().filter(|link| link.transport == name);
        links.map(|link| link.bytes_sent + link.bytes_mapped).sum()
    };
    let mut totals: Vec<u64> = registry.names().map(total).collect();
    world.all_reduce(&mut totals, Op::Sum).map(|()| totals)
}

impl Crossed {
    /// The bytes of the round that has just ended, given [`bytes_moved`] from `before` its dispatch
    /// and from `between` its phases.
    fn since(
        world: &mut Group,
        registry: &Registry,
        before: &[u64],
        between: &[u64],
    ) -> tenon::Result<Vec<Self>> {
        let after = bytes_moved(world, registry)?;
        // Reading the counters moves a few bytes itself, the same number each time. One more
        // reading shows how many to subtract.
        let again = bytes_moved(world, registry)?;
        let crossed = registry.names().enumerate().map(|(index, transport)| {
            let grown = |from: &[u64], to: &[u64]| to[index] - from[index];
            let net = |from, to| grown(from, to).saturating_sub(grown(&after, &again));
            let (dispatch, combine) = (net(before, between), net(between, &after));
            Self { transport: transport.into(), dispatch, combine }
        });
        Ok(crossed.filter(|crossed| crossed.dispatch + crossed.combine > 0).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_typical_time_is_the_median_of_each_rounds_slowest_rank() {
        assert_eq!(Times(vec![vec![1.0, 9.0, 2.0], vec![5.0, 1.0, 3.0]]).typical(), 5.0);
    }
}
