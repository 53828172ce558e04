//! Any shape, on any arrangement of ranks, gives the host's bytes.

use fastrand::Rng;
use tenon::ep::{Exchange, Mode, Rows, Settings};
use tenon::{bf16, f16};

use crate::common::experts::{Case, MODES};
use crate::twins::{compare, compare_on};
use crate::{alone, in_jobs, on_nodes};

/// Random shapes, in each type, stored straight into peers' windows and then put there.
fn compare_random_shapes(nodes: &[usize], cases: usize) {
    in_jobs(nodes, &[true, false], |world, gpu, stores| {
        let mut rng = Rng::with_seed(nodes.iter().sum::<usize>() as u64 + 10 * nodes.len() as u64);
        for index in 0..cases {
            let mut case = Case { fp8: index / 2 % 2 == 1, ..Case::draw(&mut rng, nodes.len()) };
            // Ranks take turns on the GPU in every round, so there must be few.
            case.tokens.iter_mut().for_each(|tokens| *tokens /= 2);
            case.chunk = case.chunk.map(|chunk| chunk + 2);
            if stores == (index % 2 == 0) {
                [compare::<bf16>, compare::<f32>, compare::<f16>][index % 3](world, gpu, &case);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn one_rank_gets_the_hosts_bytes() {
    compare_random_shapes(&[0], 12);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn two_ranks_get_the_hosts_bytes() {
    compare_random_shapes(&[0, 0], 6);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn nodes_of_three_and_one_get_the_hosts_bytes() {
    compare_random_shapes(&[0, 0, 0, 1], 4);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn two_nodes_of_two_get_the_hosts_bytes() {
    compare_random_shapes(&[0, 1, 0, 1], 4);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn rings_that_carry_several_sources_wrap_around() {
    in_jobs(&[0, 0, 0, 1, 1], &[true, false], |world, gpu, stores| {
        let tokens = vec![21, 0, 9, 20, 3];
        let case = Case { hidden: 12, top_k: 6, tokens, chunk: Some(2), ..Case::default() };
        match stores {
            true => compare::<f32>(world, gpu, &case),
            false => compare::<bf16>(world, gpu, &Case { fp8: true, ..case }),
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn shapes_wider_than_a_warp_or_a_block_get_the_hosts_bytes() {
    on_nodes(&[0, 0], |world, gpu| {
        let long = Case { hidden: 2200, tokens: vec![3, 2], alignment: 4, ..Case::default() };
        compare::<bf16>(world, gpu, &long);
        compare::<f16>(world, gpu, &Case { fp8: true, ..long });
        let many =
            Case { hidden: 2, experts: 2100, top_k: 67, tokens: vec![17, 2], ..Case::default() };
        compare::<f32>(world, gpu, &many);
        let tall = Case { hidden: 2, tokens: vec![70, 2], ..Case::default() };
        compare::<f32>(world, gpu, &tall);
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn tokens_and_output_may_start_at_any_element() {
    on_nodes(&[0], |world, gpu| {
        let stream = gpu.stream().unwrap();
        let values: Vec<_> = (0..65).map(|n| bf16::from_f32(n as f32)).collect();
        let (tokens, mut output) = (stream.upload(&values).unwrap(), stream.zeros(66).unwrap());
        let (ids, weights) = (stream.upload(&[1, 0]).unwrap(), stream.upload(&[1.0; 2]).unwrap());
        let mut exchange = Exchange::on(world, Settings::new(32, 2, 1, 2), &stream).unwrap();
        let mut rows = Rows::<bf16, _>::new();
        let handle =
            exchange.dispatch(tokens.get(1..).unwrap(), &ids, &weights, &mut rows).unwrap();
        exchange.combine(&handle, rows.values(), output.get_mut(1..65).unwrap()).unwrap();
        assert_eq!(stream.download(&output).unwrap(), [&values[..], &[bf16::ZERO]].concat());
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn tables_too_large_for_shared_memory_give_the_hosts_bytes() {
    on_nodes(&[0, 0], |world, gpu| {
        let case = Case { hidden: 4, experts: 9000, tokens: vec![9, 5], ..Case::default() };
        for group in [&mut alone(world), world] {
            compare_on::<bf16>(group, &gpu.stream().unwrap(), &case, &[Mode::LowLatency]);
        }
        // These take about 80 KiB, which NVIDIA's GPUs have and AMD's do not.
        let case = Case { experts: 6600, ..case };
        compare_on::<bf16>(world, &gpu.stream().unwrap(), &case, &[Mode::LowLatency]);
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn one_multiprocessor_gives_the_hosts_bytes() {
    in_jobs(&[0, 0, 0], &[true, false], |world, gpu, stores| {
        let stream = gpu.stream().unwrap().limited_to(1).unwrap();
        let case = Case { top_k: 5, alignment: 4, fp8: stores, ..Case::default() };
        compare_on::<bf16>(world, &stream, &case, &MODES);
    });
}

/// Several blocks send several batches each, which are staged and put.
#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn chunks_that_leave_in_parts_give_the_hosts_bytes() {
    in_jobs(&[0, 0], &[false], |world, gpu, _| {
        let stream = gpu.stream().unwrap().limited_to(3).unwrap();
        let case = Case { hidden: 600, tokens: vec![61, 38], ..Case::default() };
        compare_on::<bf16>(world, &stream, &case, &[Mode::LowLatency]);
    });
}
