//! What crosses the wire, and how much memory that takes.

use tenon::ep::{Mode, Rows};
use tenon::{Group, bf16};

use crate::allocator::LARGEST;
use crate::common::experts::{Buffers, Case, Input, MODES};
use crate::common::processes::{Job, as_rank, status};
use crate::common::{WIRES, Wire};
use crate::{in_both_modes, on_nodes};

/// How often rank 0's tokens cross tcp in one dispatch, when each goes to two experts on each rank.
fn crossings(nodes: &[usize], mode: Mode, fp8: bool) -> f64 {
    const TOKENS: usize = 64;
    let (hidden, experts) = (4096, 2 * nodes.len());
    let case = Case { hidden, experts, top_k: experts, tokens: vec![TOKENS], ..Case::default() };
    let sent = |world: &mut Group| {
        world.barrier().unwrap();
        let tcp = world.traffic().into_iter().filter(|traffic| traffic.transport == "tcp");
        tcp.map(|traffic| traffic.bytes_sent).sum::<u64>()
    };
    let bytes = on_nodes(nodes, |mut world| {
        let (mut exchange, mut buffers) =
            (case.exchange::<bf16>(&mut world, mode), Buffers::<bf16>::new());
        let count = if world.rank() == 0 { TOKENS } else { 0 };
        let (tokens, weights) = (vec![bf16::ONE; count * hidden], vec![1.0; count * experts]);
        let ids = Vec::from_iter(0..experts as i32).repeat(count);
        let before = sent(&mut world);
        world.barrier().unwrap();
        let handle = match fp8 {
            true => exchange.dispatch(&tokens, &ids, &weights, &mut buffers.fp8),
            false => exchange.dispatch(&tokens, &ids, &weights, &mut buffers.plain),
        };
        let handle = handle.unwrap();
        assert_eq!((handle.tokens_received(), handle.rows()), (TOKENS, 2 * TOKENS));
        sent(&mut world) - before
    });
    bytes.iter().sum::<u64>() as f64 / (TOKENS * hidden * size_of::<bf16>()) as f64
}

#[track_caller]
fn assert_about(crossings: f64, due: f64) {
    assert!((due..1.1 * due).contains(&crossings), "{crossings} crossings, not {due}");
}

#[test]
fn a_token_crosses_once_per_rank_and_in_half_the_bytes_as_fp8() {
    for mode in MODES {
        assert_about(crossings(&[0, 1, 2], mode, false), 2.0);
        assert_about(crossings(&[0, 1, 2], mode, true), 1.0);
    }
}

#[test]
fn in_throughput_mode_a_token_crosses_once_per_node() {
    assert_about(crossings(&[0, 0, 0, 1, 1, 1], Mode::LowLatency, false), 3.0);
    assert_about(crossings(&[0, 0, 0, 1, 1, 1], Mode::Throughput, false), 1.0);
    assert_about(crossings(&[0, 1, 1, 1], Mode::Throughput, false), 1.0);
    assert_about(crossings(&[0, 0, 1, 1, 2, 2], Mode::Throughput, false), 2.0);
}

#[test]
fn the_worst_routing_fills_the_footprints_rows() {
    in_both_modes(3, |world, mode| {
        let case =
            Case { tokens: vec![21], alignment: 4, route: |_, id| id % 4, ..Case::default() };
        let most = case.settings(mode).footprint::<bf16>(world).unwrap().max_rows;
        let mut exchange = case.exchange::<bf16>(world, mode);
        let rows = case.dispatch(&mut exchange, world.rank(), &mut Buffers::new()).unwrap().rows();
        assert!(rows <= most && (world.rank() > 0 || most <= rows + 4 * 4), "{rows} of {most}");
    });
}

#[test]
fn warm_calls_allocate_nothing_as_large_as_a_few_rows() {
    let Some((mut world, _)) = as_rank() else {
        for wire in WIRES {
            Job::start(4, "", |rank| wire.settings(rank)).expect_success(0..4);
        }
        return;
    };
    let case = Case { hidden: 7168, tokens: vec![64], ..Case::default() };
    let Input { tokens, ids, weights } = case.input::<bf16>(world.rank());
    for mode in MODES {
        let (mut exchange, mut rows) =
            (case.exchange::<bf16>(&mut world, mode), Rows::<bf16>::new());
        let mut output = tokens.clone();
        let largest = [(); 8].map(|()| {
            LARGEST.set(0);
            let handle = exchange.dispatch(&tokens, &ids, &weights, &mut rows).unwrap();
            exchange.combine(&handle, rows.values(), &mut output).unwrap();
            LARGEST.get()
        });
        assert!(largest[0] > 0, "nothing is measured");
        assert!(largest[4..].iter().all(|&bytes| bytes < 28 << 10), "{mode}: {largest:?}");
        world.barrier().unwrap();
    }
}

#[test]
fn throughput_mode_holds_under_128_mib_beyond_its_input_and_output() {
    let Some((mut world, _)) = as_rank() else {
        for wire in [Wire::Shm, Wire::Tcp] {
            Job::start(2, "", |rank| wire.settings(rank)).expect_success(0..2);
        }
        return;
    };
    let case = Case { hidden: 1, experts: 256, top_k: 8, tokens: vec![4096], ..Case::default() };
    let (ids, case) = (case.input::<bf16>(world.rank()).ids, Case { hidden: 7168, ..case });
    let (tokens, weights) = (vec![bf16::ONE; 4096 * 7168], vec![0.25; ids.len()]);
    let (mut rows, mut output) = (Rows::<bf16>::new(), vec![bf16::NAN; tokens.len()]);
    let mut exchange = case.exchange::<bf16>(&mut world, Mode::Throughput);
    let handle = exchange.dispatch(&tokens, &ids, &weights, &mut rows).unwrap();
    exchange.combine(&handle, rows.values(), &mut output).unwrap();
    assert!(output.iter().all(|sum| sum.to_bits() == bf16::from_f32(2.0).to_bits()));

    let needed = (2 * size_of_val(&tokens[..]) + size_of_val(rows.values())) >> 10;
    let extra = status("VmHWM:") - needed;
    assert!(extra < 128 << 10, "the whole process held {extra} KiB more");
    world.barrier().unwrap();
}
