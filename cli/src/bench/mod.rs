//! `tenon bench`: its arguments, and starting its ranks.

mod data;
mod measure;
mod report;
mod workload;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use tenon::{Config, DType, Group, Op, bf16, f16};
use tenon_transport_core::parse_size;

use self::data::Number;
use self::report::Report;
use self::workload::{Benchmark, Workload};
use crate::launch::{Job, Layout, Nodes};

/// Times a collective, and checks its results
///
/// With -n it starts its own ranks. Without, it is one rank of a job that a launcher started.
/// A time is the median of 7 batches after one to warm up, and a batch's is the slowest rank's mean.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to time
    benchmark: Benchmark,

    /// Start this many ranks on this host
    #[arg(short = 'n', long, value_name = "N")]
    ranks: Option<u16>,

    /// Pretend that the ranks are on K nodes, or on nodes of given sizes such as 3+1
    #[arg(long, value_name = "K", requires = "ranks")]
    simulate_nodes: Option<Nodes>,

    /// The transport, or a list of them such as shm,tcp
    #[arg(long)]
    transport: Option<String>,

    /// The network interface, by name or address
    #[arg(long)]
    interface: Option<String>,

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

    /// The longest that any call waits, such as 30s
    #[arg(long)]
    timeout: Option<String>,

    /// Leave the ranks that -n starts to the scheduler, instead of pinning each to a CPU
    #[arg(long, requires = "ranks")]
    no_pin: bool,

    /// Print one JSON object for each size instead of a table
    #[arg(long)]
    json: bool,

    /// This is one of the ranks that -n started.
    #[arg(long, hide = true)]
    launched: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let config = config(&args)?;
    if let Some(ranks) = args.ranks.filter(|_| !args.launched) {
        // A world of one finds a misspelt setting once, rather than once for each rank.
        tenon::connect(config.rank(0).size(1))?;
        let mut arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
        arguments.insert(1, "--launched".into());
        return Job::of_this_program(Layout::new(ranks, args.simulate_nodes)?, arguments)?.run();
    }
    let world = tenon::connect(config)?;
    if args.launched && !args.no_pin {
        measure::pin(world.rank(), world.size());
    }
    match args.dtype {
        DType::F32 => bench::<f32>(world, &args),
        DType::F64 => bench::<f64>(world, &args),
        DType::F16 => bench::<f16>(world, &args),
        DType::Bf16 => bench::<bf16>(world, &args),
        DType::I8 => bench::<i8>(world, &args),
        DType::I16 => bench::<i16>(world, &args),
        DType::I32 => bench::<i32>(world, &args),
        DType::I64 => bench::<i64>(world, &args),
        DType::U8 => bench::<u8>(world, &args),
        DType::U16 => bench::<u16>(world, &args),
        DType::U32 => bench::<u32>(world, &args),
        DType::U64 => bench::<u64>(world, &args),
        other => anyhow::bail!("there is no benchmark for {other}"),
    }
}

fn config(args: &Args) -> tenon::Result<Config> {
    let Args { transport, interface, algorithm, timeout, .. } = args;
    [
        ("transport", transport),
        ("interface", interface),
        ("algorithm", algorithm),
        ("timeout", timeout),
    ]
    .into_iter()
    .filter_map(|(key, value)| Some((key, value.as_ref()?)))
    .try_fold(Config::new(), |config, (key, value)| config.set(key, value))
}

fn bench<T: Number>(mut world: Group, args: &Args) -> Result<ExitCode> {
    let benchmark = args.benchmark;
    ensure!(
        world.size() > 1 || !benchmark.is_point_to_point(),
        "{benchmark} needs two ranks; pass -n 2"
    );
    let sizes = if benchmark == Benchmark::Barrier { &[0] } else { &args.sizes[..] };
    let report = Report::new(&world, args, sizes.len() * measure::BATCHES)?;
    let mut wrong = 0;
    for &size in sizes {
        let mut workload = Workload::<T>::new(benchmark, args.op, size, &world)?;
        let measured = measure::measure(&mut world, &mut workload, args.iters, || report.tick())?;
        wrong += measured.wrong;
        report.row(&measured)?;
    }
    ensure!(wrong == 0 || world.rank() > 0, "{wrong} elements were wrong");
    Ok(ExitCode::SUCCESS)
}
