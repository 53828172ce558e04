//! Runs a mixture-of-experts block of IBM's Granite, with its experts spread over the ranks.
//!
//!     tenon run -n 4 -- target/release/examples/moe_layer \
//!         --model ibm-granite/granite-3.1-1b-a400m-instruct --layer 0 \
//!         --input examples/moe_layer/granite-layer0.safetensors --output out.safetensors
//!
//! With no arguments it runs on seeded random weights, and checks itself against one process.
//! [`layer`] is the part to copy, or with `--device gpu`, [`gpu`]. The rest reads checkpoints,
//! and checks the result.
//!
//! `granite-layer0.safetensors` holds 49 tokens of English as they reach the first block of that
//! model (by IBM, under Apache-2.0), and the block's `output` in f32 from transformers 5.27.

mod checkpoint;
mod gpu;
mod hub;
mod layer;
mod reference;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tenon::ep::{Exchange, Mode, Placement, Settings};
use tenon::gpu::Gpu;
use tenon::{Config, Group, Operation};

use crate::checkpoint::{Model, Tensor};

/// Rounding to bf16 between the stages costs about a third of this.
const TOLERANCE: f64 = 0.01;

#[derive(Parser)]
struct Args {
    /// A Granite MoE model: a folder, or a name on Hugging Face
    #[arg(long, value_name = "NAME_OR_FOLDER", requires = "input")]
    model: Option<String>,
    /// Which of the model's layers to run
    #[arg(long, default_value_t = 0, requires = "model")]
    layer: usize,
    /// A safetensors file with the tensor `hidden_states`
    #[arg(long, requires = "model")]
    input: Option<PathBuf>,
    /// Where rank 0 writes the tensor `output`, in f32
    #[arg(long)]
    output: Option<PathBuf>,
    /// Fail unless the result is within 1% of the tensor `output` in this file
    #[arg(long)]
    expect: Option<PathBuf>,
    /// Such as shm, tcp, ibverbs, or a list
    #[arg(long)]
    transport: Option<String>,
    /// Such as eth0 or mlx5_0
    #[arg(long)]
    interface: Option<String>,
    /// throughput or low-latency [default: what suits the number of tokens]
    #[arg(long)]
    mode: Option<Mode>,
    /// Where the experts run. With gpu, or its synonym cuda, the ranks take a host's GPUs in turn
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "gpu", "cuda"])]
    device: String,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut config = Config::new();
    for (key, value) in [("transport", &args.transport), ("interface", &args.interface)] {
        if let Some(value) = value {
            config = config.set(key, value)?;
        }
    }
    let mut world = tenon::connect(config)?;
    // If one rank cannot read its files, the others hear why.
    run(&mut world, &args).inspect_err(|error| world.abort(&format!("{error:#}")))
}

fn run(world: &mut Group, args: &Args) -> Result<()> {
    let (rank, ranks) = (world.rank(), world.size());
    let model = args.model.as_deref().map(Model::open).transpose()?;
    let shape = model.as_ref().map_or(Ok(reference::SHAPE), |model| model.shape(args.layer))?;
    let (dimensions, states) = match &args.input {
        Some(path) => read(path, "hidden_states")?,
        None => (vec![50, shape.hidden], reference::random(0, 50 * shape.hidden)),
    };
    let hidden = shape.hidden;
    ensure!(
        dimensions.last() == Some(&hidden),
        "`hidden_states` has the shape {dimensions:?}, but the model's hidden size is {hidden}"
    );

    let placement = Placement::even(shape.experts, ranks);
    let block = match &model {
        Some(model) => model.block(args.layer, placement.experts_of(rank))?,
        None => reference::block(placement.experts_of(rank)),
    };
    let tokens = states.len() / hidden;
    let most = tokens.div_ceil(ranks).max(1);
    let mode = args.mode.unwrap_or(Mode::for_tokens(most));
    let settings =
        Settings::new(hidden, shape.experts, shape.top_k, most).mode(mode).placement(placement);

    let share = |rank| tokens * rank / ranks * hidden..tokens * (rank + 1) / ranks * hidden;
    let mine = if args.device != "cpu" {
        let stream = Gpu::open(rank % Gpu::count()?.max(1))?.stream()?;
        let mut exchange = Exchange::on(world, settings, &stream)?;
        gpu::forward(&block, &mut exchange, &stream, &states[share(rank)])?
    } else {
        block.forward(&mut Exchange::new(world, settings)?, &states[share(rank)])?
    };
    let counts: Vec<_> = (0..ranks).map(|rank| share(rank).len()).collect();
    let mut output = vec![0.0; states.len()];
    world.run(Operation::all_gather(&mut output[..]).counts(&counts).input(&mine[..]))?;

    if rank == 0 {
        let experts = shape.experts;
        println!("{tokens} tokens went through {experts} experts on {ranks} ranks in {mode} mode");
        if let Some(path) = &args.output {
            let tensor = TensorView::new(Dtype::F32, dimensions, bytemuck::cast_slice(&output))?;
            safetensors::serialize_to_file([("output", tensor)], None, path)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        if let Some(path) = &args.expect {
            compare(&output, &read(path, "output")?.1, &path.to_string_lossy())?;
        } else if model.is_none() {
            compare(&output, &reference::forward(&states), "one process")?;
        }
    }
    Ok(world.barrier()?)
}

/// The shape and the values of a tensor in a file.
fn read(path: &Path, name: &str) -> Result<(Vec<usize>, Vec<f32>)> {
    let tensor = Tensor::in_file(path, name)?;
    Ok((tensor.shape().to_vec(), tensor.read()?))
}

fn compare(output: &[f32], due: &[f32], source: &str) -> Result<()> {
    ensure!(output.len() == due.len(), "{source} has {} values, not {}", due.len(), output.len());
    let square = |value: f32| f64::from(value).powi(2);
    let distance: f64 = output.iter().zip(due).map(|(got, due)| square(got - due)).sum();
    let size: f64 = due.iter().copied().map(square).sum();
    let error = (distance / size.max(f64::MIN_POSITIVE)).sqrt();
    ensure!(
        error < TOLERANCE,
        "the result differs from {source} by a relative error of {error:.4}"
    );
    println!("the result matches {source} to a relative error of {error:.4}");
    Ok(())
}
