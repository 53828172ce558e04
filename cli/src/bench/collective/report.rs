//! What rank 0 prints: a table or JSON, a row at a time, and progress on a terminal.

use std::io::{self, Write};

use indicatif::ProgressBar;
use tenon::{DType, Group};

use super::Args;
use super::benchmark::Benchmark;
use super::measure::Measured;
use crate::bench::device::BenchGpu;
use crate::bench::transports::Transports;
use crate::bench::{job, progress};

pub(super) struct Report {
    benchmark: Benchmark,
    dtype: DType,
    ranks: usize,
    /// The transports between rank 0 and the ranks that it is timed with.
    transports: Transports,
    is_on_gpu: bool,
    /// False on a GPU that has no timer, where the host's times would mean nothing either.
    is_timed: bool,
    format: Format,
    progress: ProgressBar,
}

enum Format {
    Table,
    Json,
    Silent,
}

impl Report {
    /// Prints the heading.
    pub(super) fn new(
        world: &Group,
        benchmark: Benchmark,
        args: &Args,
        gpu: Option<&BenchGpu>,
        batches: usize,
    ) -> io::Result<Self> {
        let &Args { dtype, op, job: job::Args { json, .. }, .. } = args;
        let ranks = world.size();
        let is_timed = gpu.is_none_or(|gpu| gpu.timer.is_some());
        let first = if benchmark.is_point_to_point() || ranks == 1 { ranks - 1 } else { 1 };
        let transports = Transports::to(world, first..ranks);

        let (format, progress) = match world.rank() {
            0 => {
                (if json { Format::Json } else { Format::Table }, progress::bar(batches, "batches"))
            }
            _ => (Format::Silent, ProgressBar::hidden()),
        };
        if let Format::Table = format {
            let op = if benchmark.reduces() { format!(", {op}") } else { String::new() };
            let plural = if ranks == 1 { "" } else { "s" };
            let place =
                gpu.map(|gpu| format!(", in the memory of {}", gpu.name())).unwrap_or_default();
            writeln!(
                io::stdout(),
                "# {benchmark} of {dtype}{op}: {ranks} rank{plural} over {transports}{place}"
            )?;
            if !is_timed {
                writeln!(io::stdout(), "# the driver is a stand-in, so there are no times")?;
            }
            let path = if gpu.is_some() { "  path" } else { "" };
            let [size, count, algorithm, time, speed, bus, wrong] = [
                "size (B)",
                "count",
                "algorithm",
                "time (µs)",
                "algbw (GB/s)",
                "busbw (GB/s)",
                "wrong",
            ];
            writeln!(
                io::stdout(),
                "#{size:>11} {count:>11}  {algorithm:<18} {time:>12} {speed:>13} {bus:>13} {wrong:>6}{path}"
            )?;
        }
        Ok(Self {
            benchmark,
            dtype,
            ranks,
            transports,
            is_on_gpu: gpu.is_some(),
            is_timed,
            format,
            progress,
        })
    }

    pub(super) fn tick(&self) {
        self.progress.inc(1);
    }

    pub(super) fn row(&self, measured: &Measured) -> io::Result<()> {
        let &Measured { bytes, time_us, enqueue_us, algorithm, ref paths, wrong } = measured;
        let (count, algorithm) =
            (bytes / self.dtype.size(), algorithm.map_or("send", |a| a.name()));
        let time_us = self.is_timed.then_some(time_us);
        let speed = time_us.map(|time_us| bytes as f64 / time_us / 1e3);
        let bus = speed.map(|speed| speed * self.benchmark.bus_factor(self.ranks));
        let path = paths.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let path = Some(path).filter(|path| !path.is_empty());
        let line = match self.format {
            Format::Table => {
                let [time, speed, bus] = [time_us, speed, bus]
                    .map(|figure| figure.map_or("-".into(), |figure| format!("{figure:.2}")));
                let path = path.map(|path| format!("  {path}")).unwrap_or_default();
                format!(
                    "{bytes:>12} {count:>11}  {algorithm:<18} {time:>12} {speed:>13} {bus:>13} {wrong:>6}{path}"
                )
            }
            Format::Json => serde_json::json!({
                "benchmark": self.benchmark.to_string(),
                "ranks": self.ranks,
                "dtype": self.dtype.to_string(),
                "bytes": bytes,
                "count": count,
                "time_us": time_us,
                "enqueue_us": (self.is_on_gpu && self.is_timed).then_some(enqueue_us),
                "algbw_gb_s": speed,
                "busbw_gb_s": bus,
                "transport": self.transports.names,
                "ibgda_mode": self.transports.ibgda_mode.map(|mode| mode.to_string()),
                "device": if self.is_on_gpu { "cuda" } else { "cpu" },
                "stand_in": !self.is_timed,
                "path": path,
                "algorithm": algorithm,
                "wrong": wrong,
            })
            .to_string(),
            Format::Silent => return Ok(()),
        };
        self.progress.suspend(|| writeln!(io::stdout(), "{line}"))
    }
}
