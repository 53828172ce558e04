//! Runs the released docs' Rust fragments that need no GPU, on three ranks.
//!
//! `cargo xtask released` replaces each line `released("FILE:LINE");` with the block that starts
//! there in the released commit. The code around it supplies what the block assumes, and checks what
//! it did. Like the blocks, that code may use only what the release documented.

// A function that `main` does not mention would hold a fragment that never runs.
#![deny(dead_code)]

use std::time::Duration;

use anyhow::Result;
use tenon::ep::{Exchange, Placement, Rows, Settings};
use tenon::{Config, Group, Op, Operation, bf16};

fn main() -> Result<()> {
    configuration()?;
    grouped_gemm()?;
    batch_of_gemms()?;
    let _only_compiled = collectives;
    dispatch_and_combine(tenon::connect(Config::new())?)
}

fn configuration() -> Result<()> {
    released("docs/configuration.md:5");
    Ok(())
}

fn grouped_gemm() -> Result<()> {
    let (experts, n, k, offsets) = (2, 1, 2, [0, 2, 3]);
    let (w, x, mut y) = ([1.0f32, 1.0, 10.0, 0.0], [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [0.0f32; 3]);
    released("docs/gemm.md:6");
    assert_eq!(y, [3.0, 7.0, 50.0]);
    Ok(())
}

fn batch_of_gemms() -> Result<()> {
    use tenon::gemm::{self, Problem, Weights};

    let k = 4;
    let [x0, a0, x1, a1] = [3, 8, 40, 64].map(|rows| vec![1.0f32; rows * k]);
    let (mut y0, mut y1) = ([0.0f32; 3 * 8], [0.0f32; 40 * 64]);
    released("docs/gemm.md:39");
    assert!(y0.iter().chain(&y1).all(|&sum| sum == 4.0));
    Ok(())
}

/// The fragment's lines are alternatives: one needs `mine` to have the same length on all ranks, and
/// the next needs it to differ. So no set of buffers lets it run.
fn collectives(world: &mut Group) -> Result<()> {
    let [mut all, mut sums, mut got, mine, sent] = [(); 5].map(|()| vec![0.0f32; 7]);
    let (from_each, to_each) = ([2, 0, 5], [2, 0, 5]);
    released("docs/collectives.md:23");
    Ok(())
}

fn dispatch_and_combine(mut world: Group) -> Result<()> {
    // Each rank has one expert, and sends one token to the next rank's.
    let (hidden, experts, top_k, max_tokens) = (64, world.size(), 1, 8);
    let (ids, weights) = ([((world.rank() + 1) % experts) as i32], [0.5]);
    let (tokens, results) = ([bf16::ONE; 64], [bf16::from_f32(6.0); 64]);
    let mut output = [bf16::ZERO; 64];
    released("docs/moe.md:5");
    assert_eq!((rows.values(), output), (&tokens[..], [bf16::from_f32(3.0); 64]));

    let settings = Settings::new(hidden, experts, top_k, max_tokens);
    let experts_a_rank_can_hold = 2;
    released("docs/moe.md:72");
    assert_eq!(load, [1, 1, 1]);
    Ok(())
}
