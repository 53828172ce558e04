//! Replicas of hot experts, and the counters that find them.

use tenon::ep::{Mode, Placement};
use tenon::{Group, Op, bf16};

use crate::common::experts::{Buffers, Case};
use crate::in_both_modes;

/// Half of all rows go to expert 0.
fn skewed() -> Case {
    let route = |_, random| if random % 2 == 0 { 0 } else { random };
    Case { hidden: 8, tokens: vec![120], route, ..Case::default() }
}

/// Each rank's counters after one checked round.
fn loads(case: &Case, world: &mut Group, mode: Mode) -> Vec<Vec<u64>> {
    let mut exchange = case.exchange::<bf16>(world, mode);
    case.round(world, &mut exchange, &mut Buffers::new());
    let mut all = vec![0; world.size() * case.experts];
    world.all_gather(exchange.load(), &mut all).unwrap();
    all.chunks(case.experts).map(<[u64]>::to_vec).collect()
}

#[test]
fn counters_add_up_the_rows_of_each_expert_until_they_are_reset() {
    in_both_modes(3, |world, mode| {
        let case = Case { alignment: 8, ..Case::default() };
        let (mut exchange, mut due) = (case.exchange::<bf16>(world, mode), [0; 12]);
        for seed in 0..3 {
            let (arrived, _) =
                case.with_seed(seed).round(world, &mut exchange, &mut Buffers::new());
            for (&expert, &count) in exchange.local_experts().iter().zip(&arrived.counts) {
                due[expert as usize] += u64::from(count);
            }
            assert_eq!(exchange.load(), due);
        }
        exchange.reset_load();
        assert_eq!(exchange.load(), [0; 12]);
    });
}

#[test]
fn replicas_share_an_experts_rows() {
    let homes = vec![vec![0, 1, 2], vec![5, 4, 3, 0], vec![6, 7, 0, 8], vec![0, 9, 10, 11]];
    let case = Case { placement: Some(Placement::new(homes)), ..skewed() };
    in_both_modes(4, |world, mode| {
        let shares: Vec<_> = loads(&case, world, mode).iter().map(|load| load[0]).collect();
        let fair = shares.iter().sum::<u64>() / 4;
        assert!(shares.iter().all(|share| share.abs_diff(fair) < fair / 3), "{shares:?}");
    });
}

#[test]
fn replicas_share_the_rows_of_a_single_sender_too() {
    let homes = vec![(1..12).collect(), vec![0], vec![0]];
    let case = Case { placement: Some(Placement::new(homes)), tokens: vec![120, 0, 0], ..skewed() };
    in_both_modes(3, |world, mode| {
        let loads = loads(&case, world, mode);
        let (one, other) = (loads[1][0], loads[2][0]);
        assert!(one.abs_diff(other) < (one + other) / 3, "{loads:?}");
    });
}

#[test]
fn a_balanced_placement_relieves_the_busiest_rank() {
    in_both_modes(4, |world, mode| {
        let busiest = |loads: &[Vec<u64>]| loads.iter().map(|load| load.iter().sum::<u64>()).max();
        let before = loads(&skewed(), world, mode);
        let mut total = before[world.rank()].clone();
        world.all_reduce(&mut total, Op::Sum).unwrap();
        let placement = Placement::balanced(&total, 4, 4).unwrap();
        assert!((0..4).all(|rank| placement.experts_of(rank).len() <= 4), "{placement:?}");

        let after = loads(&Case { placement: Some(placement), ..skewed() }, world, mode);
        let fair = total.iter().sum::<u64>() / 4;
        assert!(busiest(&before) > Some(2 * fair), "{before:?}");
        assert!(busiest(&after) < Some(fair + fair / 3), "{after:?}");
    });
}
