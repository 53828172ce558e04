//! What is compared with what, and how well Tenon should do. A new comparison is a row of [`CASES`]
//! and a pair of markers in `docs/performance.md`.

use super::job::Transport::{Shm, Tcp};
use super::job::{ALL_REDUCE, DDP, Gemm, Job, OVERHEAD, Size, TENSOR_ALL_REDUCE, Transport, World};
use super::metric::Metric;
use super::peer::GlooMode::{Poll, Sync};
use super::peer::Peer::{
    DeepSpeed, Gloo, OpenMpi, OpenMpiUnpinned, PyTorch, PyTorchIn, PyTorchOverOpenMpi,
};
use super::peer::{GlooMode, Peer};

const SIZES: &[Size] =
    &[Size(8), Size(1 << 10), Size(64 << 10), Size(1 << 20), Size(16 << 20), Size(64 << 20)];
const NO_DATA: &[Size] = &[Size(0)];

pub(crate) const CASES: &[Case] = &[
    all_reduce(Shm.between(2), &[OpenMpi], 1.5),
    all_reduce(
        Tcp.between(2),
        &[OpenMpi, Gloo(GlooMode::Default), Gloo(Sync), Gloo(Poll), PyTorch],
        1.1,
    ),
    all_reduce(Shm.between(4), &[OpenMpi, OpenMpiUnpinned], 1.2),
    all_reduce(
        Tcp.between(4),
        &[OpenMpi, OpenMpiUnpinned, Gloo(GlooMode::Default), Gloo(Sync), Gloo(Poll), PyTorch],
        1.2,
    ),
    against_open_mpi("broadcast", Shm, SIZES),
    against_open_mpi("broadcast", Tcp, SIZES),
    against_open_mpi("all-gather", Shm, SIZES),
    against_open_mpi("all-gather", Tcp, SIZES),
    against_open_mpi("reduce-scatter", Shm, SIZES),
    against_open_mpi("reduce-scatter", Tcp, SIZES),
    against_open_mpi("all-to-all", Shm, SIZES),
    against_open_mpi("all-to-all", Tcp, SIZES),
    against_open_mpi("barrier", Shm, NO_DATA),
    against_open_mpi("barrier", Tcp, NO_DATA),
    ep(Shm, &[8.0, 8.0], &phases(Some(2.0))),
    ep(Tcp, &[4.0, 4.0], &phases(None)),
    grouped_gemm("deepseek-v2", 20, 3072, 5120),
    grouped_gemm("deepseek-v2-lite", 32, 2816, 2048),
    in_pytorch(Shm, &[5.0, 5.0, 5.0, 5.0, 2.0, 2.0]),
    in_pytorch(Tcp, &[1.0; 6]),
    overhead(),
    against_deepspeed(),
    ddp(Shm),
    ddp(Tcp),
];

const fn all_reduce(world: World, peers: &'static [Peer], mean: f64) -> Case {
    let (job, target) =
        (Job::Collective(ALL_REDUCE, world), Target::Overall { mean, worst: Some(0.9) });
    Case { job, sizes: SIZES, peers, target, metrics: &[], sweep: &[] }
}

/// A collective on two ranks, with a target for the mean speed-up alone.
const fn against_open_mpi(
    collective: &'static str,
    transport: Transport,
    sizes: &'static [Size],
) -> Case {
    let mean = match transport {
        Shm => 1.2,
        Tcp => 1.0,
    };
    let (job, target) =
        (Job::Collective(collective, transport.between(2)), Target::Overall { mean, worst: None });
    Case { job, sizes, peers: &[OpenMpi], target, metrics: &[], sweep: &[] }
}

/// Dispatch and combine on two ranks, at one size for low-latency mode and one for throughput.
const fn ep(transport: Transport, speed_ups: &'static [f64], metrics: &'static [Metric]) -> Case {
    Case {
        job: Job::Ep(transport.between(2)),
        sizes: &[Size(128), Size(4096)],
        peers: &[PyTorch, PyTorchOverOpenMpi],
        target: Target::AtEachSize(speed_ups),
        metrics,
        sweep: &[],
    }
}

