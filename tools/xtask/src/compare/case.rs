//! What is compared with what, and how well Tenon should do. A new comparison is a row of [`CASES`]
//! and a pair of markers in `docs/performance.md`.

use super::job::Transport::{Shm, Tcp};
use super::job::Weights::{Packed, Quantised};
use super::job::{
    ALL_REDUCE, DDP, Gemm, Granite, Job, Layer, OVERHEAD, Size, TENSOR_ALL_REDUCE, Transport,
    Weights, World,
};
use super::metric::Metric;
use super::peer::GlooMode::{Poll, Sync};
use super::peer::Peer::{
    DeepSpeed, Gloo, OpenMpi, OpenMpiUnpinned, PyTorch, PyTorchIn, PyTorchOverOpenMpi,
    Transformers, TransformersOverGloo, Zentorch,
};
use super::peer::{GlooMode, Peer};

const SIZES: &[Size] =
    &[Size(8), Size(1 << 10), Size(64 << 10), Size(1 << 20), Size(16 << 20), Size(64 << 20)];
const NO_TARGET: Target = Target::AtEachSize(&[]);
const NO_DATA: &[Size] = &[Size(0)];
const DECODING_AND_PROMPT: &[Size] = &[Size(1), Size(256)];

const DEEPSEEK_V2: Gemm =
    Gemm { name: "deepseek-v2", groups: 20, n: 3072, k: 5120, most_rows: 512 };
const DEEPSEEK_V2_LITE: Gemm =
    Gemm { name: "deepseek-v2-lite", groups: 32, n: 2816, k: 2048, most_rows: 1024 };
/// Both sides are primes, so no tile or vector divides them.
const ODD: Gemm = Gemm { name: "odd", groups: 24, n: 3001, k: 2053, most_rows: 1024 };

#[rustfmt::skip]
const ROW_SWEEP: &[Size] = &[
    Size(1), Size(2), Size(3), Size(4), Size(6), Size(8), Size(12), Size(16), Size(24),
    Size(32), Size(48), Size(64), Size(96), Size(128),
];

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
    grouped_gemm(DEEPSEEK_V2),
    Case { sweep: ROW_SWEEP, ..grouped_gemm(DEEPSEEK_V2_LITE) },
    grouped_gemm(ODD),
    quantised_gemm(),
    moe_layer(),
    granite_experts(),
    granite_step(),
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
    Case::new(job, SIZES, peers, target)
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
    Case::new(job, sizes, &[OpenMpi], target)
}

