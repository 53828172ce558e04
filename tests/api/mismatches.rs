//! Ranks that make different calls all get an error that shows both, and no data crosses.

use tenon::{ErrorKind, Group, Op, Operation, Result};

use crate::common::processes::{Job, as_rank};
use crate::common::{WIRES, assert_error, world_of};

/// Makes the usual call, or the odd one out. The buffer starts as all ones.
type Call = fn(&mut Group, &mut [u32], bool) -> Result<()>;

const CASES: &[(Call, [&str; 2])] = &[
    (
        |w, b, odd| w.all_reduce(&mut b[..if odd { 512 } else { 1024 }], Op::Sum),
        ["(512 × u32", "(1024 × u32"],
    ),
    (|w, b, odd| w.all_reduce(&mut b[..usize::from(odd)], Op::Sum), ["(0 × u32", "(1 × u32"]),
    // These sizes choose different algorithms.
    (
        |w, b, odd| w.all_reduce(&mut b[..if odd { 1 << 20 } else { 2 }], Op::Sum),
        ["(1048576 × u32", "(2 × u32"],
    ),
    (
        |w, b, odd| w.all_reduce(&mut b[..if odd { 2 } else { 1 << 20 }], Op::Sum),
        ["(1048576 × u32", "(2 × u32"],
    ),
    (
        |w, b, odd| w.all_reduce(&mut b[..9], if odd { Op::Max } else { Op::Sum }),
        ["u32, max)", "u32, sum)"],
    ),
    (
        |w, b, odd| match odd {
            true => w.all_reduce::<f32>(bytemuck::cast_slice_mut(&mut b[..9]), Op::Sum),
            false => w.all_reduce(&mut b[..9], Op::Sum),
        },
        ["9 × f32", "9 × u32"],
    ),
    (
        |w, b, odd| if odd { w.barrier() } else { w.all_reduce(&mut b[..9], Op::Sum) },
        ["called barrier", "called all_reduce"],
    ),
    (
        |w, b, odd| {
            if odd { w.broadcast(&mut b[..9], 0) } else { w.all_reduce(&mut b[..9], Op::Sum) }
        },
        ["called broadcast", "called all_reduce"],
    ),
    // Two roots that both finish without hearing from anyone.
    (|w, b, odd| w.broadcast(&mut b[..9], if odd { 2 } else { 0 }), ["root 2)", "root 0)"]),
    // Each waits for the other, and nobody sends.
    (|w, b, odd| w.broadcast(&mut b[..9], if odd { 0 } else { 2 }), ["root 2)", "root 0)"]),
    (|w, b, odd| w.reduce(&mut b[..9], Op::Max, usize::from(odd)), ["root 1)", "root 0)"]),
    (
        |w, b, odd| {
            w.run(Operation::all_gather(&mut b[..6]).counts(if odd {
                &[1, 2, 2, 1]
            } else {
                &[2, 1, 2, 1]
            }))
            .map(drop)
        },
        ["all_gather(6 × u32", "counts hashing"],
    ),
    (
        |w, _, odd| w.window::<u8>(if odd { 5 } else { 6 }, 1).map(drop),
        ["window(5 × u8", "window(6 × u8"],
    ),
    (
        |w, _, odd| if odd { w.duplicate().map(drop) } else { w.barrier() },
        ["called duplicate", "called barrier"],
    ),
];

#[test]
fn every_rank_is_shown_both_calls() {
    let Some((mut world, _)) = as_rank() else {
        return WIRES
            .into_iter()
            .for_each(|wire| Job::start(4, "", |rank| wire.settings(rank)).expect_success(0..4));
    };
    let groups: Vec<_> = CASES.iter().map(|_| world.duplicate().unwrap()).collect();
    for (mut group, (call, words)) in groups.into_iter().zip(CASES) {
        let result = call(&mut group, &mut vec![1; 1 << 20], world.rank() == 2);
        assert!(result.is_err() || words[0].starts_with("root"), "{words:?} succeeded");
        let error = result.and_then(|()| group.barrier()).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, words);
        assert!(error.ranks().contains(&2), "{error}");
    }
    world.barrier().unwrap();
}

#[test]
fn no_rank_consumes_data_from_another_call() {
    for (wire, count) in WIRES.into_iter().flat_map(|wire| [(wire, 4), (wire, 1 << 20)]) {
        world_of(
            2,
            |rank| wire.settings(rank),
            |mut world| {
                let (me, op) = (world.rank() as u32, [Op::Sum, Op::BitXor][world.rank()]);
                let mut values = vec![me + 5; count];
                assert_error(
                    &world.all_reduce(&mut values, op).unwrap_err(),
                    ErrorKind::Mismatch,
                    &["sum", "bit-xor"],
                );
                assert!(values.iter().all(|&value| value == me + 5));
            },
        );
    }
}

#[test]
fn an_uneven_all_to_all_checks_each_message() {
    crate::common::on_every_wire(2, |mut world| {
        let (sends, expects) = [([1, 400_000], [1, 1]), ([1, 1], [3, 1])][world.rank()];
        let (input, output) = (vec![0u8; sends.iter().sum()], vec![0u8; expects.iter().sum()]);
        let operation =
            Operation::all_to_all(output).input(input).counts(&expects).input_counts(&sends);
        assert_error(
            &world.run(operation).unwrap_err(),
            ErrorKind::Mismatch,
            &["sent 400000 elements", "buffer for 3"],
        );
    });
}

#[test]
fn a_call_on_a_group_that_a_peer_has_dropped_does_not_wait_for_the_timeout() {
    crate::common::on_every_wire(2, |mut world| {
        let copy = world.duplicate().unwrap();
        if let Some(mut copy) = Some(copy).filter(|_| world.rank() == 0) {
            assert_error(
                &copy.barrier().unwrap_err(),
                ErrorKind::Mismatch,
                &["rank 1", "dropped the group"],
            );
        }
        world.barrier().unwrap();
    });
}
