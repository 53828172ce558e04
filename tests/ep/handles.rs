//! A handle owns a routing for as long as it lives.

use fastrand::Rng;
use tenon::bf16;
use tenon::ep::Rows;

use crate::common::experts::{Buffers, Case, Input, MODES};
use crate::{in_both_modes, on_nodes};

#[test]
fn a_handle_serves_the_backward_pass() {
    in_both_modes(4, |world, mode| {
        let (me, case) = (world.rank(), Case { alignment: 4, ..Case::default() });
        let (mut exchange, mut buffers) = (case.exchange::<bf16>(world, mode), Buffers::new());
        let handle = case.dispatch(&mut exchange, me, &mut buffers).unwrap();
        let mut output = case.blank(&handle);
        for (seed, fp8) in [(1, false), (2, true), (3, false)] {
            let case = Case { fp8, ..case.clone() };
            let gradients = |rank| Input {
                tokens: case.with_seed(seed).input::<bf16>(rank).tokens,
                ..case.input(rank)
            };
            let all: Vec<_> = (0..world.size()).map(gradients).collect();
            match fp8 {
                true => exchange.dispatch_again(&handle, &all[me].tokens, &mut buffers.fp8),
                false => exchange.dispatch_again(&handle, &all[me].tokens, &mut buffers.plain),
            }
            .unwrap();
            let arrived = case.arrived(&buffers);
            case.check_rows_from(&all, world, exchange.local_experts(), &arrived);

            let results = case.results(exchange.local_experts(), &arrived);
            exchange.combine_unweighted(&handle, &results, &mut output).unwrap();
            case.check_sums(&all[me], &output, |_| 1.0);
            exchange.combine(&handle, &results, &mut output).unwrap();
            case.check_sums(&all[me], &output, |weight| weight);
        }
    });
}

#[test]
fn a_scalar_for_each_row_returns_to_its_pick() {
    for nodes in [&[0, 0, 0][..], &[0, 0, 1, 1, 1], &[0]] {
        on_nodes(nodes, |mut world| {
            let mut rng = Rng::with_seed(7);
            for mode in MODES.repeat(12) {
                let case = Case::draw(&mut rng, nodes.len());
                let (mut exchange, mut rows) =
                    (case.exchange(&mut world, mode), Rows::<f32>::new());
                let Input { tokens, ids, weights } = case.input::<f32>(world.rank());
                let handle = exchange.dispatch(&tokens, &ids, &weights, &mut rows).unwrap();
                let mut returned = vec![f32::NAN; weights.len()];
                exchange.combine_scalars(&handle, rows.weights(), &mut returned).unwrap();
                let sent = ids.iter().zip(weights).map(|(&id, w)| if id < 0 { 0.0 } else { w });
                assert_eq!(returned, sent.collect::<Vec<_>>(), "{case:?}");
            }
        });
    }
}

#[test]
fn several_handles_live_at_once_and_are_combined_in_any_order() {
    in_both_modes(4, |world, mode| {
        let mut exchange = Case::default().exchange::<bf16>(world, mode);
        let mut buffers = Buffers::new();
        let layers = [0, 1, 2, 3, 4].map(|seed| {
            let case = Case { seed, tokens: vec![30 - 6 * seed as usize, 11], ..Case::default() };
            let handle = case.dispatch(&mut exchange, world.rank(), &mut buffers).unwrap();
            (case.results(exchange.local_experts(), &case.arrived(&buffers)), handle, case)
        });
        for (results, handle, case) in [4, 0, 2, 2, 1, 3].map(|layer| &layers[layer]) {
            let mut output = case.blank(handle);
            exchange.combine(handle, results, &mut output).unwrap();
            case.check_output(world.rank(), &output);
        }
    });
}
