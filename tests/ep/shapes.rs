//! Any routing, shape, type and layout of ranks gives what the sequential program does.

use fastrand::Rng;
use tenon::ep::{Exchange, Mode, Placement, Rows, Settings};
use tenon::gemm::{Layout, Weights};
use tenon::moe::{Activation, Experts, Gate};
use tenon::testkit::Network;
use tenon::{Config, E4m3Fnuz, Fp8Format, Group, Registry, bf16, f16, testkit};
use tenon_cpu_kernels::experts::Workspace;

use crate::common::experts::Case;
use crate::common::{on_every_wire, with};
use crate::{in_both_modes, on_nodes};

fn check(size: usize, case: &Case) {
    on_every_wire(size, |mut world| case.check::<bf16>(&mut world));
}

#[test]
fn a_case_worked_by_hand_comes_out_right() {
    in_both_modes(2, |world, mode| {
        let settings = Settings::new(1, 4, 2, 2).mode(mode).alignment(2);
        let mut exchange = Exchange::<f32>::new(world, settings).unwrap();
        let (me, mut rows) = (world.rank(), Rows::<f32>::new());
        let (tokens, ids) = [([1.0, 2.0], [3i64, 0, 2, 3]), ([3.0, 4.0], [-1, 3, 0, 0])][me];
        let handle = exchange.dispatch(&tokens, &ids, &[0.5, 0.25, 2.0, 1.0], &mut rows).unwrap();
        assert_eq!(exchange.local_experts(), [[0, 1], [2, 3]][me]);
        assert_eq!(rows.values(), [&[1.0, 4.0, 4.0, 0.0][..], &[2.0, 0.0, 1.0, 2.0, 3.0, 0.0]][me]);
        assert_eq!(rows.offsets(), [[0, 4, 4], [0, 2, 6]][me]);
        assert_eq!(rows.counts(), [[3, 0], [1, 3]][me]);
        assert_eq!((handle.tokens(), handle.tokens_received()), (2, [2, 3][me]));

        let mut output = [0.0; 2];
        exchange.combine(&handle, rows.values(), &mut output).unwrap();
        assert_eq!(output, [[0.75, 6.0], [0.75, 12.0]][me]);
    });
}

#[test]
fn every_type_of_token_arrives_on_one_to_four_ranks() {
    for size in 1..=4 {
        on_every_wire(size, |mut world| {
            Case::default().check::<f32>(&mut world);
            Case::default().check::<f16>(&mut world);
            Case::default().check::<bf16>(&mut world);
        });
    }
}

#[test]
fn a_rank_may_send_nothing_and_another_receive_nothing() {
    check(3, &Case { tokens: vec![0, 9, 20], route: |_, random| random % 8, ..Case::default() });
}

#[test]
fn all_ranks_may_have_nothing() {
    check(3, &Case { tokens: vec![0], ..Case::default() });
}

#[test]
fn a_token_with_no_expert_comes_back_as_zeros() {
    check(3, &Case { route: |token, id| if token % 2 == 0 { -1 } else { id }, ..Case::default() });
    check(3, &Case { route: |_, _| -1, ..Case::default() });
}

#[test]
fn all_tokens_reach_one_expert_through_a_tiny_ring() {
    let case = Case { tokens: vec![200], top_k: 1, chunk: Some(1), ..Case::default() };
    check(4, &Case { route: |_, _| 11, ..case });
}

#[test]
fn the_same_expert_twice_in_a_token_gives_two_rows() {
    check(4, &Case { top_k: 2, route: |token, _| token as i32 % 12, ..Case::default() });
}

#[test]
fn hidden_2880_with_top_16_works_with_and_without_fp8() {
    for fp8 in [false, true] {
        let tokens = vec![7, 4];
        check(4, &Case { hidden: 2880, experts: 64, top_k: 16, tokens, fp8, ..Case::default() });
    }
}

#[test]
fn fp8_may_end_in_a_partial_block() {
    on_every_wire(3, |mut world| {
        for (hidden, power_of_two) in [(5, false), (128, true), (129, false), (300, true)] {
            let case = Case { hidden, power_of_two, fp8: true, ..Case::default() };
            case.check::<bf16>(&mut world);
            case.check::<f32>(&mut world);
        }
    });
}

#[test]
fn hidden_sizes_may_be_odd() {
    for hidden in [1, 7, 1001] {
        check(3, &Case { hidden, ..Case::default() });
    }
}

