//! `tenon bench ep`: timing dispatch and combine, by the method of the benchmark of MoRI, AMD's
//! library for expert parallelism.

mod batch;
mod check;
mod measure;
mod memory;
mod report;
mod routing;
mod workload;

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use tenon::ep::{Host, Mode};
use tenon::{DType, Float, Group, IbgdaMode, Registry, bf16, f16};

use self::memory::{Clock, GpuClock, Memory};
use self::report::Report;
use self::workload::Workload;
use super::device::{BenchGpu, Device};
use super::job;
use super::transports::Transports;

/// Times the dispatch and combine of a mixture-of-experts layer, and checks their results
///
/// Each token picks distinct experts uniformly. One round is checked and four warm up. In the
/// rest, the ranks start each phase together. On a GPU a phase is timed by events, with a cold
/// cache, and the copy is from device to device.
#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    #[command(flatten)]
    job: job::Args,

    /// Where the data lies
    #[arg(long, default_value = "cpu")]
    device: Device,

    #[command(flatten)]
    shape: Shape,

    /// throughput or low-latency [default: the one that suits the number of tokens]
    #[arg(long)]
    mode: Option<Mode>,

    /// The type of the tokens: f32, f16 or bf16
    #[arg(long, default_value = "bf16")]
    dtype: DType,

    /// Dispatch as FP8, with a scale for each 128 values
    #[arg(long)]
    fp8: bool,

    /// Timed rounds
    #[arg(long, default_value = "9", value_parser = up_to(1 << 20))]
    iters: usize,
}

/// The size of the layer. The limits keep products of these numbers from overflowing.
#[derive(Clone, Copy, clap::Args)]
struct Shape {
    /// Tokens on each rank
    #[arg(long, default_value = "128", value_parser = up_to(1 << 24))]
    tokens: usize,

    /// Values in a token
    #[arg(long, default_value = "7168", value_parser = up_to(1 << 24))]
    hidden: usize,

    /// Experts on all ranks together
    #[arg(long, default_value = "256", value_parser = up_to(1 << 20))]
    experts: usize,

    /// Experts that each token picks
    #[arg(long, default_value = "8", value_parser = up_to(1 << 10))]
    top_k: usize,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

pub(super) fn run(args: &Args, registry: &Registry) -> Result<ExitCode> {
    let Shape { experts, top_k, .. } = args.shape;
    ensure!(
        top_k <= experts,
        "a token cannot pick {top_k} of {experts} experts; lower --top-k or raise --experts"
    );
    let bench = match args.dtype {
        DType::F32 => bench::<f32>,
        DType::F16 => bench::<f16>,
        DType::Bf16 => bench::<bf16>,
        other => bail!("tokens cannot be {other}; pass --dtype f32, f16 or bf16"),
    };
    args.job.run(registry, None, &|world| bench(world, args, registry))
}

fn bench<T: Float>(mut world: Group, args: &Args, registry: &Registry) -> Result<()> {
    match args.device.open(&world)? {
        None if Transports::to(&world, 0..world.size()).ibgda_mode == Some(IbgdaMode::Direct) => {
            bail!("only kernels post directly; pass --device gpu, or --ibgda-mode proxy")
        }
        None => bench_in::<T, _>(&mut world, args, registry, Host, Some(Host), None),
        Some(gpu) => {
            let clock =
                gpu.timer.as_ref().map(|timer| GpuClock::new(&gpu.stream, timer)).transpose()?;
            bench_in::<T, _>(&mut world, args, registry, gpu.stream.clone(), clock, Some(&gpu))
        }
    }
}

fn bench_in<T: Float, S: Memory>(
    world: &mut Group,
    args: &Args,
    registry: &Registry,
    memory: S,
    clock: Option<impl Clock>,
    gpu: Option<&BenchGpu>,
) -> Result<()> {
    let mut workload = Workload::<T, S>::new(world, args, memory)?;
    let measured = measure::measure(world, &mut workload, clock, args, registry)?;
    if world.rank() == 0 {
        Report::new(world, args, workload.mode(), gpu, &measured).print()?;
        ensure!(measured.wrong == 0, "{} elements were wrong", measured.wrong);
    }
    Ok(())
}
