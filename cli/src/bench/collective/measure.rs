//! Times one workload in batches of calls, and then checks its result.
//!
//! The benchmark programs of the libraries that Tenon is compared with use the same method, so a
//! change here must be made there too.

use std::time::Instant;

use tenon::{Algorithm, DevicePath, Group, Op, Result};

use super::benchmark::Benchmark;
use super::workload::Workload;

/// The batches of calls at each size. The first only warms up.
pub(super) const BATCHES: usize = 8;

pub(super) struct Measured {
    pub(super) bytes: usize,
    /// The time of one call: the median over the batches of the slowest rank's mean.
    pub(super) time_us: f64,
    /// The median time for which one call kept this rank's thread, which on a GPU only enqueues it.
    pub(super) enqueue_us: f64,
    pub(super) algorithm: Option<Algorithm>,
    /// The ways in which GPU memory has travelled between this rank and its peers.
    pub(super) paths: Vec<DevicePath>,
    /// The wrong elements on all ranks together.
    pub(super) wrong: u64,
}

pub(super) fn measure(
    world: &mut Group,
    workload: &mut Workload,
    calls: Option<u32>,
    mut after_batch: impl FnMut(),
) -> Result<Measured> {
    let bytes = workload.bytes;
    let calls = calls.unwrap_or(match bytes.div_ceil(1024) {
        0..=64 => 300,
        65..=1024 => 40,
        _ => 4,
    });
    // A call of `latency` is a round trip, of which half is reported.
    let legs = if workload.benchmark == Benchmark::Latency { 2.0 } else { 1.0 };
    let (mut times, mut enqueues) = ([0.0; BATCHES], [0.0; BATCHES]);
    for (time, enqueue) in times.iter_mut().zip(&mut enqueues) {
        workload.fill_for_timing()?;
        world.barrier()?;
        let start = Instant::now();
        let returned = workload.call(world, calls)?;
        [*time, *enqueue] = [start.elapsed(), returned - start]
            .map(|all| all.as_secs_f64() * 1e6 / f64::from(calls) / legs);
        world.all_reduce(std::slice::from_mut(time), Op::Max)?;
        after_batch();
    }
    let [time_us, enqueue_us] = [times, enqueues].map(|mut figures| {
        figures[1..].sort_by(f64::total_cmp);
        figures[BATCHES / 2]
    });

    let mut wrong = [workload.check(world)?];
    let algorithm = world.last_algorithm().filter(|_| !workload.benchmark.is_point_to_point());
    world.all_reduce(&mut wrong, Op::Sum)?;
    let mut paths: Vec<_> = (0..world.size()).filter_map(|peer| world.device_path(peer)).collect();
    paths.sort_by_key(|&path| path as u8);
    paths.dedup();
    Ok(Measured { bytes, time_us, enqueue_us, algorithm, paths, wrong: wrong[0] })
}