#[test]
fn experts_need_not_divide_among_the_ranks_nor_reach_them_all() {
    for experts in [1, 3, 7] {
        check(4, &Case { experts, ..Case::default() });
        let placement = Placement::even(experts, 4);
        let lists: Vec<_> = (0..4).map(|rank| placement.experts_of(rank)).collect();
        assert_eq!(lists.concat(), Vec::from_iter(0..experts as u32));
        assert!(lists.iter().all(|list| list.len() <= experts.div_ceil(4)), "{lists:?}");
    }
}

#[test]
fn each_expert_starts_on_a_multiple_of_the_alignment() {
    for (alignment, fp8) in [(3, false), (16, true), (128, false)] {
        check(3, &Case { alignment, fp8, ..Case::default() });
    }
}

#[test]
fn nodes_may_be_uneven_and_their_ranks_scattered() {
    let layouts: [&[usize]; 4] =
        [&[0, 0, 0, 1, 1, 1], &[0, 0, 1, 1, 2, 2], &[0, 0, 0, 1], &[1, 0, 2, 0, 1]];
    for nodes in layouts {
        on_nodes(nodes, |mut world| {
            Case { top_k: 6, ..Case::default() }.check::<bf16>(&mut world);
            Case { chunk: Some(1), fp8: true, ..Case::default() }.check::<f32>(&mut world);
        });
    }
}

#[test]
fn the_default_mode_suits_the_number_of_tokens() {
    on_nodes(&[0], |mut world| {
        for (tokens, mode) in [(128, Mode::LowLatency), (4096, Mode::Throughput)] {
            let exchange = Exchange::<f32>::new(&mut world, Settings::new(8, 4, 2, tokens));
            assert_eq!(exchange.unwrap().mode(), mode);
            assert_eq!(mode.to_string().parse::<Mode>().unwrap(), mode);
        }
    });
}

/// Up to six ranks on up to three nodes.
fn draw_nodes(seed: u64) -> Vec<usize> {
    let mut rng = Rng::with_seed(seed);
    (0..rng.usize(2..=6)).map(|_| rng.usize(..3)).collect()
}

fn check_drawn_cases(mut world: Group, seed: u64, count: usize) {
    let mut rng = Rng::with_seed(seed);
    for _ in 0..count {
        let case = Case::draw(&mut rng, world.size());
        [Case::check::<f32>, Case::check::<f16>, Case::check::<bf16>][rng.usize(..3)](
            &case, &mut world,
        );
    }
}

#[test]
fn random_shapes_match_the_reference() {
    on_every_wire(4, |world| check_drawn_cases(world, 100, 8));
    for seed in 0..8 {
        on_nodes(&draw_nodes(seed), |world| check_drawn_cases(world, seed, 6));
    }
}

#[test]
fn random_shapes_match_the_reference_on_a_network_that_puts() {
    for seed in 20..26 {
        let nodes = draw_nodes(seed);
        let registry = Registry::new().with("simulated", Network::new(seed).with_puts().opener());
        testkit::threads(nodes.len(), &Config::new(), |me, config| {
            let config = with(config, &format!("transport=simulated node=node-{}", nodes[me]));
            check_drawn_cases(Group::connect(config, &registry).unwrap(), seed, 3);
        });
    }
}

#[test]
fn rows_in_fnuz_arrive_in_that_variant_and_the_experts_read_them_so() {
    in_both_modes(2, |world, mode| {
        let settings = Settings::new(4, 2, 1, 1).mode(mode);
        let mut exchange = Exchange::<f32>::new(world, settings).unwrap();
        assert_eq!(exchange.fp8_format(), Fp8Format::E4m3);
        let (mut rows, other) = (Rows::<E4m3Fnuz>::new(), 1 - world.rank() as i32);
        exchange.dispatch(&[480.0, 2.0, -0.0, -3.0], &[other], &[1.0], &mut rows).unwrap();
        assert_eq!(rows.values(), [0x7f, 0x40, 0x00, 0xc4].map(E4m3Fnuz));
        assert_eq!(rows.scales(), [2.0]);

        let up = Weights::new(&[0.0f32, 1.0, 1.0, -1.0], 1, 1, 4).unwrap();
        let down = Weights::new(&[1.0f32; 4], 1, 4, 1).unwrap();
        let experts = Experts::new(up, down, Gate::None, Activation::Relu2).unwrap();
        let (mut workspace, layout) = (Workspace::default(), Layout::contiguous(rows.offsets()));
        let results = workspace.apply(&experts, rows.values(), rows.scales(), layout).unwrap();
        assert_eq!(results, [25.0; 4]);
    });
}
