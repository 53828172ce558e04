//! The grouped GEMM benchmark on a GPU. Calls are timed by events, and compared with the bandwidth
//! of a device-to-device copy.

use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use tenon::gemm::Format;
use tenon::gpu::gemm::{Gemm, Layout, Weights};
use tenon::gpu::{GpuBuffer, Stream, Vendor};
use tenon::{DType, E4m3, E4m3Fnuz, Float, Fp8Format};

use super::Args;
use super::workload::{Rows, Sums, Workload};
use crate::bench::device::{BenchGpu, Timer};
use crate::bench::experts::{Matrices, Shape, stored_bytes};

/// The timed calls of a measurement.
const CALLS: usize = 21;
/// Untimed calls before those, which also let the host get ahead of the GPU.
const WARM_UP: usize = 5;
/// At least twice the L2 cache of any GPU.
const BEYOND_CACHE: usize = 256 << 20;

/// Returns the number of wrong elements.
pub(super) fn bench<T: Float>(args: &Args) -> Result<usize> {
    ensure!(!args.options.packed, "--packed is for the CPU; a GPU reads weights as they lie");
    let format = args.options.format()?;
    if let Some(format) = format.filter(|&format| format != Format::Fp8) {
        bail!("a GPU lacks {format} weights; use --format fp8, or --device cpu");
    }
    let has_fp8 = format.is_some() || args.fp8_rows;
    match args.kernel.as_deref() {
        Some(name @ ("cublas" | "host-layout")) if has_fp8 => {
            bail!("{name} has no grouped GEMM in FP8; use --kernel tenon")
        }
        Some("tenon" | "cublas" | "host-layout") | None => {}
        Some(name) => bail!("no kernel `{name}` runs on a GPU; try tenon, cublas, host-layout"),
    }
    let shape = args.shape()?;
    let gpu = BenchGpu::open(0)?;
    let (stream, vendor) = (&gpu.stream, gpu.stream.gpu().vendor());
    // A layout on the host goes to cuBLAS where there is one, and otherwise to Tenon's own kernels.
    let for_host_layout = if vendor == Vendor::Nvidia { "cublas" } else { "host-layout" };
    let default = if T::DTYPE == DType::F32 && !has_fp8 { for_host_layout } else { "tenon" };
    let kernel = args.kernel.as_deref().unwrap_or(default);
    ensure!(
        ["tenon", for_host_layout].contains(&kernel),
        "{kernel} does not run on {vendor}'s GPUs; try tenon, {for_host_layout}"
    );
    let mut gemm = Gemm::new(stream)?;

    let matrices = Matrices::<T>::random("the weights", shape, format)?;
    let bytes = stored_bytes(matrices.weights()?);
    // No call may find its weights in the cache. So weights that would fit there are uploaded
    // several times, and calls use the copies in turn. `copy_gb_s` flushes the cache before the first.
    let copies = BEYOND_CACHE.div_ceil(bytes).min(WARM_UP + CALLS);
    let copies = 0..gpu.timer.as_ref().map_or(1, |_| copies);
    let copies = copies.map(|_| OnGpu::weights(stream, &matrices)).collect::<Result<Vec<_>>>()?;

    let report = Report { args, gpu: &gpu, shape, bytes, kernel };
    report.heading()?;
    let mut all_wrong = 0;
    for &m in &args.m {
        let mut workload = Workload::<T>::new(shape, m, args.fp8_rows)?;
        let (x, mut y) = (OnGpu::rows(stream, &workload.x)?, stream.upload(&workload.y)?);
        let offsets = stream.upload(&workload.offsets)?;
        let layout = match kernel {
            "tenon" => Layout::contiguous(&offsets),
            _ => tenon::gemm::Layout::contiguous(&workload.offsets).into(),
        };
        let mut multiply = |call: usize| {
            let weights = copies[call % copies.len()].as_weights(shape)?;
            match &x {
                OnGpu::Plain(x) => gemm.grouped(x, weights, layout, &mut y),
                OnGpu::Fp8(x, scales) => gemm.grouped_fp8(x, scales, weights, layout, &mut y),
                OnGpu::Fnuz(x, scales) => gemm.grouped_fp8(x, scales, weights, layout, &mut y),
            }
        };
        let speed = match &gpu.timer {
            Some(timer) => Some(Speed {
                copy_gb_s: copy_gb_s(stream, timer)?,
                seconds: time(stream, timer, multiply)?,
            }),
            None => multiply(0).map(|()| None)?,
        };
        workload.y = stream.download(&y)?;
        let sums = if format.is_some() && args.fp8_rows { Sums::Narrow } else { Sums::Truncated };
        let wrong = workload.count_wrong(&matrices, sums);
        report.row(m, speed, wrong)?;
        all_wrong += wrong;
    }
    Ok(all_wrong)
}

/// Rows or weights in device memory.
enum OnGpu<T> {
    Plain(GpuBuffer<T>),
    /// Values and their scales.
    Fp8(GpuBuffer<E4m3>, GpuBuffer<f32>),
    Fnuz(GpuBuffer<E4m3Fnuz>, GpuBuffer<f32>),
}

impl<T: Float> OnGpu<T> {
    fn rows(stream: &Stream, rows: &Rows<T>) -> Result<Self> {
        Ok(match rows {
            Rows::Plain(x) => Self::Plain(stream.upload(x)?),
            Rows::Fp8 { values, scales } => Self::fp8(stream, values, scales)?,
        })
    }

    fn weights(stream: &Stream, matrices: &Matrices<T>) -> Result<Self> {
        Ok(match matrices.fp8() {
            Some((values, scales)) => Self::fp8(stream, values, scales)?,
            None => {
                Self::Plain(stream.upload(matrices.plain().context("a GPU lacks the format")?)?)
            }
        })
    }

