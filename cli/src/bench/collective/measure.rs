//! The method of measurement, which the peers' drivers share.

use std::time::Instant;

use tenon::{Algorithm, DevicePath, Group, Op, Result};

use super::data::Number;
use super::workload::{Benchmark, Workload};

/// The first only warms up.
pub(super) const BATCHES: usize = 8;

pub(super) struct Measured {
    pub(super) bytes: usize,
    pub(super) time_us: f64,
    pub(super) algorithm: Option<Algorithm>,
    /// The ways in which GPU memory has travelled between this rank and its peers.
    pub(super) paths: Vec<DevicePath>,
    /// Over all ranks.
    pub(super) wrong: u64,
}

pub(super) fn measure<T: Number>(
    world: &mut Group,
    workload: &mut Workload<T>,
    calls: Option<u32>,
    mut after_batch: impl FnMut(),
) -> Result<Measured> {
    let bytes = workload.bytes();
    let calls = calls.unwrap_or(match bytes.div_ceil(1024) {
        0..=64 => 300,
        65..=1024 => 40,
        _ => 4,
    });
    let legs = if workload.benchmark == Benchmark::Latency { 2.0 } else { 1.0 };
    let mut times = [0.0; BATCHES];
    for time in &mut times {
        workload.fill_for_timing()?;
        world.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            workload.call(world)?;
        }
        *time = start.elapsed().as_secs_f64() * 1e6 / f64::from(calls) / legs;
        world.all_reduce(std::slice::from_mut(time), Op::Max)?;
        after_batch();
    }
    times[1..].sort_by(f64::total_cmp);

    let mut wrong = [workload.check(world)?];
    let algorithm = world.last_algorithm().filter(|_| !workload.benchmark.is_point_to_point());
    world.all_reduce(&mut wrong, Op::Sum)?;
    let mut paths: Vec<_> = (0..world.size()).filter_map(|peer| world.device_path(peer)).collect();
    paths.sort_by_key(|&path| path as u8);
    paths.dedup();
    Ok(Measured { bytes, time_us: times[BATCHES / 2], algorithm, paths, wrong: wrong[0] })
}
