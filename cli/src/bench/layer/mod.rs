//! `tenon bench moe-layer`: times the fused expert layer in one process.

mod check;
mod report;
mod routing;

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::value_parser;
use tenon::gemm::PackedWeights;
use tenon::moe::{Activation, Experts, Gate, Layer};
use tenon::{DType, Float, bf16, f16};

use self::check::Reference;
use self::report::{Report, Row};
use self::routing::Routing;
use super::experts::{self, CALLS, Matrices, Options, Shape};
use super::progress;

/// Times a layer of SiLU-gated experts in one process: gate and up, down, and the weighted sum
///
/// A time is the median of 5 calls after one to warm up. Each call has its own uniform routing, so
/// it does not find the last call's experts in the cache, except by chance. Up to 4 tokens of the
/// last call are checked against sums in f64. The default shape is DeepSeek-V2-Lite's.
#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// The number of experts
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..1 << 31))]
    experts: u32,

    /// The values in a token
    #[arg(long, default_value_t = 2048, value_parser = value_parser!(u32).range(1..))]
    hidden: u32,

    /// The width inside an expert
    #[arg(long, default_value_t = 1408, value_parser = value_parser!(u32).range(1..))]
    inner: u32,

    /// The experts that each token picks
    #[arg(long, default_value_t = 6, value_parser = value_parser!(u32).range(1..))]
    top_k: u32,

    /// The tokens in a call
    #[arg(long, value_delimiter = ',', default_value = "1,16,128", value_parser = value_parser!(u32).range(1..))]
    tokens: Vec<u32>,

    #[command(flatten)]
    options: Options,
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let Args { experts, top_k, .. } = args;
    ensure!(top_k <= experts, "--top-k {top_k} is more than the {experts} experts; lower it");
    let bench = match args.options.dtype {
        DType::F32 => bench::<f32>,
        DType::F16 => bench::<f16>,
        DType::Bf16 => bench::<bf16>,
        other => bail!("the expert layer takes f32, f16 or bf16, not {other}"),
    };
    let wrong = args.options.on_threads(|| bench(args))?;
    ensure!(wrong == 0, "{wrong} elements were wrong");
    Ok(ExitCode::SUCCESS)
}

/// Returns the number of wrong elements.
fn bench<T: Float>(args: &Args) -> Result<usize> {
    let [groups, hidden, inner, top_k] =
        [args.experts, args.hidden, args.inner, args.top_k].map(|number| number as usize);
    let matrices =
        |name, n, k| Matrices::random(name, Shape { groups, n, k }, args.options.format()?);
    let up = matrices("the up weights", 2 * inner, hidden)?;
    let down = matrices("the down weights", hidden, inner)?;
    let reference = Reference { up: &up, down: &down, hidden, inner };

    let plain = [up.weights()?, down.weights()?];
    let packed = match args.options.packed {
        true => Some([PackedWeights::new(plain[0])?, PackedWeights::new(plain[1])?]),
        false => None,
    };
    let weights = packed.as_ref().map_or(plain, |both| both.each_ref().map(PackedWeights::weights));
    let experts = Experts::new(weights[0], weights[1], Gate::Halves, Activation::Silu)?;
    let bytes_of_expert = weights.map(experts::stored_bytes).iter().sum::<usize>() / groups;

    let progress = progress::bar(args.tokens.len() * (1 + CALLS), "calls");
    let report = Report::new::<T>(args, &progress)?;
    let mut layer = Layer::<T>::new();
    let mut all_wrong = 0;
    for &tokens in &args.tokens {
        let count = tokens as usize;
        let x = small_tokens::<T>(count, hidden)?;
        let mut output = experts::filled("the output", [1, count, hidden], T::from_f32(f32::NAN))?;
        let routings = (0..=CALLS).map(|call| Routing::new(call, count, groups, top_k));
        let routings = routings.collect::<Result<Vec<_>>>()?;

        let (median, seconds) = experts::median_call(&progress, |call| {
            let Routing { ids, weights } = &routings[call];
            Ok(layer.forward(&experts, &x, ids, weights, &mut output)?)
        })?;
        let bytes = routings[median].distinct_experts() * bytes_of_expert;
        let wrong = reference.count_wrong(&x, &routings[CALLS], &output);
        report.row(Row { tokens, seconds, bytes, wrong })?;
        all_wrong += wrong;
    }
    Ok(all_wrong)
}

/// Tokens whose products with a row of weights are about 1, as in a model. Larger ones would skip
/// the curve of the activation, and overflow `f16`.
fn small_tokens<T: Float>(count: usize, hidden: usize) -> Result<Vec<T>> {
    let mut tokens = experts::random::<T>("the tokens", [1, count, hidden])?;
    let scale = 3.0 / (hidden as f32).sqrt();
    tokens.iter_mut().for_each(|value| *value = T::from_f32(value.to_f32() * scale));
    Ok(tokens)
}
