//! Groups made from groups, windows on them, and what crosses between nodes.

use std::thread;
use std::time::Duration;

use tenon::{ErrorKind, Group, Op};
use tenon_collectives::ext::GroupExt;

use crate::common::processes::{Job, as_rank};
use crate::common::{WIRES, assert_error, on_every_wire, world_of};

fn world_ranks(group: &mut Group, world: &Group) -> Vec<usize> {
    let mut ranks = vec![0; group.size()];
    group.all_gather(&[world.rank()], &mut ranks).unwrap();
    assert_eq!(ranks, group.members());
    ranks
}

#[test]
fn split_orders_by_key_and_then_by_rank() {
    on_every_wire(6, |mut world| {
        let me = world.rank();
        let mut half = world.split(me % 2, usize::from(me < 2)).unwrap();
        assert_eq!(world_ranks(&mut half, &world), [[2, 4, 0], [3, 5, 1]][me % 2]);
        let mut alone = half.split(me, 0).unwrap();
        assert_eq!(world_ranks(&mut alone, &world), [me]);
    });
}

#[test]
fn a_subgroup_has_the_listed_ranks_in_their_order() {
    on_every_wire(4, |mut world| {
        for ranks in [&[3, 1][..], &[], &[2, 0, 1]] {
            let found =
                world.subgroup(ranks).unwrap().map(|mut group| world_ranks(&mut group, &world));
            assert_eq!(found.as_deref(), ranks.contains(&world.rank()).then_some(ranks));
        }
    });
}

#[test]
fn only_its_members_make_a_named_subgroup_and_at_any_time() {
    on_every_wire(4, |mut world| {
        let (me, mut sum) = (world.rank(), vec![1u32; 100_000]);
        let mut groups = Vec::new();
        let mut early = None;
        // Rank 3 makes the groups in another order, and calls before the others have them.
        if me == 3 {
            groups = ["b", "a"].map(|name| world.named_subgroup(&[3, 0, 1], name).unwrap()).into();
            groups.reverse();
            early = Some(groups[1].start_all_reduce(sum.clone(), Op::Sum));
        }
        world.barrier().unwrap();
        if me < 2 {
            groups = ["a", "b"].map(|name| world.named_subgroup(&[3, 0, 1], name).unwrap()).into();
        }
        if me != 2 {
            assert_eq!(world_ranks(&mut groups[0], &world), [3, 0, 1]);
            match &mut early {
                Some(request) => sum = request.wait().unwrap(),
                None => groups[1].all_reduce(&mut sum, Op::Sum).unwrap(),
            }
            assert!(sum.iter().all(|&sum| sum == 3));
        }
        // The rank that made none still agrees with the others on the next group.
        world.duplicate().unwrap().barrier().unwrap();
    });
}

#[test]
fn a_named_subgroup_needs_this_rank_and_a_new_name() {
    on_every_wire(1, |mut world| {
        for (ranks, words) in [(&[0][..], "used the name `a`"), (&[], "lacks"), (&[0, 0], "twice")]
        {
            let mut parent = world.duplicate().unwrap();
            parent.named_subgroup(&[0], "a").unwrap();
            let error = parent.named_subgroup(ranks, "a").unwrap_err();
            assert_error(&error, ErrorKind::InvalidArgument, &[words]);
        }
    });
}

#[test]
fn two_open_groups_cannot_share_a_name() {
    let world = tenon::connect(tenon::Config::new().rank(0).size(1)).unwrap();
    let derive = |name| world.communicator().derive(&[0], [name]);
    let _open = [7, 8].map(|name| derive(name).unwrap());
    assert_error(&derive(7).unwrap_err(), ErrorKind::InvalidArgument, &["that name is open"]);
}

#[test]
fn groups_run_at_once_from_different_threads() {
    on_every_wire(3, |mut world| {
        let groups: Vec<_> = (0..4).map(|_| world.duplicate().unwrap()).collect();
        thread::scope(|scope| {
            for (index, mut group) in (1..).zip(groups) {
                scope.spawn(move || {
                    for round in 0..60 {
                        let mut values =
                            vec![(index * round) as u64; 1 + (round * 7919 * index) % 60_000];
                        group.all_reduce(&mut values, Op::Sum).unwrap();
                        assert!(values.iter().all(|&sum| sum as usize == 3 * index * round));
                    }
                });
            }
        });
    });
}

#[test]
fn a_group_that_fails_leaves_the_others_working() {
    on_every_wire(3, |mut world| {
        let mut doomed = world.duplicate().unwrap();
        let count = 300_000 + world.rank();
        assert_eq!(
            doomed.all_reduce(&mut vec![1u32; count], Op::Sum).unwrap_err().kind(),
            ErrorKind::Mismatch
        );
        let mut values = vec![1u32; 300_000];
        world.all_reduce(&mut values, Op::Sum).unwrap();
        assert!(values.iter().all(|&sum| sum == 3));
    });
}

