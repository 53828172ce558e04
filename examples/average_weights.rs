//! Averages checkpoints of one architecture: each rank loads its own, and rank 0 writes the mean.
//!
//!     tenon run -n 2 -- target/release/examples/average_weights a.safetensors b.safetensors -o mean.safetensors
//!
//! Tensors that are not floating-point, such as position ids, are taken from the first checkpoint.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tenon::{Config, DType, Group, Op, Operation};

#[derive(Parser)]
struct Args {
    /// One safetensors file for each rank
    #[arg(required = true)]
    checkpoints: Vec<PathBuf>,
    /// Where rank 0 writes the mean
    #[arg(short, long)]
    output: PathBuf,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut world = tenon::connect(Config::new())?;
    // If one rank cannot read its file, the others hear why.
    average(&mut world, &args).inspect_err(|error| world.abort(&format!("{error:#}")))
}

fn average(world: &mut Group, args: &Args) -> Result<()> {
    let (files, ranks) = (args.checkpoints.len(), world.size());
    ensure!(files == ranks, "{files} checkpoints need as many ranks, not {ranks}");
    let path = &args.checkpoints[world.rank()];
    let unreadable = || format!("cannot read {} as safetensors", path.display());
    let file = std::fs::read(path).with_context(unreadable)?;
    let mut tensors = SafeTensors::deserialize(&file).with_context(unreadable)?.tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));

    // Tenon checks each call's type and count, but knows nothing of names and shapes.
    let mut hasher = DefaultHasher::new();
    for (name, tensor) in tensors.iter().filter(|(_, tensor)| float_type(tensor.dtype()).is_some())
    {
        (name, tensor.shape()).hash(&mut hasher);
    }
    let mut first = [hasher.finish()];
    world.broadcast(&mut first, 0)?;
    ensure!(first == [hasher.finish()], "{} has other tensors than the first", path.display());

    let mut means = Vec::new();
    for (name, tensor) in &tensors {
        means.push(match float_type(tensor.dtype()) {
            Some(dtype) => {
                mean(world, tensor.data(), dtype).with_context(|| format!("averaging {name}"))?
            }
            None => tensor.data().to_vec(),
        });
    }
    if world.rank() == 0 {
        let views = tensors.iter().zip(&means).map(|((name, tensor), mean)| {
            Ok((name, TensorView::new(tensor.dtype(), tensor.shape().to_vec(), mean)?))
        });
        let metadata = SafeTensors::read_metadata(&file)?.1.metadata().clone();
        safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, metadata, &args.output)
            .with_context(|| format!("cannot write {}", args.output.display()))?;
        println!("wrote the mean of {} tensors to {}", means.len(), args.output.display());
    }
    Ok(())
}

fn float_type(dtype: Dtype) -> Option<DType> {
    match dtype {
        Dtype::F64 => Some(DType::F64),
        Dtype::F32 => Some(DType::F32),
        Dtype::F16 => Some(DType::F16),
        Dtype::BF16 => Some(DType::Bf16),
        _ => None,
    }
}

fn mean(world: &mut Group, bytes: &[u8], dtype: DType) -> tenon::Result<Vec<u8>> {
    let mut mean = vec![0; bytes.len()];
    world.run(Operation::all_reduce(&mut mean, Op::Average).input(bytes).dtype(dtype))?;
    Ok(mean)
}
