//! What rank 0 prints: MoRI's two tables and what they leave out, or all of it as one JSON object.
//!
//! MoRI's bandwidths count tokens that stay on their own rank or node, so they are for comparing
//! with its published figures. The bytes that really moved are listed separately.

use std::io::{self, Write};

use serde_json::{Map, Value, json};
use tenon::Group;
use tenon::ep::Mode;

use super::measure::{Crossed, Measured, Times};
use super::{Args, Shape};
use crate::bench::device::BenchGpu;
use crate::bench::transports::Transports;

pub(super) struct Report<'a> {
    args: &'a Args,
    measured: &'a Measured,
    mode: Mode,
    gpu: Option<&'a BenchGpu>,
    ranks: usize,
    /// The transports between rank 0 and the others.
    transports: Transports,
}

/// A row of one of MoRI's tables. The bandwidths are in GB/s.
#[derive(Debug, PartialEq)]
struct Row {
    name: &'static str,
    rdma: f64,
    xgmi: f64,
    /// MoRI's low-latency bandwidth. Not finite if rank 0 received nothing.
    ll: f64,
    latency_us: f64,
}

impl<'a> Report<'a> {
    pub(super) fn new(
        world: &Group,
        args: &'a Args,
        mode: Mode,
        gpu: Option<&'a BenchGpu>,
        measured: &'a Measured,
    ) -> Self {
        let ranks = world.size();
        let peers = usize::from(ranks > 1)..ranks;
        let transports = if gpu.is_some() {
            Transports::of_kernels(world, peers)
        } else {
            Transports::to(world, peers)
        };
        Self { args, measured, mode, gpu, ranks, transports }
    }

    pub(super) fn print(&self) -> io::Result<()> {
        let out = &mut io::stdout();
        if self.args.job.json { writeln!(out, "{}", self.json()) } else { self.text(out) }
    }

    /// Dispatch's table and combine's.
    fn tables(&self) -> [[Row; 3]; 2] {
        let &Args { shape, dtype, fp8, .. } = self.args;
        let Measured { dispatch, combine, node_visits, received, .. } = self.measured;
        [(dispatch, if fp8 { 1 } else { dtype.size() }), (combine, dtype.size())].map(
            |(times, size)| {
                table(times, node_visits, received, shape.hidden * size, shape.tokens * shape.top_k)
            },
        )
    }

    fn text(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { args, measured, mode, gpu, ranks, transports } = self;
        let (Shape { tokens, hidden, experts, top_k }, dtype) = (args.shape, args.dtype);
        let fp8 = if args.fp8 { " dispatched as FP8" } else { "" };
        let plural = if *ranks == 1 { "" } else { "s" };
        writeln!(out, "# ep of {dtype}{fp8}, {mode}: {ranks} rank{plural} over {transports}")?;
        writeln!(
            out,
            "# {tokens} tokens a rank, hidden {hidden}, top-{top_k} of {experts} experts"
        )?;
        match gpu {
            Some(gpu) if gpu.timer.is_none() => {
                writeln!(out, "# the driver is a stand-in, so nothing is timed")?;
                return writeln!(out, "\nwrong\n{:>5}", measured.wrong);
            }
            Some(gpu) => writeln!(out, "# on {}, whose kernels count no bytes", gpu.name())?,
            None => {}
        }

        for (phase, table) in ["Dispatch", "Combine"].into_iter().zip(self.tables()) {
            writeln!(out, "\n{phase:<9}  RDMA (GB/s)  XGMI (GB/s)    LL (GB/s)  latency (µs)")?;
            for Row { name, rdma, xgmi, ll, latency_us } in table {
                writeln!(out, "{name:<9} {rdma:>12.2} {xgmi:>12.2} {ll:>12.2} {latency_us:>13.2}")?;
            }
        }
        writeln!(out, "\nCrossed    dispatch (B)   combine (B)")?;
        for Crossed { transport, dispatch, combine } in &measured.crossed {
            writeln!(out, "{transport:<9} {dispatch:>13} {combine:>13}")?;
        }
        let [dispatch, combine, copy] =
            [&measured.dispatch, &measured.combine, &measured.copy].map(Times::typical);
        writeln!(out, "\n dispatch_us   combine_us      copy_us  wrong")?;
        writeln!(out, "{dispatch:>12.2} {combine:>12.2} {copy:>12.2} {:>6}", measured.wrong)
    }