#[test]
fn a_thousand_groups_cost_no_thread_or_descriptor() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    let Some((mut world, _)) = as_rank() else {
        return WIRES
            .into_iter()
            .for_each(|wire| Job::start(3, "", |rank| wire.settings(rank)).expect_success(0..3));
    };
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd").count();
    world.all_to_all(&[0u8; 3], &mut [0; 3]).unwrap();
    let before = (count("/proc/self/task"), count("/proc/self/fd"), mappings());
    let groups = Vec::from_iter((0..1000u32).map(|index| {
        let (mut group, mut sum) = (world.duplicate().unwrap(), [index]);
        group.all_reduce(&mut sum, Op::Sum).unwrap();
        assert_eq!(sum, [3 * index]);
        group
    }));
    assert_eq!((count("/proc/self/task"), count("/proc/self/fd")), (before.0, before.1));
    drop(groups);
    assert_eq!(mappings(), before.2);
    world.barrier().unwrap();
}

#[test]
fn each_node_sends_no_more_than_a_ring_of_nodes_would() {
    const BYTES: u64 = 12 << 20;
    for nodes in ["aabb", "aaab", "abcabc", "aabbbc"] {
        let sent = world_of(
            nodes.len(),
            |rank| format!("node={}", &nodes[rank..=rank]),
            |mut world| {
                world.all_reduce(&mut vec![1u8; BYTES as usize], Op::Sum).unwrap();
                world
                    .traffic()
                    .iter()
                    .filter(|t| t.transport == "tcp")
                    .map(|t| t.bytes_sent)
                    .sum::<u64>()
            },
        );
        let count = u64::from(nodes.bytes().max().unwrap() - b'a') + 1;
        for node in (b'a'..).take(count as usize) {
            let total: u64 = nodes
                .bytes()
                .zip(&sent)
                .filter(|&(own, _)| own == node)
                .map(|(_, sent)| sent)
                .sum();
            let least = 2 * (count - 1) * BYTES / count;
            assert!(
                (least..least + BYTES / 1000).contains(&total),
                "{nodes}: {total} against {least}"
            );
        }
    }
}

#[test]
fn many_ranks_connect_only_to_the_peers_that_they_talk_to() {
    const SIZE: usize = 128;
    let Some((mut world, _)) = as_rank() else {
        return Job::start(SIZE, "", |_| String::new()).expect_success(0..SIZE);
    };
    let mut sum = [world.rank() as u64];
    world.all_reduce(&mut sum, Op::Sum).unwrap();
    assert_eq!(sum, [(SIZE * (SIZE - 1) / 2) as u64]);
    let traffic = world.traffic();
    assert!(
        (1..=12).contains(&traffic.len()) && traffic.iter().all(|t| t.messages_sent > 0),
        "{traffic:?}"
    );
}

#[test]
fn a_window_spans_mapped_and_distant_ranks_of_a_subgroup() {
    on_every_wire(4, |mut world| {
        let Some(mut group) = world.subgroup(&[3, 0, 1]).unwrap() else { return };
        let me = group.rank();
        group.set_timeout(Duration::from_secs(2));
        let mut window = group.window::<[f32; 2]>(3, 2).unwrap();
        let mut own = group.alloc::<[f32; 2]>(1).unwrap();
        own[0][1] = me as f32;
        (0..3).for_each(|to| window.put_signal(to, me, &own, 1, 5).unwrap());
        (0..3).for_each(|from| assert_eq!(window.wait(from, 1, 5).unwrap(), 5));
        // SAFETY: every put has arrived, and none reads from the window.
        assert_eq!(unsafe { window.view(0..3) }.unwrap(), [[0.0, 0.0], [0.0, 1.0], [0.0, 2.0]]);
        if group.transport(1) == Some("tcp") && group.transport(2) == Some("tcp") {
            assert_error(
                &window.wait(1, 0, 1).unwrap_err(),
                ErrorKind::Timeout,
                &["window(3 × ", "rank 0"],
            );
        }
        group.set_timeout(world.timeout());
        group.barrier().unwrap();
    });
}

#[test]
fn traffic_counts_messages_and_mapped_bytes_of_allocated_buffers() {
    on_every_wire(2, |mut world| {
        let (peer, mut buffer) = (1 - world.rank(), world.alloc::<u8>(1000).unwrap());
        world.send_recv(&[1; 700], peer, &mut buffer, peer, 0).unwrap();
        let [traffic] = &world.traffic()[..] else { panic!("one peer") };
        assert_eq!((traffic.messages_sent, traffic.messages_received), (1, 1));
        assert!(
            [traffic.bytes_sent, traffic.bytes_received].iter().all(|&n| n > 700),
            "{traffic:?}"
        );

        let sums = world.start_all_reduce(buffer, Op::Sum).wait().unwrap();
        assert_eq!((sums[699], sums[700]), (2, 0));
        assert_eq!(
            world.traffic()[0].bytes_mapped,
            if traffic.transport == "shm" { 1000 } else { 0 }
        );
    });
}
