//! Timing collectives and point-to-point calls over a range of sizes.

mod data;
mod measure;
mod report;
mod resident;
mod workload;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use tenon::{Config, DType, Group, Op, bf16, f16};
use tenon_bootstrap::parse_size;

use self::data::Number;
use self::report::Report;
use self::workload::{Benchmark, Workload};
use super::job;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// The collective to time
    #[arg(required = true)]
    benchmark: Option<Benchmark>,

    #[command(flatten)]
    job: job::Args,

    /// The sizes of the largest buffer in bytes; K, M and G are powers of 1024
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "8,1K,64K,1M,16M,64M")]
    sizes: Vec<usize>,

    /// The element type
    #[arg(long, default_value = "f32")]
    dtype: DType,

    /// The reduction
    #[arg(long, default_value = "sum")]
    op: Op,

    /// The algorithm to use wherever it fits
    #[arg(long)]
    algorithm: Option<String>,

    /// Calls in a batch [default: 300 up to 64K, 40 up to 1M, and then 4]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    iters: Option<u32>,
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let bench = match args.dtype {
        DType::F32 => bench::<f32>,
        DType::F64 => bench::<f64>,
        DType::F16 => bench::<f16>,
        DType::Bf16 => bench::<bf16>,
        DType::I8 => bench::<i8>,
        DType::I16 => bench::<i16>,
        DType::I32 => bench::<i32>,
        DType::I64 => bench::<i64>,
        DType::U8 => bench::<u8>,
        DType::U16 => bench::<u16>,
        DType::U32 => bench::<u32>,
        DType::U64 => bench::<u64>,
        other => anyhow::bail!("there is no benchmark for {other}"),
    };
    let benchmark = args.benchmark.context("name a benchmark, such as all-reduce")?;
    let mut config = Config::new();
    if let Some(algorithm) = &args.algorithm {
        config = config.set("algorithm", algorithm)?;
    }
    args.job.run(config, |world| bench(world, benchmark, args))
}

fn bench<T: Number>(mut world: Group, benchmark: Benchmark, args: &Args) -> Result<()> {
    ensure!(
        world.size() > 1 || !benchmark.is_point_to_point(),
        "{benchmark} needs two ranks; pass -n 2"
    );
    let sizes = if benchmark == Benchmark::Barrier { &[0] } else { &args.sizes[..] };
    let gpu = args.job.device.open(&world)?;
    let stream = gpu.as_ref().map(|gpu| &gpu.stream);
    let report =
        Report::new(&world, benchmark, args, gpu.as_ref(), sizes.len() * measure::BATCHES)?;
    let mut wrong = 0;
    for &size in sizes {
        let mut workload = Workload::<T>::new(benchmark, args.op, size, &world, stream)?;
        let measured = measure::measure(&mut world, &mut workload, args.iters, || report.tick())?;
        wrong += measured.wrong;
        report.row(&measured)?;
    }
    ensure!(wrong == 0 || world.rank() > 0, "{wrong} elements were wrong");
    Ok(())
}
