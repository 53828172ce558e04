//! Ranks that die or leave.

use std::time::Duration;
use std::{iter, thread};

use tenon::ep::{Mode, Placement};
use tenon::{ErrorKind, bf16};

use crate::common::experts::{Buffers, Case, Input, MODES};
use crate::common::processes::{Job, as_rank, report};
use crate::common::{WIRES, assert_blames, world_of};

#[test]
fn survivors_of_a_rank_killed_in_mid_dispatch_rebuild_with_a_new_map() {
    let Some((mut world, mode)) = as_rank() else {
        for (wire, mode) in WIRES.into_iter().flat_map(|wire| MODES.map(|mode| (wire, mode))) {
            let mut job = Job::start(4, &mode.to_string(), |rank| wire.settings(rank));
            (0..4).for_each(|rank| assert_eq!(job.line(rank), "ready"));
            thread::sleep(Duration::from_millis(20));
            job.signal(2, libc::SIGKILL);
            job.expect_success([0, 1, 3]);
        }
        return;
    };
    let mode: Mode = mode.parse().unwrap();
    let case = Case { hidden: 1024, tokens: vec![100], chunk: Some(4), ..Case::default() };
    let (mut exchange, mut buffers) = (case.exchange::<bf16>(&mut world, mode), Buffers::new());
    case.round(&mut world, &mut exchange, &mut buffers);
    world.barrier().unwrap();
    report("ready");

    let Input { tokens, ids, weights } = case.input::<bf16>(world.rank());
    let calls =
        iter::repeat_with(|| exchange.dispatch(&tokens, &ids, &weights, &mut buffers.plain));
    let error = calls.take(1_000_000).find_map(Result::err).expect("a fault");
    assert_blames(&error, ErrorKind::RankFailed, 2);
    drop(exchange);

    let mut survivors = world.shrink().unwrap();
    assert_eq!(survivors.members(), [0, 1, 3]);
    let case = Case { placement: Some(Placement::balanced(&[1; 12], 3, 5).unwrap()), ..case };
    let mut exchange = case.exchange(&mut survivors, mode);
    case.round(&mut survivors, &mut exchange, &mut buffers);
    survivors.barrier().unwrap();
}

#[test]
fn ranks_may_exit_as_soon_as_their_own_combine_returns() {
    for (wire, mode) in WIRES.repeat(3).into_iter().flat_map(|wire| MODES.map(|mode| (wire, mode)))
    {
        // Three ranks have no sums to wait for, and owe the first many.
        let case = Case { hidden: 2048, tokens: vec![200, 0, 0, 0], ..Case::default() };
        world_of(
            4,
            |rank| wire.settings(rank),
            |mut world| {
                let mut exchange = case.exchange::<bf16>(&mut world, mode);
                case.round(&mut world, &mut exchange, &mut Buffers::new());
            },
        );
    }
}
