//! What the grouped GEMM benchmark prints on a CPU: a table or JSON, a row at a time.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::ProgressBar;
use tenon_cpu_kernels::gemm::ext::Kernel;

use super::Args;
use super::ceilings::Ceilings;
use crate::bench::experts::{Shape, describe_threads};

pub(super) struct Report<'a> {
    args: &'a Args,
    shape: Shape,
    /// Of the weights, as they are stored.
    bytes: usize,
    kernel: &'static str,
    progress: &'a ProgressBar,
}

impl<'a> Report<'a> {
    /// Prints the heading.
    pub(super) fn new(
        args: &'a Args,
        shape: Shape,
        bytes: usize,
        kernel: &Kernel,
        progress: &'a ProgressBar,
    ) -> Result<Self> {
        let kernel = kernel.name();
        if !args.options.json {
            let Shape { groups, n, k } = shape;
            let (types, threads) = (args.types()?, describe_threads());
            let [m, time, speed, read, share, ceiling, wrong] =
                ["m", "time (µs)", "GFLOP/s", "weights (GB/s)", "share", "of ceiling", "wrong"];
            writeln!(
                io::stdout(),
                "# grouped-gemm of {types}: {groups} × {n} × {k}, {kernel} on {threads}\n\
                 #{m:>6} {time:>12} {speed:>9} {read:>15} {share:>6}  {ceiling:<14} {wrong:>6}"
            )?;
        }
        Ok(Self { args, shape, bytes, kernel, progress })
    }

    pub(super) fn row(&self, m: u32, seconds: f64, ceilings: Ceilings, wrong: usize) -> Result<()> {
        let Self { args, shape: Shape { groups, n, k }, .. } = *self;
        let gflop_s = (groups * n * k) as f64 * 2.0 * f64::from(m) / seconds / 1e9;
        let gb_s = self.bytes as f64 / seconds / 1e9;
        let (memory, arithmetic) = (gb_s / ceilings.gb_s, gflop_s / ceilings.gflop_s);
        let (share, bound, ceiling) = if memory > arithmetic {
            (memory, "memory", format!("{:.1} GB/s", ceilings.gb_s))
        } else {
            (arithmetic, "arithmetic", format!("{:.0} GFLOP/s", ceilings.gflop_s))
        };
        let time_us = seconds * 1e6;
        let line = if args.options.json {
            args.options.json_line(serde_json::json!({
                "benchmark": "grouped-gemm",
                "device": "cpu",
                "groups": groups,
                "m": m,
                "n": n,
                "k": k,
                "fp8_rows": args.fp8_rows,
                "kernel": self.kernel,
                "time_us": time_us,
                "gflop_s": gflop_s,
                "weights_gb_s": gb_s,
                "ceiling_gb_s": ceilings.gb_s,
                "ceiling_gflop_s": ceilings.gflop_s,
                "share": share,
                "bound": bound,
                "wrong": wrong,
            }))?
        } else {
            let percent = share * 100.0;
            format!(
                "{m:>7} {time_us:>12.1} {gflop_s:>9.1} {gb_s:>15.1} {percent:>5.0}%  {ceiling:<14} {wrong:>6}"
            )
        };
        Ok(self.progress.suspend(|| writeln!(io::stdout(), "{line}"))?)
    }
}
