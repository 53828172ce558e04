//! The speeds of bare loops on every thread of the current pool.

use std::hint::black_box;
use std::time::Instant;

use rayon::prelude::*;
use tenon::Float;
use tenon::gemm::Kernel;

use super::CALLS;

#[derive(Clone, Copy)]
pub(super) struct Ceilings {
    /// Reading the weights, from whichever level of memory holds them.
    pub(super) gb_s: f64,
    /// The kernel's multiply-add instruction, on registers.
    pub(super) gflop_s: f64,
}

impl Ceilings {
    pub(super) fn measure<T: Float>(weights: &[T], kernel: &Kernel) -> Self {
        const ROUNDS: u32 = 1 << 22;
        let bytes: &[u8] = bytemuck::cast_slice(weights);
        let share = bytes.len().div_ceil(rayon::current_num_threads());
        Self {
            gb_s: best_rate(|| bytes.par_chunks(share).map(read).sum()),
            gflop_s: best_rate(|| rayon::broadcast(|_| kernel.spin(ROUNDS)).into_iter().sum()),
        }
    }
}

/// The most billions a second, in a few tries, of whatever `work` counts.
fn best_rate(work: impl Fn() -> u64) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work() as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    (0..CALLS).map(rate).fold(0.0, f64::max)
}

/// Fetches every cache line of `bytes`, and returns their length. It reads at several places at
/// once, because one stream does not keep memory busy.
fn read(bytes: &[u8]) -> u64 {
    const STREAMS: usize = 4;
    let length = bytes.len() / STREAMS;
    let mut seen = 0;
    for offset in (0..length).step_by(64) {
        for stream in 0..STREAMS {
            seen ^= bytes[stream * length + offset];
        }
    }
    black_box(seen);
    bytes.len() as u64
}
