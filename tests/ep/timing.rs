//! Results do not depend on who is early or late.

use std::thread;
use std::time::Duration;

use bytemuck::cast_slice;
use fastrand::Rng;
use tenon::Group;
use tenon::ep::Mode;

use crate::common::experts::{Buffers, Case, MODES};
use crate::{in_both_modes, on_nodes};

/// Nothing but the calls themselves keeps the ranks in step, so one may be a whole call ahead.
/// Tokens are `f32`, in which a sum in another order would show.
fn repeat_with_delays(world: &mut Group, mode: Mode, rounds: usize) {
    let case = Case { hidden: 16, top_k: 6, tokens: vec![9, 5], chunk: Some(2), ..Case::default() };
    let (mut exchange, mut buffers) = (case.exchange::<f32>(world, mode), Buffers::new());
    // With an odd number of them, a slot's old contents are never the right ones.
    let cases = [0, 1, 2, 3, 4].map(|seed| Case { fp8: seed == 3, ..case.with_seed(seed) });
    let firsts = cases.each_ref().map(|case| case.round(world, &mut exchange, &mut buffers));

    let mut rng = Rng::with_seed(world.rank() as u64);
    let mut dawdle = || match rng.u8(..32) {
        0 => thread::sleep(Duration::from_micros(rng.u64(..1000))),
        1..8 => thread::yield_now(),
        _ => {}
    };
    for (case, (rows, sums)) in cases.iter().zip(&firsts).cycle().take(rounds) {
        dawdle();
        let handle = case.dispatch(&mut exchange, world.rank(), &mut buffers).unwrap();
        assert_eq!(case.arrived(&buffers), *rows);
        dawdle();
        let (results, mut output) =
            (case.results(exchange.local_experts(), rows), case.blank(&handle));
        exchange.combine(&handle, &results, &mut output).unwrap();
        assert_eq!(cast_slice::<_, u32>(&output), cast_slice(sums));
    }
}

#[test]
fn thousands_of_calls_with_random_delays_give_the_same_bytes() {
    in_both_modes(4, |world, mode| repeat_with_delays(world, mode, 1000));
}

#[test]
fn delays_change_nothing_on_uneven_nodes_either() {
    for nodes in [&[0, 0, 0, 1][..], &[0, 0, 0, 1, 1, 1]] {
        on_nodes(nodes, |mut world| MODES.map(|mode| repeat_with_delays(&mut world, mode, 200)));
    }
}

#[test]
fn a_rank_with_nothing_to_wait_for_cannot_run_over_a_slow_one() {
    in_both_modes(3, |world, mode| {
        // Only the last rank gets rows, and no combine holds the others back.
        let case = Case { route: |_, random| 8 + random % 4, ..Case::default() };
        let (mut exchange, mut buffers) = (case.exchange::<f32>(world, mode), Buffers::new());
        let mut arrivals = Vec::new();
        for case in (0..12).map(|seed| case.with_seed(seed)) {
            if world.rank() == 2 {
                thread::sleep(Duration::from_millis(2));
            }
            case.dispatch(&mut exchange, world.rank(), &mut buffers).unwrap();
            arrivals.push((case.arrived(&buffers), case));
        }
        for (arrived, case) in arrivals {
            case.check_rows::<f32>(world, exchange.local_experts(), &arrived);
        }
    });
}
