//! Checks of windows. The engine carries a window's puts by shared memory or by an RMA channel if
//! the transport has either, and otherwise in frames.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tenon_engine::{Call, Communicator, Window, WindowExt};
use tenon_transport_core::ErrorKind;

use super::messages::ranks;
use super::script::{LIMIT, Script};
use crate::{Subject, pattern};

fn open(comm: &Communicator, len: usize, limit: Duration) -> Window<u8> {
    let swap = |mine: &[u8], theirs: &mut [u8]| {
        let (ranks, len) = (comm.members().len(), mine.len() / comm.members().len());
        let script = (0..ranks).fold(Script::default(), |script, peer| {
            script.send(peer, 0, mine[peer * len..][..len].to_vec()).recv(peer, 0, len)
        });
        script.run(comm).map(|received| theirs.copy_from_slice(&received.concat()))
    };
    Window::open(comm.share().unwrap(), ("window", Call::default()), (len, 2), limit, swap).unwrap()
}

fn read(window: &Window<u8>, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    window.read(offset, &mut bytes).unwrap();
    bytes
}

pub fn a_signal_vouches_for_the_puts_before_it(subject: &Subject) {
    const SLOT: usize = 300_001;
    ranks(subject, 3, |me, comm| {
        let mut window = open(&comm, 4 * SLOT, LIMIT);
        for (round, len) in (1..).zip([1, SLOT, 0, 4097, SLOT]) {
            let bytes = |from: usize| pattern(round as usize * 3 + from, len);
            window.write(3 * SLOT, &bytes(me)).unwrap();
            for to in 0..3 {
                // Half from a slice, and half from the window's own last slot.
                window.put(to, me * SLOT, &bytes(me)[..len / 2]).unwrap();
                window
                    .put_signal(
                        to,
                        me * SLOT + len / 2,
                        3 * SLOT + len / 2..3 * SLOT + len,
                        0,
                        round,
                    )
                    .unwrap();
            }
            window.flush().unwrap();
            window.write(3 * SLOT, &vec![0; len]).unwrap();
            for from in 0..3 {
                assert_eq!(window.wait(from, 0, round).unwrap(), round);
                assert!(read(&window, from * SLOT, len) == bytes(from), "round {round}");
                window.signal(from, 1, round).unwrap();
            }
            (0..3).for_each(|from| assert!(window.wait(from, 1, round).unwrap() >= round));
        }
    });
}

pub fn puts_need_no_call_on_their_target(subject: &Subject) {
    // More than any transport's buffers hold.
    const LEN: usize = 24 << 20;
    let flushed = Barrier::new(2);
    ranks(subject, 2, |me, comm| {
        let (mut window, bytes) = (open(&comm, LEN, LIMIT), pattern(0, LEN));
        let sent =
            (me == 0).then(|| window.put_signal(1, 0, &bytes, 0, 7).and_then(|()| window.flush()));
        flushed.wait();
        sent.transpose().unwrap();
        if me == 1 {
            assert_eq!(window.wait(0, 0, 1).unwrap(), 7);
            assert!(read(&window, 0, LEN) == bytes);
        }
    });
}

pub fn a_window_may_be_dropped_while_a_peer_puts_into_it(subject: &Subject) {
    const LEN: usize = 400_000;
    ranks(subject, 2, |me, comm| {
        for round in 0..4 {
            let mut window = open(&comm, LEN, LIMIT);
            if me == round % 2 {
                (0..8).try_for_each(|_| window.put(1 - me, 0, 0..LEN)).unwrap();
                window.flush().unwrap();
            }
            drop(window);
            let swap = Script::default().send(1 - me, 0, vec![7]).recv(1 - me, 0, 1);
            assert_eq!(swap.run(&comm).unwrap(), [[7]]);
        }
    });
}

pub fn a_signal_wakes_a_sleeper(subject: &Subject) {
    const ROUNDS: u32 = 12;
    ranks(subject, 2, |me, comm| {
        let (mut window, start) = (open(&comm, 0, LIMIT), Instant::now());
        for round in 1..=u64::from(ROUNDS) {
            if round as usize % 2 == me {
                sleep(Duration::from_millis(15));
                window.signal(1 - me, 0, round).unwrap();
            } else {
                window.wait(1 - me, 0, round).unwrap();
            }
        }
        assert!(start.elapsed() < Duration::from_secs(1) * ROUNDS, "wake-ups were lost");
    });
}

pub fn a_put_out_of_bounds_is_an_error_on_both_sides(subject: &Subject) {
    let opened = Barrier::new(2);
    ranks(subject, 2, |me, comm| {
        let mut window = open(&comm, 100, LIMIT);
        opened.wait();
        let result =
            if me == 0 { window.put(1, 98, &[1, 2, 3]) } else { window.wait(0, 0, 1).map(drop) };
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        assert!(
            error.to_string().contains("3 elements from 98 on, but the window has 100"),
            "{error}"
        );
        assert_eq!(read(&window, 98, 2), [0, 0]);
    });
}
