//! Sends and receives.

use std::time::Duration;

use tenon::{ErrorKind, Operation, Source};

use crate::common::{assert_error, on_every_wire};

#[test]
fn a_receive_from_any_rank_says_who_sent_and_how_much() {
    on_every_wire(4, |mut world| {
        // Reversed, so that a rank in the group is not its rank in the world.
        let mut group = world.split(0, 9 - world.rank()).unwrap();
        let me = group.rank();
        if me > 0 {
            group.send(&vec![me as u32; me * 30_000], 0, 5).unwrap();
        } else {
            let mut senders = Vec::from_iter((1..4).map(|_| {
                let mut buffer = vec![0u32; 100_000];
                let received = group.recv(&mut buffer, Source::Any, 5).unwrap();
                let (filled, rest) = buffer.split_at(received.count);
                assert!(filled == vec![received.source as u32; received.source * 30_000]);
                assert!(rest.iter().all(|&element| element == 0));
                received.source
            }));
            senders.sort_unstable();
            assert_eq!(senders, [1, 2, 3]);
        }
    });
}

#[test]
fn receives_match_in_the_order_that_they_were_posted() {
    on_every_wire(2, |mut world| {
        if world.rank() == 0 {
            world.barrier().unwrap();
            return (1..=3u8).for_each(|value| world.send(&[value], 1, 0).unwrap());
        }
        let sources = [Source::Rank(0), Source::Any, Source::Rank(0)];
        let mut requests = sources.map(|from| world.start(Operation::recv([0u8], from)));
        world.barrier().unwrap();
        assert_eq!(requests.each_mut().map(|request| request.wait().unwrap()), [[1], [2], [3]]);
    });
}

#[test]
fn a_ring_of_large_messages_does_not_deadlock_even_on_one_rank() {
    for size in [1, 3] {
        on_every_wire(size, |mut world| {
            let (next, previous) = ((world.rank() + 1) % size, (world.rank() + size - 1) % size);
            let mut arrived = vec![usize::MAX; 1 << 20];
            world.send_recv(&vec![world.rank(); 1 << 20], next, &mut arrived, previous, 0).unwrap();
            assert!(arrived.iter().all(|&from| from == previous));
        });
    }
}

#[test]
fn a_scoped_receive_says_what_it_got() {
    on_every_wire(2, |mut world| {
        let other = 1 - world.rank();
        let outcome = world.scope(|scope| {
            let mut request = scope.start(Operation::send_recv([7u8], other, [0; 2], Source::Any));
            Ok((request.wait()?.output, request.received().map(|got| (got.source, got.count))))
        });
        assert_eq!(outcome.unwrap(), ([7, 0], Some((other, 1))));
    });
}

#[test]
fn a_receive_that_times_out_is_withdrawn_and_loses_nothing() {
    on_every_wire(2, |mut world| {
        let patient = world.timeout();
        if world.rank() == 1 {
            world.set_timeout(Duration::from_millis(30));
            let error = world.recv(&mut [0u8], 0, 0).unwrap_err();
            assert_error(&error, ErrorKind::Timeout, &["rank 0"]);
            world.set_timeout(patient);
            let withdrawn =
                world.scope(|scope| Ok(scope.start(Operation::recv([9u8], 0)).reclaim()));
            assert_eq!(withdrawn.unwrap(), Some([9]));
        }
        world.barrier().unwrap();
        let mut value = [7u8 * (1 - world.rank() as u8)];
        if world.rank() == 0 {
            world.send(&value, 1, 0).unwrap()
        } else {
            world.recv(&mut value, 0, 0).unwrap();
        }
        assert_eq!(value, [7]);
    });
}

#[test]
fn a_send_that_times_out_fails_the_group() {
    on_every_wire(2, |mut world| {
        world.barrier().unwrap();
        let error = if world.rank() == 0 {
            world.set_timeout(Duration::from_millis(100));
            world.send(&vec![0u8; 1 << 20], 1, 0).unwrap_err()
        } else {
            world.recv(&mut [0u8], 0, 1).unwrap_err()
        };
        assert_error(&error, ErrorKind::Timeout, &["rank 1"]);
        assert_error(&world.barrier().unwrap_err(), ErrorKind::Timeout, &["rank 1"]);
    });
}

#[test]
fn a_message_that_is_too_long_or_of_another_type_is_not_delivered() {
    for (count, words) in [(5, ["sent 5 elements", "a buffer for 4"]), (4, ["of i32", "of f32"])] {
        on_every_wire(2, |mut world| {
            let mut buffer = [0.0f32; 4];
            let result = match (world.rank(), count) {
                (0, 5) => world.send(&[1.0f32; 5], 1, 0),
                (0, _) => world.send(&[1i32; 4], 1, 0),
                _ => world.recv(&mut buffer, 0, 0).map(drop),
            };
            assert_error(
                &result.and_then(|()| world.barrier()).unwrap_err(),
                ErrorKind::Mismatch,
                &words,
            );
            assert_eq!(buffer, [0.0; 4]);
        });
    }
}

#[test]
fn a_rank_that_leaves_fails_only_the_receive_that_awaited_it() {
    on_every_wire(3, |mut world| {
        let standing = (world.rank() == 0).then(|| world.start(Operation::recv([0u8], 2)));
        world.barrier().unwrap();
        if let Some(mut standing) = standing {
            assert_error(&standing.wait().unwrap_err(), ErrorKind::RankFailed, &["rank 2", "left"]);
            world.send(&[1u8], 1, 0).unwrap();
        } else if world.rank() == 1 {
            world.recv(&mut [0u8], 0, 0).unwrap();
        }
    });
}
