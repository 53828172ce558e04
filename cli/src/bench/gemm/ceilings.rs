//! The machine's peak memory bandwidth and arithmetic rate, which bound a GEMM's speed. They are
//! measured with bare loops, on as many threads as the GEMM has.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use tenon_cpu_kernels::gemm::ext::Kernel;
use tenon_cpu_kernels::threads;

use crate::bench::experts::CALLS;
use crate::bench::job::pin;

#[derive(Clone, Copy)]
pub(super) struct Ceilings {
    /// Reading the weights, from whichever level of memory holds them.
    pub(super) gb_s: f64,
    /// The kernel's multiply-add instruction, on registers.
    pub(super) gflop_s: f64,
}

impl Ceilings {
    /// `parts` are the arrays that hold the weights.
    pub(super) fn measure(parts: &[&[u8]], kernel: &Kernel) -> Result<Self> {
        const ROUNDS: u32 = 1 << 22;
        let threads = threads::count();
        // The threads are pinned, since the scheduler may leave two on one CPU in so short a run.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads);
        let pool = pool.start_handler(move |thread| pin(thread, threads)).build()?;
        let read_share = |bytes: &[u8], thread| {
            bytes.chunks(bytes.len().div_ceil(threads).max(1)).nth(thread).map_or(0, read)
        };
        let on_all = |work: &(dyn Fn(usize) -> u64 + Sync)| {
            best_rate(|| pool.broadcast(|thread| work(thread.index())).into_iter().sum())
        };
        Ok(Self {
            gb_s: on_all(&|thread| parts.iter().map(|part| read_share(part, thread)).sum()),
            gflop_s: on_all(&|_| kernel.spin(ROUNDS)),
        })
    }
}

/// The best rate of a few runs of `work`, in billions a second of the unit that it returns.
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
