//! What the grouped GEMM benchmark prints on a CPU: a table or JSON,
//! a row at a time, and progress on a terminal.

use std::io::{self, Write};

use indicatif::ProgressBar;
use tenon_cpu_kernels::gemm::ext::Kernel;

use super::ceilings::Ceilings;
use super::workload::Shape;
use super::{Args, CALLS};
use crate::bench::progress;

pub(super) struct Report<'a> {
    args: &'a Args,
    shape: Shape,
    kernel: &'static str,
    threads: usize,
    progress: ProgressBar,
}

impl<'a> Report<'a> {
    /// Prints the heading.
    pub(super) fn new(args: &'a Args, shape: Shape, kernel: &Kernel) -> io::Result<Self> {
        let (kernel, threads) = (kernel.name(), rayon::current_num_threads());
        if !args.json {
            let Shape { groups, n, k } = shape;
            let (dtype, packed) = (args.dtype, if args.packed { ", packed" } else { "" });
            let plural = if threads == 1 { "" } else { "s" };
            let [m, time, speed, read, share, ceiling, wrong] =
                ["m", "time (µs)", "GFLOP/s", "weights (GB/s)", "share", "of ceiling", "wrong"];
            writeln!(
                io::stdout(),
                "# grouped-gemm of {dtype}{packed}: {groups} × {n} × {k}, {kernel} on {threads} thread{plural}\n\
                 #{m:>6} {time:>12} {speed:>9} {read:>15} {share:>6}  {ceiling:<14} {wrong:>6}"
            )?;
        }
        let progress = progress::bar(args.m.len() * (1 + CALLS), "calls");
        Ok(Self { args, shape, kernel, threads, progress })
    }

    pub(super) fn tick(&self) {
        self.progress.inc(1);
    }

    pub(super) fn row(
        &self,
        m: u32,
        seconds: f64,
        ceilings: Ceilings,
        wrong: usize,
    ) -> io::Result<()> {
        let Self { args, shape: Shape { groups, n, k }, .. } = *self;
        let billions_a_second = (groups * n * k) as f64 / seconds / 1e9;
        let gflop_s = billions_a_second * 2.0 * f64::from(m);
        let gb_s = billions_a_second * args.dtype.size() as f64;
        let (memory, arithmetic) = (gb_s / ceilings.gb_s, gflop_s / ceilings.gflop_s);
        let (share, bound, ceiling) = if memory > arithmetic {
            (memory, "memory", format!("{:.1} GB/s", ceilings.gb_s))
        } else {
            (arithmetic, "arithmetic", format!("{:.0} GFLOP/s", ceilings.gflop_s))
        };
        let time_us = seconds * 1e6;
        let line = if args.json {
            serde_json::json!({
                "benchmark": "grouped-gemm",
                "device": "cpu",
                "groups": groups,
                "m": m,
                "n": n,
                "k": k,
                "dtype": args.dtype.to_string(),
                "threads": self.threads,
                "packed": args.packed,
                "kernel": self.kernel,
                "time_us": time_us,
                "gflop_s": gflop_s,
                "weights_gb_s": gb_s,
                "ceiling_gb_s": ceilings.gb_s,
                "ceiling_gflop_s": ceilings.gflop_s,
                "share": share,
                "bound": bound,
                "wrong": wrong,
            })
            .to_string()
        } else {
            let percent = share * 100.0;
            format!(
                "{m:>7} {time_us:>12.1} {gflop_s:>9.1} {gb_s:>15.1} {percent:>5.0}%  {ceiling:<14} {wrong:>6}"
            )
        };
        self.progress.suspend(|| writeln!(io::stdout(), "{line}"))
    }
}
