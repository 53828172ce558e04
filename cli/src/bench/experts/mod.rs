//! What the benchmarks of grouped GEMM and of the expert layer share: their flags, their random
//! operands, and their way of timing a call on the CPU.

mod matrices;
mod random;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::value_parser;
use indicatif::ProgressBar;
use rayon::prelude::*;
use serde_json::{Value, json};
use tenon::gemm::{Format, Weights};
use tenon::{DType, Float};
use tenon_cpu_kernels::gemm::ext::WeightsExt;
use tenon_cpu_kernels::threads;

pub(super) use self::matrices::{Matrices, Shape};
pub(super) use self::random::{filled, random};

/// The timed calls of a measurement. One more comes first, to warm up.
pub(super) const CALLS: usize = 5;
/// What most GPTQ and AWQ checkpoints have.
const GROUP_SIZE: usize = 128;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Options {
    /// The type of the rows and of the results, and without --format of the weights: f32, f16 or bf16
    #[arg(long, default_value = "bf16")]
    pub(super) dtype: DType,

    /// Stores the weights quantised
    #[arg(long)]
    format: Option<FormatName>,

    /// With int4, the weights of a row that share a scale [default: 128]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    group_size: Option<u32>,

    /// With int4, gives each scale a zero point
    #[arg(long)]
    zero_points: bool,

    /// Packs the weights beforehand
    #[arg(long)]
    pub(super) packed: bool,

    /// The threads to use [default: one for each processor]
    #[arg(long, value_parser = value_parser!(u16).range(1..=4096))]
    threads: Option<u16>,

    /// Prints a JSON object for each size
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum FormatName {
    Fp8,
    Int8,
    Int4,
    Mxfp4,
}

impl Options {
    /// `None` if the weights are not quantised.
    pub(super) fn format(&self) -> Result<Option<Format>> {
        let Self { format, group_size, zero_points, .. } = *self;
        ensure!(
            format == Some(FormatName::Int4) || (group_size.is_none() && !zero_points),
            "--group-size and --zero-points need --format int4"
        );
        let group_size = group_size.map_or(GROUP_SIZE, |size| size as usize);
        Ok(format.map(|name| match name {
            FormatName::Fp8 => Format::Fp8,
            FormatName::Int8 => Format::Int8,
            FormatName::Int4 => Format::Int4 { group_size, zero_points },
            FormatName::Mxfp4 => Format::Mxfp4,
        }))
    }

    /// Runs `body` on Tenon's own pool, as a user's calls do, with as many threads as were asked for.
    pub(super) fn on_threads<R>(&self, body: impl FnOnce() -> R) -> R {
        threads::with(self.threads.map_or_else(threads::count, usize::from), None, body)
    }

    /// For the heading of a table, such as `bf16 with int4 weights, packed`.
    pub(super) fn types(&self) -> Result<String> {
        let weights = self.format()?.map(|format| format!(" with {format} weights"));
        let packed = if self.packed { ", packed" } else { "" };
        Ok(format!("{}{}{packed}", self.dtype, weights.unwrap_or_default()))
    }

    /// A line of JSON, with a benchmark's own `fields` and those that repeat these options.
    pub(super) fn json_line(&self, mut fields: Value) -> Result<String> {
        let format = self.format()?;
        let (group_size, zero_points) = match format {
            Some(Format::Int4 { group_size, zero_points }) => (Some(group_size), zero_points),
            _ => (None, false),
        };
        fields["dtype"] = json!(self.dtype.to_string());
        fields["format"] = json!(format.map(|format| format.to_string()));
        fields["group_size"] = json!(group_size);
        fields["zero_points"] = json!(zero_points);
        fields["packed"] = json!(self.packed);
        fields["threads"] = json!(threads::count());
        Ok(fields.to_string())
    }
}

/// For the heading of a table, such as `2 threads`.
pub(super) fn describe_threads() -> String {
    match threads::count() {
        1 => "1 thread".into(),
        count => format!("{count} threads"),
    }
}

/// Makes the warm-up call and the timed ones, each with its number, from 0. Returns the number and
/// the seconds of the timed call that is the median.
pub(super) fn median_call(
    progress: &ProgressBar,
    mut call: impl FnMut(usize) -> Result<()>,
) -> Result<(usize, f64)> {
    let mut times = Vec::with_capacity(1 + CALLS);
    for number in 0..=CALLS {
        let start = Instant::now();
        call(number)?;
        times.push((number, start.elapsed().as_secs_f64()));
        progress.inc(1);
    }
    let timed = &mut times[1..];
    timed.sort_by(|a, b| a.1.total_cmp(&b.1));
    Ok(timed[CALLS / 2])
}

/// The bytes of the values, the scales and the zero points.
pub(super) fn stored_bytes<T: Float>(weights: Weights<'_, T>) -> usize {
    weights.bytes().iter().map(|part| part.len()).sum()
}

/// Takes a `dyn` function so that rayon's code is compiled once, and not for each element type.
pub(super) fn sum_in_parallel(terms: usize, term: &(dyn Fn(usize) -> usize + Sync)) -> usize {
    (0..terms).into_par_iter().map(term).sum()
}

/// The most that rounding an `f32` to `T` changes it: relatively, and absolutely among subnormals.
pub(super) fn rounding<T: Float>() -> (f64, f64) {
    match T::DTYPE {
        DType::Bf16 => (2f64.powi(-8), 0.0),
        DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
        _ => (0.0, 0.0),
    }
}