    /// Uploads the same numbers in the GPU's own variant of FP8.
    fn fp8(stream: &Stream, values: &[E4m3], scales: &[f32]) -> Result<Self> {
        if stream.gpu().fp8_format() == Fp8Format::E4m3 {
            return Ok(Self::Fp8(stream.upload(values)?, stream.upload(scales)?));
        }
        // Half of any finite e4m3 number is exactly an FNUZ one.
        let halves = Vec::from_iter(values.iter().map(|it| E4m3Fnuz::from_f32(it.to_f32() / 2.0)));
        let scales = Vec::from_iter(scales.iter().map(|scale| scale * 2.0));
        Ok(Self::Fnuz(stream.upload(&halves)?, stream.upload(&scales)?))
    }

    fn as_weights(&self, Shape { groups, n, k }: Shape) -> tenon::Result<Weights<'_, T>> {
        match self {
            Self::Plain(values) => Weights::new(values, groups, n, k),
            Self::Fp8(values, scales) => Weights::fp8(values, scales, groups, n, k),
            Self::Fnuz(values, scales) => Weights::fp8_fnuz(values, scales, groups, n, k),
        }
    }
}

#[derive(Clone, Copy)]
struct Speed {
    seconds: f64,
    copy_gb_s: f64,
}

/// The bandwidth of memory, counting the bytes that a copy reads and those that it writes.
fn copy_gb_s(stream: &Stream, timer: &Timer) -> Result<f64> {
    const BYTES: usize = 2 * BEYOND_CACHE;
    let (from, mut to) = (stream.zeros::<u8>(BYTES)?, stream.zeros(BYTES)?);
    Ok(2.0 * BYTES as f64 / time(stream, timer, |_| stream.copy(&mut to, &from))? / 1e9)
}

/// The median of the seconds that the GPU spends on each call, when they are queued back to back.
fn time(
    stream: &Stream,
    timer: &Timer,
    mut call: impl FnMut(usize) -> tenon::Result<()>,
) -> Result<f64> {
    let ends = (0..WARM_UP + CALLS).map(|_| timer.event());
    let ends = ends.collect::<Result<Vec<_>, _>>()?;
    for (index, end) in ends.iter().enumerate() {
        call(index)?;
        end.record(stream)?;
    }
    stream.synchronize()?;
    let times = ends[WARM_UP - 1..].windows(2).map(|pair| pair[1].since(&pair[0]));
    let mut times = times.collect::<Result<Vec<_>, _>>()?;
    times.sort();
    Ok(times[CALLS / 2].as_secs_f64())
}

struct Report<'a> {
    args: &'a Args,
    gpu: &'a BenchGpu,
    shape: Shape,
    /// Of the weights, as they are stored.
    bytes: usize,
    kernel: &'a str,
}

impl Report<'_> {
    fn heading(&self) -> Result<()> {
        let Self { args, gpu, shape: Shape { groups, n, k }, kernel, .. } = *self;
        if args.options.json {
            return Ok(());
        }
        let (types, name) = (args.types()?, gpu.name());
        let note = if gpu.timer.is_none() { "; the driver is a stand-in, so no times" } else { "" };
        let [m, time, speed, read, share, ceiling, wrong] =
            ["m", "time (µs)", "GFLOP/s", "weights (GB/s)", "share", "of a copy (GB/s)", "wrong"];
        writeln!(
            io::stdout(),
            "# grouped-gemm of {types}: {groups} × {n} × {k}, {kernel} on {name}{note}\n\
             #{m:>6} {time:>12} {speed:>9} {read:>15} {share:>6} {ceiling:>17} {wrong:>6}"
        )?;
        Ok(())
    }

    fn row(&self, m: u32, speed: Option<Speed>, wrong: usize) -> Result<()> {
        let Self { args, gpu, shape: Shape { groups, n, k }, bytes, kernel } = *self;
        let time_us = speed.map(|speed| speed.seconds * 1e6);
        let billions_a_second = speed.map(|speed| (groups * n * k) as f64 / speed.seconds / 1e9);
        let gflop_s = billions_a_second.map(|rate| rate * 2.0 * f64::from(m));
        let gb_s = speed.map(|speed| bytes as f64 / speed.seconds / 1e9);
        let ceiling = speed.map(|speed| speed.copy_gb_s);
        let share = gb_s.zip(ceiling).map(|(gb_s, ceiling)| gb_s / ceiling);
        if args.options.json {
            let row = serde_json::json!({
                "benchmark": "grouped-gemm",
                "device": "cuda",
                "gpu": gpu.name(),
                "architecture": gpu.stream.gpu().architecture().to_string(),
                "stand_in": gpu.timer.is_none(),
                "groups": groups,
                "m": m,
                "n": n,
                "k": k,
                "dtype": args.options.dtype.to_string(),
                "format": args.options.format()?.map(|format| format.to_string()),
                "fp8_rows": args.fp8_rows,
                "kernel": kernel,
                "time_us": time_us,
                "gflop_s": gflop_s,
                "weights_gb_s": gb_s,
                "ceiling_gb_s": ceiling,
                "share": share,
                "wrong": wrong,
            });
            return Ok(writeln!(io::stdout(), "{row}")?);
        }
        let [time_us, gflop_s, gb_s, ceiling] = [time_us, gflop_s, gb_s, ceiling]
            .map(|figure| figure.map_or("-".into(), |figure| format!("{figure:.1}")));
        let share = share.map_or("-".into(), |share| format!("{:.0}%", share * 100.0));
        writeln!(
            io::stdout(),
            "{m:>7} {time_us:>12} {gflop_s:>9} {gb_s:>15} {share:>6} {ceiling:>17} {wrong:>6}"
        )?;
        Ok(())
    }
}
