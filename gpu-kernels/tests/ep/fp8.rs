//! The two variants of FP8: which an exchange chooses, and that neither is taken for the other.

use tenon::ep::{Encoding, Exchange, Mode, Rows, Settings};
use tenon::{E4m3, E4m3Fnuz, ErrorKind, Fp8, Fp8Format, Group, Result};
use tenon_gpu_kernels::{Gpu, Stream};

use crate::common::assert_error;
use crate::common::experts::MODES;
use crate::common::processes::{Job, as_rank, this_program};
use crate::on_nodes;

const BLOCK: usize = 128;

fn exchange(world: &mut Group, gpu: &Gpu, mode: Mode, tokens: usize) -> Exchange<f32, Stream> {
    let settings = Settings::new(BLOCK, world.size(), 1, tokens).mode(mode);
    Exchange::on(world, settings, &gpu.stream().unwrap()).unwrap()
}

/// Sends `tokens` to the next rank, and returns the bytes and the scales of those that come.
fn pass_on<R: Encoding<f32>>(
    world: &Group,
    exchange: &mut Exchange<f32, Stream>,
    tokens: &[f32],
) -> Result<(Vec<u8>, Vec<f32>)> {
    let (stream, count) = (exchange.stream().clone(), tokens.len() / BLOCK);
    let ids = stream.upload(&vec![((world.rank() + 1) % world.size()) as i32; count])?;
    let (given, weights) = (stream.upload(tokens)?, stream.zeros(count)?);
    let mut rows = Rows::<R, _>::new();
    exchange.dispatch(&given, &ids, &weights, &mut rows)?;
    exchange.synchronize()?;
    let (values, scales) = (stream.download(rows.values())?, stream.download(rows.scales())?);
    Ok((bytemuck::cast_slice(&values[..tokens.len()]).to_vec(), scales[..count].to_vec()))
}

/// Dispatches every number of `X`, every tie between two, and both neighbours of each tie.
fn check_every_number<X: Fp8 + Encoding<f32>>(world: &mut Group, gpu: &Gpu) {
    let largest = <X as Fp8>::FORMAT.largest();
    let magnitudes = (0..0x80u8).map(|bits| bytemuck::cast::<_, X>(bits).to_f32());
    let magnitudes: Vec<_> = magnitudes.filter(|number| !number.is_nan()).collect();
    let ties = magnitudes.windows(2).map(|pair| pair[0].midpoint(pair[1]));
    let near_ties = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]);
    let numbers: Vec<_> = near_ties.chain(magnitudes.clone()).flat_map(|x| [x, -x]).collect();
    let mut tokens = Vec::new();
    for block in numbers.chunks(BLOCK - 1) {
        // The largest number makes the block's scale one.
        tokens.extend(block.iter().chain([largest; BLOCK].iter()).take(BLOCK));
    }
    let due: Vec<u8> = tokens.iter().map(|&x| bytemuck::cast(X::from_f32(x))).collect();
    for mode in MODES {
        let mut exchange = exchange(world, gpu, mode, tokens.len() / BLOCK);
        let (bytes, scales) = pass_on::<X>(world, &mut exchange, &tokens).unwrap();
        assert_eq!((bytes, scales), (due.clone(), vec![1.0; tokens.len() / BLOCK]), "{mode}");
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn every_number_and_tie_is_rounded_in_the_variant_of_the_rows() {
    on_nodes(&[0, 0], |world, gpu| {
        check_every_number::<E4m3>(world, gpu);
        if gpu.architecture().to_string() == "gfx942" {
            check_every_number::<E4m3Fnuz>(world, gpu);
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn only_gfx942_takes_fnuz_and_ranks_that_differ_in_the_variant_are_shown_both() {
    on_nodes(&[0, 0], |world, gpu| {
        let has_fnuz = gpu.architecture().to_string() == "gfx942";
        for mode in MODES {
            let mut exchange = exchange(world, gpu, mode, 1);
            assert_eq!(exchange.fp8_format() == Fp8Format::E4m3Fnuz, has_fnuz);
            let error = match world.rank() {
                0 => pass_on::<E4m3>(world, &mut exchange, &[1.0; BLOCK]).unwrap_err(),
                _ => pass_on::<E4m3Fnuz>(world, &mut exchange, &[1.0; BLOCK]).unwrap_err(),
            };
            match has_fnuz {
                true => assert_error(&error, ErrorKind::Mismatch, &["in FP8 (e4m3fnuz)"]),
                false => assert_error(&error, ErrorKind::InvalidArgument, &["e4m3fnuz", "gfx942"]),
            }
        }
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_amd_chips_that_differ_agree_on_e4m3() {
    let chips = ["gfx942", "gfx90a"];
    let Some((mut world, _)) = as_rank() else {
        let program = |rank: usize| {
            let mut program = this_program();
            program.env("STAND_IN_ARCHITECTURE", chips[rank]);
            program
        };
        let mut job = Job::start_with(2, "", |rank| format!("node=node-{rank}"), program);
        return job.expect_success(0..2);
    };
    let gpu = Gpu::open(0).unwrap();
    assert_eq!(gpu.architecture().to_string(), chips[world.rank()]);
    assert_eq!(exchange(&mut world, &gpu, Mode::LowLatency, 1).fp8_format(), Fp8Format::E4m3);
    check_every_number::<E4m3>(&mut world, &gpu);
    world.barrier().unwrap();
}
