//! What the benchmark of the expert layer prints: a table or JSON, a row at a time.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::ProgressBar;
use tenon::Float;
use tenon_cpu_kernels::gemm::ext::Kernel;

use super::Args;
use crate::bench::experts::describe_threads;

pub(super) struct Report<'a> {
    args: &'a Args,
    kernel: &'static str,
    progress: &'a ProgressBar,
}

/// The median call at one number of tokens.
pub(super) struct Row {
    pub(super) tokens: u32,
    pub(super) seconds: f64,
    /// Of the weights of the experts that the tokens picked.
    pub(super) bytes: usize,
    pub(super) wrong: usize,
}

impl<'a> Report<'a> {
    /// Prints the heading.
    pub(super) fn new<T: Float>(args: &'a Args, progress: &'a ProgressBar) -> Result<Self> {
        let kernel = Kernel::best::<T>().name();
        if !args.options.json {
            let Args { experts, hidden, inner, top_k, .. } = args;
            let (types, threads) = (args.options.types()?, describe_threads());
            let [tokens, time, speed, read, wrong] =
                ["tokens", "time (µs)", "GFLOP/s", "weights (GB/s)", "wrong"];
            writeln!(
                io::stdout(),
                "# moe-layer of {types}: top-{top_k} of {experts} experts, hidden {hidden}, inner {inner}, {kernel} on {threads}\n\
                 #{tokens:>7} {time:>12} {speed:>9} {read:>15} {wrong:>6}"
            )?;
        }
        Ok(Self { args, kernel, progress })
    }

    pub(super) fn row(&self, Row { tokens, seconds, bytes, wrong }: Row) -> Result<()> {
        let Args { experts, hidden, inner, top_k, ref options, .. } = *self.args;
        // Each pick multiplies and adds once for each weight of the gate, up and down matrices.
        let operations: f64 = [tokens, top_k, 2 * 3, hidden, inner].map(f64::from).iter().product();
        let (gflop_s, gb_s) = (operations / seconds / 1e9, bytes as f64 / seconds / 1e9);
        let time_us = seconds * 1e6;
        let line = if options.json {
            options.json_line(serde_json::json!({
                "benchmark": "moe-layer",
                "experts": experts,
                "hidden": hidden,
                "inner": inner,
                "top_k": top_k,
                "tokens": tokens,
                "kernel": self.kernel,
                "time_us": time_us,
                "gflop_s": gflop_s,
                "weights_gb_s": gb_s,
                "wrong": wrong,
            }))?
        } else {
            format!("{tokens:>8} {time_us:>12.1} {gflop_s:>9.1} {gb_s:>15.1} {wrong:>6}")
        };
        Ok(self.progress.suspend(|| writeln!(io::stdout(), "{line}"))?)
    }
}