/// Dispatch and combine on two ranks, at one size for low-latency mode and one for throughput.
const fn ep(transport: Transport, speed_ups: &'static [f64], metrics: &'static [Metric]) -> Case {
    const TOKENS: &[Size] = &[Size(128), Size(4096)];
    let (job, target) = (Job::Ep(transport.between(2)), Target::AtEachSize(speed_ups));
    Case { metrics, ..Case::new(job, TOKENS, &[PyTorch, PyTorchOverOpenMpi], target) }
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

const GROUPS: Metric = Metric::count("Groups", "groups");

const fn grouped_gemm(gemm: Gemm) -> Case {
    const RATES: &[Metric] = &[
        GROUPS,
        Metric::plain("Tenon's GB/s of weights", "weights_gb_s"),
        Metric::share("Share of the read ceiling", "weights_gb_s", "ceiling_gb_s"),
        Metric::plain("Tenon's GFLOP/s", "gflop_s"),
        Metric::share("Share of the FLOP ceiling", "gflop_s", "ceiling_gflop_s")
            .at_least(0.88, Size(128)),
    ];
    const ROWS: &[Size] = &[Size(1), Size(4), Size(16), Size(32), Size(64), Size(128), Size(512)];
    const PEERS: &[Peer] =
        &[PyTorchIn("f32"), PyTorchIn("bf16"), Zentorch("f32"), Zentorch("bf16")];
    const LEVEL: Target = Target::AtEverySize(1.0);
    let variants = &[Variant { weights: Packed, target: LEVEL }];
    Case { metrics: RATES, variants, ..Case::new(Job::GroupedGemm(gemm), ROWS, PEERS, LEVEL) }
}

/// Each format against Tenon's own bf16. Enough groups remain at 128 rows for 4-bit weights to
/// overflow the cache, as bf16 ones do.
const fn quantised_gemm() -> Case {
    const EIGHT_BITS: Target = Target::AtEachSize(&[1.6, 1.6, 1.6, 0.85]);
    const FOUR_BITS: Target = Target::AtEachSize(&[2.4, 2.4, 2.4, 0.85]);
    const FORMATS: &[Variant] = &[
        Variant { weights: Quantised("fp8"), target: EIGHT_BITS },
        Variant { weights: Quantised("int8"), target: EIGHT_BITS },
        Variant { weights: Quantised("int4"), target: FOUR_BITS },
        Variant { weights: Quantised("mxfp4"), target: FOUR_BITS },
    ];
    const ROWS: &[Size] = &[Size(1), Size(2), Size(4), Size(128)];
    let job = Job::GroupedGemm(Gemm { name: "quantised", most_rows: 1024, ..DEEPSEEK_V2 });
    Case { variants: FORMATS, metrics: &[GROUPS], ..Case::new(job, ROWS, &[], NO_TARGET) }
}

/// In the shape of DeepSeek-V2-Lite.
const fn moe_layer() -> Case {
    const RATES: &[Metric] = &[
        Metric::plain("Tenon's GB/s of weights", "weights_gb_s"),
        Metric::plain("Tenon's GFLOP/s", "gflop_s"),
    ];
    const TOKENS: &[Size] = &[Size(1), Size(4), Size(16), Size(128), Size(1024)];
    const PEERS: &[Peer] = &[Zentorch("f32"), Zentorch("bf16")];
    let job = Job::Layer(Layer { experts: 64, hidden: 2048, inner: 1408, top_k: 6 });
    const LEVEL: Target = Target::Overall { mean: 1.0, worst: Some(0.9) };
    let variants = &[Variant { weights: Packed, target: LEVEL }];
    Case { metrics: RATES, variants, ..Case::new(job, TOKENS, PEERS, LEVEL) }
}

const fn granite_experts() -> Case {
    const PEERS: &[Peer] = &[Transformers("eager"), Transformers("grouped_mm")];
    const INT4: &[Variant] =
        &[Variant { weights: Quantised("int4"), target: Target::AtEachSize(&[4.0]) }];
    let (job, target) = (Job::Granite(Granite::Experts), Target::AtEachSize(&[2.5, 1.8]));
    Case { variants: INT4, ..Case::new(job, DECODING_AND_PROMPT, PEERS, target) }
}

const fn granite_step() -> Case {
    const PEERS: &[Peer] =
        &[TransformersOverGloo("all_to_all"), TransformersOverGloo("all_reduce")];
    let job = Job::Granite(Granite::Step(Shm.between(2)));
    Case::new(job, DECODING_AND_PROMPT, PEERS, Target::AtEachSize(&[2.0, 1.6]))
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
    Case { metrics: COST, ..Case::new(job, SIZES, &[PyTorch], target) }
}

/// What Tenon adds to the least that `dist.all_reduce` can cost. Its driver times both.
const fn overhead() -> Case {
    const COST: &[Metric] = &[
        Metric::plain("A back end that does nothing", "idle_us"),
        Metric::micros("Added by Tenon", "added_us", 2.0),
        Metric::plain("Added, if that one returns a `Work`", "added_to_work_us"),
    ];
    let (job, target) = (Job::PyTorch(OVERHEAD, Shm.between(2)), NO_TARGET);
    Case { metrics: COST, ..Case::new(job, &[Size(8)], &[], target) }
}

const fn against_deepspeed() -> Case {
    let (job, target) =
        (Job::PyTorch(TENSOR_ALL_REDUCE, Shm.between(2)), Target::AtEachSize(&[1.0; 6]));
    Case::new(job, SIZES, &[DeepSpeed], target)
}

const fn ddp(transport: Transport) -> Case {
    let (job, target) = (Job::PyTorch(DDP, transport.between(2)), NO_TARGET);
    Case::new(job, &[Size(32)], &[PyTorch], target)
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
    /// The other forms of weights with which Tenon also runs.
    pub(crate) variants: &'static [Variant],
}

impl Case {
    pub(crate) const fn new(
        job: Job,
        sizes: &'static [Size],
        peers: &'static [Peer],
        target: Target,
    ) -> Self {
        Self { job, sizes, peers, target, metrics: &[], sweep: &[], variants: &[] }
    }
}

/// Tenon with other weights than plain bf16. Its speed-up is over the case's fastest peer or, in a
/// case with no peers, over Tenon with the plain weights.
pub(crate) struct Variant {
    pub(crate) weights: Weights,
    pub(crate) target: Target,
}

/// The speed-ups over the fastest peer that Tenon should reach.
pub(crate) enum Target {
    /// For the geometric mean over all sizes, and for the worst size.
    Overall { mean: f64, worst: Option<f64> },
    /// For the worst size.
    AtEverySize(f64),
    /// One for each size, in order. Sizes beyond the end of the list have no target.
    AtEachSize(&'static [f64]),
}
