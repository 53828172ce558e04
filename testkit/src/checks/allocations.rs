//! Checks of messages in memory from `alloc`, which a transport that can put sends with no copy.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use tenon_transport_core::{Error, ErrorKind};

use super::messages::{SIZES, ranks};
use super::script::{LIMIT, Script};
use crate::{Subject, pattern};

pub fn messages_arrive_intact_whichever_side_is_allocated(subject: &Subject) {
    ranks(subject, 2, |me, comm| {
        // Whether the source is allocated, whether the target is, and whether the receiver takes
        // the message in pieces, as a reduction does.
        let forms =
            [(true, true, false), (true, false, false), (false, true, false), (true, true, true)];
        for (len, (sends, receives, absorbs)) in
            SIZES[5..].iter().flat_map(|&len| forms.map(|f| (len, f)))
        {
            let script = if absorbs { Script::absorbing() } else { Script::default() };
            let swap = script.send(1 - me, 0, pattern(len + me, len)).recv(1 - me, 0, len);
            let got = swap.allocated(&comm, sends, receives).run(&comm).unwrap();
            assert!(got == [pattern(len + 1 - me, len)], "{len} bytes, {sends}, {receives}");
        }
    });
}

pub fn a_sender_may_leave_as_soon_as_its_send_returns(subject: &Subject) {
    const LEN: usize = 700_001;
    for sender in [0, 1, 0, 1] {
        ranks(subject, 2, |me, comm| {
            let script = match me == sender {
                true => Script::default().send(1 - me, 0, pattern(0, LEN)),
                false => Script::default().recv(1 - me, 0, LEN),
            };
            let got = script.allocated(&comm, true, true).run(&comm).unwrap();
            assert!(me == sender || got == [pattern(0, LEN)]);
        });
    }
}

pub fn nothing_touches_a_failed_calls_memory_and_the_pair_lives_on(subject: &Subject) {
    const LEN: usize = 3 << 20;
    let started = Barrier::new(2);
    ranks(subject, 2, |me, world| {
        for round in 0..6 {
            let group = world.derive(&[0, 1], [round]).unwrap();
            // The last receive keeps the script from completing, however fast the first is.
            let script = Script::default().send(1 - me, 0, vec![1; LEN]).recv(1 - me, 0, LEN);
            let mut pending =
                group.start(script.recv(1 - me, 1, 1).allocated(&world, true, true).work());
            started.wait();
            if round as usize % 2 == me {
                sleep(Duration::from_micros(200 << round));
                group.reject("a test", Error::new(ErrorKind::InvalidArgument, "enough"));
            }
            let finished = pending.wait(LIMIT).unwrap();
            assert_eq!(finished.result.unwrap_err().kind(), ErrorKind::InvalidArgument);
            let mut script = Script::of(finished.task);
            assert!(script.bytes(1).iter().all(|&byte| byte <= 1), "a source was read too late");
            (0..2).for_each(|transfer| script.bytes(transfer).fill(2));

            let swap =
                Script::default().send(1 - me, 0, pattern(me, 100_000)).recv(1 - me, 0, 100_000);
            assert!(
                swap.allocated(&world, true, true).run(&world).unwrap()
                    == [pattern(1 - me, 100_000)]
            );
            assert!(script.bytes(1).iter().all(|&byte| byte == 2), "a target was written too late");
        }
    });
}
