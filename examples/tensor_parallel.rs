//! Runs `relu(x · A) · B` on a grid of ranks, and checks it against one process.
//!
//!     tenon run -n 4 -- target/release/examples/tensor_parallel
//!
//! The ranks of a *tensor* group share one copy of the weights: each holds some columns of `A` and
//! the same rows of `B`, so the only exchange is the sum at the end. The ranks of a *data* group
//! hold the same weights, and each takes a part of the batch.

use std::ops::Range;

use tenon::{Config, Op};

const WIDTH: usize = 32;
const HIDDEN: usize = 128;
const TOKENS_PER_COPY: usize = 8;

fn main() -> anyhow::Result<()> {
    let mut world = tenon::connect(Config::new())?;
    let (rank, size) = (world.rank(), world.size());
    let shards = if size.is_multiple_of(2) { 2 } else { size };
    let mut tensor = world.split(rank / shards, rank)?;
    let mut data = world.split(rank % shards, rank)?;

    let tokens = data.size() * TOKENS_PER_COPY;
    let mut mine = forward(part(tokens, &data), part(HIDDEN, &tensor));
    tensor.all_reduce(&mut mine, Op::Sum)?;
    let mut all = vec![0.0; tokens * WIDTH];
    data.all_gather(&mine, &mut all)?;

    let alone = forward(0..tokens, 0..HIDDEN);
    let close = all.iter().zip(&alone).all(|(a, b)| (a - b).abs() < 1e-4 * (1.0 + b.abs()));
    anyhow::ensure!(close, "rank {rank} differs from one process");
    if rank == 0 {
        println!("{} copies of {shards} shards match one process on {tokens} tokens", data.size());
    }
    Ok(())
}

/// This rank's share of `total` things that `group` divides.
fn part(total: usize, group: &tenon::Group) -> Range<usize> {
    total * group.rank() / group.size()..total * (group.rank() + 1) / group.size()
}

/// What the hidden `units` add to the output for `tokens`.
fn forward(tokens: Range<usize>, units: Range<usize>) -> Vec<f32> {
    let x = block(1, tokens, 0..WIDTH);
    let a = block(2, 0..WIDTH, units.clone());
    let b = block(3, units, 0..WIDTH);
    let mut hidden = multiply(&x, &a);
    hidden.iter_mut().flatten().for_each(|value| *value = value.max(0.0));
    multiply(&hidden, &b).concat()
}

/// Stands for loading a part of a matrix from a checkpoint.
fn block(matrix: usize, rows: Range<usize>, columns: Range<usize>) -> Vec<Vec<f32>> {
    let entry = |row, column| ((matrix + (row + 3) * (column + 7)) as f32).sin() / 4.0;
    rows.map(|row| columns.clone().map(|column| entry(row, column)).collect()).collect()
}

fn multiply(left: &[Vec<f32>], right: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let dot = |row: &[f32], column: usize| row.iter().zip(right).map(|(l, r)| l * r[column]).sum();
    left.iter().map(|row| (0..right[0].len()).map(|column| dot(row, column)).collect()).collect()
}
