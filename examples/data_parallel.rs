//! Trains a small network on gradients averaged over the ranks, and checks that the loss is the
//! one that a single process reaches.
//!
//!     tenon run -n 4 -- target/release/examples/data_parallel --transport tcp --interface lo

use clap::Parser;
use tenon::{Config, Op};

const SAMPLES: usize = 240;
const HIDDEN: usize = 16;
const STEPS: usize = 400;
const RATE: f32 = 0.1;

#[derive(Parser)]
struct Args {
    /// The transport, such as tcp or shm
    #[arg(long)]
    transport: Option<String>,
    /// The network interface, by name or address
    #[arg(long)]
    interface: Option<String>,
}

fn main() -> anyhow::Result<()> {
    let (args, mut config) = (Args::parse(), Config::new());
    if let Some(transport) = args.transport {
        config = config.transport(transport);
    }
    if let Some(interface) = args.interface {
        config = config.interface(interface);
    }
    let mut world = tenon::connect(config)?;

    let loss = train(world.rank(), world.size(), |shares| world.all_reduce(shares, Op::Average))?;
    if world.rank() == 0 {
        let alone = train(0, 1, |_| Ok(()))?;
        println!("loss on {} ranks: {loss:.6}; in one process: {alone:.6}", world.size());
        anyhow::ensure!((loss - alone).abs() < 1e-3 * alone, "the losses differ");
    }
    Ok(())
}

/// Fits `y = Σ out · tanh(slope · x + bias)` to a sine, and returns the last loss.
fn train(
    rank: usize,
    ranks: usize,
    mut average: impl FnMut(&mut [f32]) -> tenon::Result<()>,
) -> tenon::Result<f32> {
    let mut weights: Vec<f32> = (0..3 * HIDDEN).map(|index| (index as f32 * 1.7).sin()).collect();
    // Scaled so that the average over the ranks is the mean over the samples.
    let scale = ranks as f32 / SAMPLES as f32;
    let mut loss = 0.0;
    for _ in 0..STEPS {
        // The loss rides along after the gradients.
        let mut shares = vec![0.0; weights.len() + 1];
        for sample in (rank..SAMPLES).step_by(ranks) {
            let x = 2.0 * sample as f32 / SAMPLES as f32 - 1.0;
            let unit = |w: &[f32]| (w[0] * x + w[1]).tanh();
            let error = weights.chunks(3).map(|w| w[2] * unit(w)).sum::<f32>() - (3.0 * x).sin();
            for (w, gradient) in weights.chunks(3).zip(shares.chunks_mut(3)) {
                let inner = scale * error * w[2] * (1.0 - unit(w).powi(2));
                gradient[0] += inner * x;
                gradient[1] += inner;
                gradient[2] += scale * error * unit(w);
            }
            shares[weights.len()] += scale * error * error;
        }
        average(&mut shares)?;
        weights.iter_mut().zip(&shares).for_each(|(weight, gradient)| *weight -= RATE * gradient);
        loss = shares[weights.len()];
    }
    Ok(loss)
}
