//! `tenon bench grouped-gemm`: times grouped GEMM, and compares it with the machine's peak speeds.

mod ceilings;
mod gpu;
mod report;
mod workload;

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use tenon::gemm::PackedWeights;
use tenon::{DType, Float, bf16, f16};
use tenon_cpu_kernels::gemm::ext::{Kernel, WeightsExt};

use self::ceilings::Ceilings;
use self::report::Report;
use self::workload::{Sums, Workload};
use super::device::Device;
use super::experts::{self, CALLS, Matrices, Options, Shape};
use super::progress;

/// Times the experts' multiplications Y = X · Wᵀ in one process
///
/// A time is the median of 5 calls after one to warm up. Every row and every column of every
/// group's result is sampled, and checked against a sum in f64. On a GPU it is the median of 21,
/// which never find their weights in its cache.
#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// Takes the groups, N and K of this model's gate and up projections
    #[arg(long, conflicts_with_all = ["groups", "n", "k"])]
    model: Option<Model>,

    /// The ranks among which the model's experts are shared [default: 1]
    #[arg(long, requires = "model", value_parser = value_parser!(u32).range(1..))]
    tp_size: Option<u32>,

    /// The number of weight matrices
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u32).range(1..))]
    groups: u32,

    /// The rows of a weight matrix
    #[arg(long, default_value_t = 2816, value_parser = value_parser!(u32).range(1..))]
    n: u32,

    /// The columns of a weight matrix
    #[arg(long, default_value_t = 2048, value_parser = value_parser!(u32).range(1..))]
    k: u32,

    /// The rows in each group
    #[arg(long, value_delimiter = ',', default_value = "1,16,128", value_parser = value_parser!(u32).range(1..))]
    m: Vec<u32>,

    /// Rounds the rows to FP8 with a scale for each 128 values, as an FP8 dispatch gives them
    #[arg(long)]
    fp8_rows: bool,

    /// Where to multiply
    #[arg(long, default_value = "cpu")]
    device: Device,

    /// The instruction set, such as avx2; on a GPU, tenon, or with the groups' sizes on the host,
    /// NVIDIA's cublas or AMD's host-layout [default: the fastest that this processor has; tenon,
    /// or the other for f32]
    #[arg(long)]
    kernel: Option<String>,

    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Model {
    DeepseekV2,
    DeepseekV2Lite,
}

impl Args {
    fn shape(&self) -> Result<Shape> {
        let (experts, n, k) = match self.model {
            Some(Model::DeepseekV2) => (160, 3072, 5120),
            Some(Model::DeepseekV2Lite) => (64, 2816, 2048),
            None => (self.groups, self.n, self.k),
        };
        let ranks = self.tp_size.unwrap_or(1);
        ensure!(
            experts.is_multiple_of(ranks),
            "--tp-size {ranks} does not divide the model's {experts} experts; choose one that does"
        );
        Ok(Shape { groups: (experts / ranks) as usize, n: n as usize, k: k as usize })
    }

    /// For the heading of a table, such as `bf16 with fp8 weights, rows in fp8`.
    fn types(&self) -> Result<String> {
        Ok(self.options.types()? + if self.fp8_rows { ", rows in fp8" } else { "" })
    }

    fn kernel<T: Float>(&self) -> Result<&'static Kernel> {
        let Some(name) = &self.kernel else { return Ok(Kernel::best::<T>()) };
        Kernel::available::<T>().find(|kernel| kernel.name() == name).with_context(|| {
            let names: Vec<_> = Kernel::available::<T>().map(Kernel::name).collect();
            format!("no kernel `{name}` for {} runs here; try {}", T::DTYPE, names.join(", "))
        })
    }
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let bench = match args.options.dtype {
        DType::F32 => bench::<f32>,
        DType::F16 => bench::<f16>,
        DType::Bf16 => bench::<bf16>,
        other => bail!("grouped GEMM takes f32, f16 or bf16, not {other}"),
    };
    args.options.on_threads(|| bench(args))?;
    Ok(ExitCode::SUCCESS)
}

fn bench<T: Float>(args: &Args) -> Result<()> {
    let wrong = match args.device {
        Device::Cpu => on_cpu::<T>(args)?,
        Device::Gpu => gpu::bench::<T>(args)?,
    };
    ensure!(wrong == 0, "{wrong} elements were wrong");
    Ok(())
}

/// Returns the number of wrong elements.
fn on_cpu<T: Float>(args: &Args) -> Result<usize> {
    let (shape, kernel) = (args.shape()?, args.kernel::<T>()?);
    let w = Matrices::<T>::random("the weights", shape, args.options.format()?)?;
    let plain = w.weights()?.with_kernel(kernel);
    let plain = plain.context("the kernel is for another type")?;
    let packed = args.options.packed.then(|| PackedWeights::new(plain)).transpose()?;
    let weights = packed.as_ref().map_or(plain, PackedWeights::weights);

    let progress = progress::bar(args.m.len() * (1 + CALLS), "calls");
    let report = Report::new(args, shape, experts::stored_bytes(weights), kernel, &progress)?;
    let mut all_wrong = 0;
    for &m in &args.m {
        let mut workload = Workload::new(shape, m, args.fp8_rows)?;
        let (_, seconds) = experts::median_call(&progress, |_| workload.multiply(weights))?;
        // The ceilings are measured again for each row count, because a shared machine's speed
        // changes from second to second.
        let ceilings = Ceilings::measure(&weights.bytes(), kernel)?;
        let wrong = workload.count_wrong(&w, Sums::Rounded);
        report.row(m, seconds, ceilings, wrong)?;
        all_wrong += wrong;
    }
    Ok(all_wrong)
}