    fn json(&self) -> Value {
        let Self { args, measured, .. } = self;
        let row = |Row { name, rdma, xgmi, ll, latency_us }| {
            let figures = json!({
                "rdma_gb_s": rdma, "xgmi_gb_s": xgmi, "ll_gb_s": ll, "latency_us": latency_us,
            });
            (name.to_lowercase(), figures)
        };
        let [dispatch, combine] = self.tables().map(|table| Map::from_iter(table.map(row)));
        let crossed = measured.crossed.iter().map(|Crossed { transport, dispatch, combine }| {
            (transport.clone(), json!({ "dispatch": dispatch, "combine": combine }))
        });
        let mut all = json!({
            "benchmark": "ep",
            "ranks": self.ranks,
            "transport": self.transports.names,
            "ibgda_mode": self.transports.ibgda_mode.map(|mode| mode.to_string()),
            "mode": self.mode.to_string(),
            "dtype": args.dtype.to_string(),
            "fp8": args.fp8,
            "tokens": args.shape.tokens,
            "hidden": args.shape.hidden,
            "experts": args.shape.experts,
            "top_k": args.shape.top_k,
            "dispatch": dispatch,
            "combine": combine,
            "bytes_crossed": Map::from_iter(crossed),
            "dispatch_us": measured.dispatch.typical(),
            "combine_us": measured.combine.typical(),
            "copy_us": measured.copy.typical(),
            "wrong": measured.wrong,
        });
        if let Some(gpu) = self.gpu {
            all["device"] = "cuda".into();
            all["gpu"] = gpu.name().into();
            all["stand_in"] = gpu.timer.is_none().into();
        }
        all
    }
}

/// The best, the worst and the average of each column, over all ranks and rounds. `picks` is one
/// rank's tokens times `top_k`.
fn table(
    times: &Times,
    node_visits: &[u64],
    received: &[u64],
    token_bytes: usize,
    picks: usize,
) -> [Row; 3] {
    let bandwidths = |tokens: &[u64]| {
        let of_rank = times.0.iter().zip(tokens).flat_map(|(times, &tokens)| {
            times.iter().map(move |time| tokens as f64 * token_bytes as f64 / time / 1e3)
        });
        Spread::of(&of_rank.collect::<Vec<_>>())
    };
    let (rdma, xgmi) = (bandwidths(node_visits), bandwidths(received));
    let latency = Spread::of(&times.0.concat());
    let ll_scale = picks as f64 / received[0] as f64;
    [
        ("Best", rdma.most, xgmi.most, latency.least),
        ("Worst", rdma.least, xgmi.least, latency.most),
        ("Average", rdma.mean, xgmi.mean, latency.mean),
    ]
    .map(|(name, rdma, xgmi, latency_us)| Row {
        name,
        rdma,
        xgmi,
        ll: xgmi * ll_scale,
        latency_us,
    })
}

struct Spread {
    least: f64,
    most: f64,
    mean: f64,
}

impl Spread {
    fn of(values: &[f64]) -> Self {
        Self {
            least: values.iter().copied().fold(f64::NAN, f64::min),
            most: values.iter().copied().fold(f64::NAN, f64::max),
            mean: values.iter().sum::<f64>() / values.len() as f64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_column_has_its_own_best_and_worst_over_ranks_and_rounds() {
        let times = Times(vec![vec![1.0, 2.0], vec![4.0, 1.0]]);
        let row = |name, rdma, xgmi, ll, latency_us| Row { name, rdma, xgmi, ll, latency_us };
        assert_eq!(
            table(&times, &[4, 8], &[6, 4], 1000, 12),
            [
                row("Best", 8.0, 6.0, 12.0, 1.0),
                row("Worst", 2.0, 1.0, 2.0, 4.0),
                row("Average", 4.0, 3.5, 7.0, 2.0),
            ]
        );
    }
}
