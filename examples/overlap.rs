//! Averages each layer's gradients while the next layer's are computed, under tokio.
//!
//!     tenon run -n 3 -- target/release/examples/overlap
//!
//! A request is an ordinary future. It is under way from the call that makes it, polled or not.

use tenon::{Config, Op};

const LAYERS: usize = 8;
const WEIGHTS: usize = 1 << 18;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // Connecting blocks, which is harmless before any other task exists.
    let mut world = tenon::connect(Config::new())?;
    let (rank, size) = (world.rank(), world.size());

    let mut updates = Vec::new();
    for layer in (0..LAYERS).rev() {
        let gradients = tokio::task::spawn_blocking(move || backward(layer, rank)).await?;
        // All ranks must start their collectives in the same order, so that happens here. They may
        // be awaited in any order, on any thread.
        let request = world.start_all_reduce(gradients, Op::Average);
        updates.push(tokio::spawn(async move { check(layer, size, &request.await?) }));
    }
    for update in updates {
        update.await??;
    }
    if rank == 0 {
        println!("{size} ranks averaged {LAYERS} layers of {WEIGHTS} gradients while computing");
    }
    Ok(())
}

/// Stands for the backward pass of one layer, on one rank's batch.
fn backward(layer: usize, rank: usize) -> Vec<f32> {
    (0..WEIGHTS).map(|weight| gradient(layer, rank, weight)).collect()
}

fn gradient(layer: usize, rank: usize, weight: usize) -> f32 {
    ((weight + 31 * layer + 17 * rank) as f32).sin()
}

/// Stands for the optimiser's step: compares the averages with those of one process.
fn check(layer: usize, size: usize, averages: &[f32]) -> anyhow::Result<()> {
    for (weight, average) in averages.iter().enumerate() {
        let due = (0..size).map(|rank| gradient(layer, rank, weight)).sum::<f32>() / size as f32;
        anyhow::ensure!((average - due).abs() < 1e-5, "layer {layer} has {average}, not {due}");
    }
    Ok(())
}
