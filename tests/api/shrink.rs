//! Survivors carry on in a smaller group.

use tenon::{ErrorKind, Group, Op};

use crate::common::processes::{Job, as_rank, await_release, report};
use crate::common::{WIRES, assert_error, on_every_wire};

/// Shrinks until the group works, and returns its members as all of them see it.
fn recover(mut group: Group) -> Vec<usize> {
    for _ in 0..group.size() {
        group = group.shrink().unwrap();
        let (mut members, mut ones) = (vec![0; group.size()], vec![1u8; 1 << 20]);
        let me = group.members()[group.rank()];
        if group
            .all_gather(&[me], &mut members)
            .and_then(|()| group.all_reduce(&mut ones, Op::Sum))
            .is_ok()
        {
            assert!(
                members == group.members()
                    && ones.iter().all(|&sum| usize::from(sum) == members.len())
            );
            return members;
        }
    }
    panic!("the group never recovered");
}

fn fail(world: &mut Group) {
    world.barrier().unwrap();
    report("ready");
    let failed =
        (0..1_000_000).find_map(|_| world.all_reduce(&mut vec![1u8; 1 << 20], Op::Sum).err());
    failed.expect("a fault");
}

fn start(size: usize, settings: impl Fn(usize) -> String) -> Job {
    let job = Job::start(size, "", settings);
    (0..size).for_each(|rank| assert_eq!(job.line(rank), "ready"));
    job
}

#[test]
fn survivors_agree_when_rank_0_dies_and_another_dies_meanwhile() {
    let Some((mut world, _)) = as_rank() else {
        for wire in WIRES {
            let mut job = start(5, |rank| wire.settings(rank));
            job.signal(0, libc::SIGKILL);
            // The others are now in shrink, waiting for rank 3.
            (1..5).for_each(|rank| assert_eq!(job.line(rank), "failed"));
            job.signal(3, libc::SIGKILL);
            job.expect_success([1, 2, 4]);
        }
        return;
    };
    fail(&mut world);
    report("failed");
    if world.rank() == 3 {
        await_release();
    }
    assert_eq!(recover(world), [1, 2, 4]);
}

#[test]
fn the_last_survivor_carries_on_if_the_others_are_proven_dead() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = start(3, |_| String::new());
        (0..2).for_each(|rank| job.signal(rank, libc::SIGKILL));
        return job.expect_success([2]);
    };
    fail(&mut world);
    if world.rank() < 2 {
        await_release();
    }
    assert_eq!(recover(world), [2]);
}

#[test]
fn a_rank_that_is_killed_with_input_unread_is_proven_dead() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = start(2, |_| String::new());
        // The survivor's questions about the stall pile up, so the kill resets their connection.
        job.signal(1, libc::SIGSTOP);
        std::thread::sleep(std::time::Duration::from_millis(500));
        job.signal(1, libc::SIGKILL);
        return job.expect_success([0]);
    };
    fail(&mut world);
    assert_eq!(recover(world), [0]);
}

#[test]
fn a_stopped_rank_that_resumes_is_fenced_off() {
    let Some((mut world, _)) = as_rank() else {
        for wire in WIRES {
            let mut job = start(3, |rank| format!("{} heartbeat=1s", wire.settings(rank)));
            job.signal(0, libc::SIGSTOP);
            // By the time that it resumes, the others have even exited, which looks like death.
            job.expect_success([1, 2]);
            job.signal(0, libc::SIGCONT);
            job.expect_success([0]);
        }
        return;
    };
    fail(&mut world);
    if world.rank() == 0 {
        assert_error(&world.shrink().unwrap_err(), ErrorKind::Fenced, &["rank 0"]);
    } else {
        assert_eq!(recover(world), [1, 2]);
    }
}

#[test]
fn silence_is_no_proof_so_half_of_the_ranks_are_not_enough() {
    let Some((mut world, _)) = as_rank() else {
        let mut job = start(2, |_| "heartbeat=1s".into());
        job.signal(1, libc::SIGSTOP);
        return job.expect_success([0]);
    };
    fail(&mut world);
    let error = world.shrink().unwrap_err();
    assert_error(&error, ErrorKind::Fenced, &["no majority", "rank 1"]);
    assert_eq!(error.ranks(), [1]);
}

#[test]
fn each_subgroup_is_shrunk_for_itself() {
    on_every_wire(4, |mut world| {
        let mut half = world.split(world.rank() % 2, 0).unwrap();
        // The abort may overtake the end of this barrier, but not its start.
        let _ = world.barrier();
        if world.rank() == 3 {
            return world.abort("enough");
        }
        world.barrier().unwrap_err();
        assert_eq!(world.failed_ranks(), [3]);
        if world.rank() == 1 {
            assert_eq!(recover(half), [1]);
        } else {
            half.barrier().unwrap();
        }
        assert_eq!(recover(world), [0, 1, 2]);
    });
}

#[test]
fn ranks_that_aborted_or_left_are_left_out() {
    on_every_wire(4, |world| match world.rank() {
        1 => world.abort("enough"),
        2 => {}
        _ => assert_eq!(recover(world), [0, 3]),
    });
}

#[test]
fn a_group_that_failed_with_no_death_comes_back_whole_but_only_once() {
    on_every_wire(3, |mut world| {
        let count = world.rank();
        world.all_reduce(&mut vec![0u8; count], Op::Sum).unwrap_err();
        let mut mended = world.shrink().unwrap();
        assert_error(
            &world.shrink().unwrap_err(),
            ErrorKind::InvalidArgument,
            &["has been shrunk"],
        );
        mended.barrier().unwrap();
        assert_eq!(mended.members(), [0, 1, 2]);
    });
}
