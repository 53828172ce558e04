//! Checks of a transport under the real engine, with ranks as threads.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tenon_engine::Communicator;
use tenon_transport_core::ErrorKind;

use super::script::{LIMIT, Script};
use crate::{Subject, pattern, threads};

/// Message sizes on both sides of every threshold that the suite or a built-in transport sets.
pub(super) const SIZES: [usize; 14] = [
    0,
    1,
    7,
    16,
    17,
    200,
    201,
    4096,
    8191,
    64 << 10,
    (64 << 10) + 1,
    (256 << 10) + 1,
    600_001,
    2_500_003,
];

/// Connects `size` ranks over the transport under test, and runs `rank` on each.
pub(super) fn ranks(subject: &Subject, size: usize, rank: impl Fn(usize, Communicator) + Sync) {
    threads(size, &subject.config, |me, config| {
        let comm =
            Communicator::connect(&config, &subject.registry, |_| "a test".into(), &mut |_| Ok(()));
        rank(me, comm.expect("connecting"));
    });
}

fn swap_every_size(subject: &Subject, script: fn() -> Script) {
    ranks(subject, 2, |me, comm| {
        for len in SIZES {
            let swap = script().send(1 - me, 0, pattern(len + me, len)).recv(1 - me, 0, len);
            assert!(swap.run(&comm).unwrap() == [pattern(len + 1 - me, len)], "{len} bytes");
        }
    });
}

pub fn messages_of_every_size_arrive_intact(subject: &Subject) {
    swap_every_size(subject, Script::default);
}

pub fn pieces_for_a_reduction_never_split_an_element(subject: &Subject) {
    swap_every_size(subject, Script::absorbing);
}

pub fn tags_match_out_of_order_and_each_keeps_its_order(subject: &Subject) {
    let message = |index: usize| pattern(index, SIZES[index % 12]);
    ranks(subject, 2, |me, comm| {
        if me == 0 {
            let sends = (0..30)
                .fold(Script::default(), |s, index| s.send(1, index as u64 % 3, message(index)));
            sends.run(&comm).unwrap();
            return;
        }
        for index in [2, 0, 1].into_iter().flat_map(|tag| (tag..30).step_by(3)) {
            let got = Script::default().recv(0, index as u64 % 3, 1 << 20).run(&comm).unwrap();
            assert!(got == [message(index)], "message {index}");
        }
    });
}

pub fn a_sender_may_run_far_ahead_of_its_receiver(subject: &Subject) {
    // The sender sends several times its eager credit, while the oldest message in the receiver's
    // queue of unexpected messages stays unmatched.
    const COUNT: usize = 1500;
    ranks(subject, 2, |me, comm| {
        if me == 0 {
            let first = Script::default().send(1, 1, pattern(0, 10));
            (0..COUNT)
                .fold(first, |s, index| s.send(1, 0, pattern(index, 3001)))
                .run(&comm)
                .unwrap();
            return;
        }
        sleep(Duration::from_millis(50));
        for index in 0..COUNT {
            let got = Script::default().recv(0, 0, 3001).run(&comm).unwrap();
            assert!(got == [pattern(index, 3001)], "message {index}");
        }
        assert_eq!(Script::default().recv(0, 1, 10).run(&comm).unwrap(), [pattern(0, 10)]);
    });
}

pub fn all_ranks_may_connect_to_each_other_at_once(subject: &Subject) {
    const SIZE: usize = 6;
    ranks(subject, SIZE, |me, comm| {
        let script = (0..SIZE).fold(Script::default(), |script, peer| {
            script.send(peer, 0, pattern(me * SIZE + peer, 5000)).recv(peer, 0, 5000)
        });
        let due: Vec<_> = (0..SIZE).map(|peer| pattern(peer * SIZE + me, 5000)).collect();
        assert!(script.run(&comm).unwrap() == due);
    });
}

pub fn an_unmatched_large_message_blocks_no_other(subject: &Subject) {
    let large = pattern(0, 3 << 20);
    ranks(subject, 2, |me, comm| {
        if me == 0 {
            Script::default().send(1, 0, large.clone()).send(1, 1, vec![7]).run(&comm).unwrap();
        } else {
            assert_eq!(Script::default().recv(0, 1, 1).run(&comm).unwrap(), [[7]]);
            assert!(Script::default().recv(0, 0, large.len()).run(&comm).unwrap()[0] == large);
        }
    });
}

pub fn a_sleeping_rank_is_woken(subject: &Subject) {
    // The engine polls after two seconds even if nothing wakes it, so each lost wake-up adds that
    // much time.
    const ROUNDS: u32 = 12;
    ranks(subject, 2, |me, comm| {
        let start = Instant::now();
        for round in 0..ROUNDS {
            if round as usize % 2 == me {
                sleep(Duration::from_millis(15));
                Script::default().send(1 - me, 0, vec![1; 100]).run(&comm).unwrap();
            } else {
                Script::default().recv(1 - me, 0, 100).run(&comm).unwrap();
            }
        }
        assert!(start.elapsed() < Duration::from_secs(1) * ROUNDS, "wake-ups were lost");
    });
}

pub fn what_a_rank_sent_before_leaving_arrives(subject: &Subject) {
    ranks(subject, 2, |me, comm| {
        for index in 0..8 {
            if me == 0 {
                Script::default().send(1, 0, pattern(index, 60_000)).run(&comm).unwrap();
            } else {
                sleep(Duration::from_millis(10));
                assert!(
                    Script::default().recv(0, 0, 60_000).run(&comm).unwrap()
                        == [pattern(index, 60_000)]
                );
            }
        }
        if me == 1 {
            let error = Script::default().recv(0, 0, 1).run(&comm).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankFailed, &[0][..]), "{error}");
        }
    });
}

pub fn an_abort_ends_a_transfer_half_way(subject: &Subject) {
    let started = Barrier::new(2);
    ranks(subject, 2, |me, comm| {
        // The second receive keeps the script from completing, however fast the first is.
        let script = Script::default().send(1 - me, 0, vec![1; 32 << 20]).recv(1 - me, 0, 32 << 20);
        let mut pending = comm.start(script.recv(1 - me, 1, 1).work());
        started.wait();
        if me == 0 {
            sleep(Duration::from_millis(5));
            comm.abort("enough");
        }
        let error = Script::received(pending.wait(LIMIT).unwrap()).map(drop).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[0][..]), "{error}");
        assert!(error.to_string().contains("enough"), "{error}");
    });
}