/// The times of dispatch and of combine. Each should take at most `copies` times as long as a
/// plain copy of its bytes.
const fn phases(copies: Option<f64>) -> [Metric; 5] {
    [
        Metric::plain("Tenon's dispatch", "dispatch_us"),
        Metric::plain("Tenon's combine", "combine_us"),
        Metric::plain("Plain copy", "copy_us"),
        Metric::ratio("Dispatch ÷ copy", "dispatch_us", "copy_us", copies),
        Metric::ratio("Combine ÷ copy", "combine_us", "copy_us", copies),
    ]
}

const fn grouped_gemm(model: &'static str, groups: usize, n: usize, k: usize) -> Case {
    const RATES: &[Metric] = &[
        Metric::plain("Tenon's GB/s of weights", "weights_gb_s"),
        Metric::share("Share of the read ceiling", "weights_gb_s", "ceiling_gb_s"),
        Metric::plain("Tenon's GFLOP/s", "gflop_s"),
        Metric::share("Share of the FLOP ceiling", "gflop_s", "ceiling_gflop_s"),
    ];
    #[rustfmt::skip]
    const SWEEP: &[Size] = &[
        Size(1), Size(2), Size(3), Size(4), Size(6), Size(8), Size(12), Size(16), Size(24),
        Size(32), Size(48), Size(64), Size(96), Size(128),
    ];
    Case {
        job: Job::GroupedGemm(Gemm { model, groups, n, k, threads: 2 }),
        sizes: &[Size(1), Size(16), Size(128)],
        peers: &[PyTorchIn("f32"), PyTorchIn("bf16")],
        target: Target::AtEachSize(&[1.2, 1.8, 1.2]),
        metrics: RATES,
        sweep: SWEEP,
    }
}

/// The all-reduce of `torch.distributed` on two ranks.
const fn in_pytorch(transport: Transport, speed_ups: &'static [f64]) -> Case {
    // At larger sizes the difference is lost in the noise.
    const COST: &[Metric] = &[
        Metric::plain("Tenon from Rust", "rust_us"),
        Metric::micros("Added by Python and PyTorch", "added_us", 15.0).up_to(Size(1 << 10)),
    ];
    let (job, target) =
        (Job::PyTorch(ALL_REDUCE, transport.between(2)), Target::AtEachSize(speed_ups));
    Case { job, sizes: SIZES, peers: &[PyTorch], target, metrics: COST, sweep: &[] }
}

/// What Tenon adds to the least that `dist.all_reduce` can cost. Its driver times both.
const fn overhead() -> Case {
    const COST: &[Metric] = &[
        Metric::plain("A back end that does nothing", "idle_us"),
        Metric::micros("Added by Tenon", "added_us", 2.0),
        Metric::plain("Added, if that one returns a `Work`", "added_to_work_us"),
    ];
    let (job, target) = (Job::PyTorch(OVERHEAD, Shm.between(2)), Target::AtEachSize(&[]));
    Case { job, sizes: &[Size(8)], peers: &[], target, metrics: COST, sweep: &[] }
}

const fn against_deepspeed() -> Case {
    let (job, target) =
        (Job::PyTorch(TENSOR_ALL_REDUCE, Shm.between(2)), Target::AtEachSize(&[1.0; 6]));
    Case { job, sizes: SIZES, peers: &[DeepSpeed], target, metrics: &[], sweep: &[] }
}

const fn ddp(transport: Transport) -> Case {
    let (job, target) = (Job::PyTorch(DDP, transport.between(2)), Target::AtEachSize(&[]));
    Case { job, sizes: &[Size(32)], peers: &[PyTorch], target, metrics: &[], sweep: &[] }
}

/// One table of `docs/performance.md`.
pub(crate) struct Case {
    pub(crate) job: Job,
    pub(crate) sizes: &'static [Size],
    pub(crate) peers: &'static [Peer],
    pub(crate) target: Target,
    /// What else to show of Tenon's runs.
    pub(crate) metrics: &'static [Metric],
    /// The sizes at which Tenon then runs alone, in search of cliffs.
    pub(crate) sweep: &'static [Size],
}

/// The speed-ups over the fastest peer that Tenon should reach.
pub(crate) enum Target {
    /// For the geometric mean over all sizes, and for the worst size.
    Overall { mean: f64, worst: Option<f64> },
    /// One for each size, in order. Sizes beyond the end of the list have no target.
    AtEachSize(&'static [f64]),
}
