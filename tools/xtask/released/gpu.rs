//! Runs the Rust fragments of the released `docs/gpu.md` on two ranks. `host.rs` says how they get here.

#![deny(dead_code)]

use anyhow::Result;
use tenon::ep::{Exchange, Mode, Rows, Settings};
use tenon::gpu::gemm::{Gemm, Layout, Weights};
use tenon::gpu::{Gpu, Stream};
use tenon::{Config, Group, Op, Operation, bf16};

fn main() -> Result<()> {
    let mut world = tenon::connect(Config::new())?;
    let (local_rank, numbers) = (0, [1.0f32, 2.0]);
    released("docs/gpu.md:19");
    assert_eq!(back, numbers);

    collectives(&mut world, &stream)?;
    grouped_gemm(&stream)?;
    dispatch_and_combine(world, stream)
}

fn collectives(world: &mut Group, stream: &Stream) -> Result<()> {
    // The fragment ends with a receive from rank 0.
    let mut sends = Vec::new();
    if world.rank() == 0 {
        let messages = [stream.upload(&[7.0f32])?, stream.upload(&[7.0f32])?];
        for (to, message) in messages.into_iter().enumerate() {
            sends.push(world.start(Operation::send(stream.on(message), to)));
        }
    }
    let (mut gradients, mine) = (stream.upload(&[1.0f32])?, stream.upload(&[world.rank() as f32])?);
    let (mut all, buffer) = (stream.zeros::<f32>(2)?, stream.zeros::<f32>(1)?);
    released("docs/gpu.md:32");
    for mut send in sends {
        send.wait()?;
    }
    assert_eq!(stream.download(&gradients)?, [2.0]);
    assert_eq!(stream.download(&all)?, [0.0, 1.0]);
    assert_eq!(stream.download(&buffer)?, [7.0]);
    Ok(())
}

fn grouped_gemm(stream: &Stream) -> Result<()> {
    let (groups, n, k) = (2, 64, 128);
    let w = stream.upload(&vec![bf16::ONE; groups * n * k])?;
    let (x, mut y) = (stream.upload(&vec![bf16::ONE; 3 * k])?, stream.zeros::<bf16>(3 * n)?);
    let offsets_on_the_gpu = stream.upload(&[0, 2, 3])?;
    released("docs/gpu.md:103");
    assert_eq!(stream.download(&y)?, [bf16::from_f32(128.0); 3 * 64]);
    Ok(())
}

fn dispatch_and_combine(mut world: Group, stream: Stream) -> Result<()> {
    // Each rank has one expert, and sends one token to the other rank's.
    let settings = Settings::new(64, 2, 1, 1).mode(Mode::Throughput);
    let (ids, weights) = (stream.upload(&[1 - world.rank() as i32])?, stream.upload(&[0.5])?);
    let (tokens, mut output) = (stream.upload(&[bf16::ONE; 64])?, stream.zeros::<bf16>(64)?);
    let results = stream.upload(&[bf16::from_f32(6.0); 64])?;
    released("docs/gpu.md:69");
    assert_eq!(stream.download(&output)?, [bf16::from_f32(3.0); 64]);
    Ok(())
}
