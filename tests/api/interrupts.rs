//! Waits that their own thread breaks off, as Python does for Ctrl-C.

use std::cell::Cell;
use std::sync::{Arc, Barrier};
use std::thread;

use tenon::store::MemoryStore;
use tenon::{Config, ErrorKind, Op, Operation};
use tenon_bootstrap::interrupt::interruptible;
use tenon_collectives::ext::GroupExt;

use crate::common::{assert_blames, assert_error, on_every_wire};

/// Runs `body`, which must go on waiting through two checks and end at the third.
fn interrupted<T>(body: impl FnOnce() -> T) -> T {
    let checks = Cell::new(0);
    let result = interruptible(&|| checks.replace(checks.get() + 1) == 2, body);
    assert_eq!(checks.get(), 3);
    result
}

#[test]
fn an_interrupted_collective_fails_its_group_on_every_rank() {
    on_every_wire(3, |mut world| {
        let error = match world.rank() {
            0 => interrupted(|| world.barrier()).unwrap_err(),
            _ => world.recv(&mut [0u8], 0, 0).unwrap_err(),
        };
        assert_blames(&error, ErrorKind::Aborted, 0);
        assert_error(&error, ErrorKind::Aborted, &["was interrupted"]);
    });
}

#[test]
fn an_interrupted_wait_leaves_its_request_pending() {
    let gate = Barrier::new(2);
    on_every_wire(2, |mut world| {
        if world.rank() == 1 {
            gate.wait();
        }
        let mut request = world.start_all_reduce(vec![1u32; 100_000], Op::Sum);
        if world.rank() == 0 {
            let error = interrupted(|| request.wait()).unwrap_err();
            assert_error(&error, ErrorKind::Aborted, &["was interrupted"]);
            gate.wait();
        }
        assert_eq!(request.wait().unwrap(), vec![2; 100_000]);
    });
}

#[test]
fn a_thread_that_waits_behind_another_is_interrupted_alone() {
    on_every_wire(1, |mut world| {
        let mut first = world.start(Operation::recv(vec![0u8], 0).tag(1));
        thread::scope(|scope| {
            let first = scope.spawn(move || first.wait().unwrap());
            // At the first check of the first round, at the latest, the other thread takes the lead.
            for _ in 0..2 {
                interrupted(|| world.recv(&mut [0u8], 0, 2)).unwrap_err();
            }
            world.send(&[7u8], 0, 1).unwrap();
            assert_eq!(first.join().unwrap(), [7]);
        });
    });
}

#[test]
fn a_check_may_use_another_group_and_need_not_disturb_the_call() {
    on_every_wire(2, |mut world| {
        let side = Cell::new(Some(world.duplicate().unwrap()));
        let meet = || side.take().is_some_and(|mut side| side.barrier().is_err());
        if world.rank() == 1 {
            assert!(!meet());
        }
        let mut sum = [1u32];
        interruptible(&meet, || world.all_reduce(&mut sum, Op::Sum)).unwrap();
        assert_eq!(sum, [2]);
    });
}

#[test]
fn windows_and_shrinking_are_interrupted() {
    let gate = Barrier::new(2);
    on_every_wire(2, |mut world| {
        let mut window = world.window::<u8>(1, 1).unwrap();
        if world.rank() == 0 {
            let errors = [
                interrupted(|| window.wait(1, 0, 1)).unwrap_err(),
                interrupted(|| world.shrink()).unwrap_err(),
            ];
            errors.iter().for_each(|e| assert_error(e, ErrorKind::Aborted, &["was interrupted"]));
        }
        gate.wait();
    });
}

#[test]
fn connecting_is_interrupted_whichever_rank_is_absent() {
    for rank in 0..2 {
        let config = Config::new().rank(rank).size(2).interface("127.0.0.1");
        let config = config.with_store(Arc::new(MemoryStore::new()));
        let error = interrupted(|| tenon::connect(config)).unwrap_err();
        assert_error(&error, ErrorKind::Aborted, &["was interrupted"]);
    }
}

#[test]
fn a_rank_can_leave_while_it_holds_groups_and_requests() {
    on_every_wire(2, |mut world| {
        if world.rank() == 0 {
            let mut unmatched = world.start(Operation::recv(vec![0u8], 1));
            let mut sum = world.start_all_reduce(vec![1u32; 100_000], Op::Sum);
            world.communicator().membership().end(None);
            assert_eq!(sum.wait().unwrap(), vec![2; 100_000]);
            assert!(unmatched.wait().unwrap_err().to_string().contains("has left the job"));
        } else {
            world.all_reduce(&mut vec![1u32; 100_000], Op::Sum).unwrap();
            assert_blames(&world.barrier().unwrap_err(), ErrorKind::RankFailed, 0);
            assert_eq!(world.failed_ranks(), [0; 0]);
        }
    });
}
