//! Connections between live ranks are reset, or drop everything.

use std::thread;
use std::time::{Duration, Instant};

use tenon::{Group, Result, Source};
use tenon_collectives::ext::GroupExt;

use crate::common::network::Network;
use crate::common::processes::{Job, as_rank, await_release, report};
use crate::{SLACK, await_fault, describe, next_lines, side_by_side, start, work};

const HEARTBEAT: Duration = Duration::from_secs(2);
const RESET: &str = "tcp flags & rst == 0 reject with tcp reset";

/// The members of the group that `shrink` gives, once that has proved to work.
fn shrink(world: &mut Group) -> Result<Vec<usize>> {
    let mut group = world.shrink()?;
    work(&mut group).unwrap();
    Ok(group.members().to_vec())
}

/// Makes the data connection from the first rank to the last the busiest on the last's host.
fn mark_data_connection(world: &mut Group) {
    let (last, mut mark) = (world.size() - 1, vec![0u8; 1 << 20]);
    match world.rank() {
        0 => world.send(&mark, last, 0).unwrap(),
        rank if rank == last => _ = world.recv(&mut mark, 0, 0).unwrap(),
        _ => {}
    }
}

/// In a rank's process: reports the error that ends its work. Then it reports what `shrink` gives,
/// twice, since a rank that got no group may ask again.
fn played_a_shrinker() -> bool {
    let Some((mut world, _)) = as_rank() else { return false };
    mark_data_connection(&mut world);
    work(&mut world).unwrap();
    await_fault();
    let slowly = |_| {
        thread::sleep(Duration::from_millis(10));
        work(&mut world)
    };
    report(describe((0..3000).try_for_each(slowly)));
    let mut members = None;
    for _ in 0..2 {
        await_release();
        let outcome = members.take().map_or_else(|| shrink(&mut world), Ok);
        members = outcome.clone().ok();
        report(describe(outcome));
    }
    await_release();
    world.close().unwrap();
    true
}

/// Lets shrinkers that have reported twice close their groups, which must succeed.
#[track_caller]
fn finish(mut job: Job, ranks: impl IntoIterator<Item = usize> + Clone) {
    ranks.clone().into_iter().for_each(|rank| job.release(rank));
    job.expect_success(ranks);
}

/// Has shrinkers shrink, and returns those that have a group. It must be the same group, of just
/// those ranks, and all others must be fenced off.
#[track_caller]
fn survivors(job: &mut Job, size: usize) -> Vec<usize> {
    let lines = next_lines(job, 0..size);
    let survivors = Vec::from_iter((0..size).filter(|&rank| !lines[rank].starts_with("Fenced")));
    let group = format!("Ok {survivors:?}");
    assert!(survivors.iter().all(|&rank| lines[rank] == group), "{lines:#?}");
    assert!(survivors.is_empty() || 2 * survivors.len() > size, "no majority: {lines:#?}");
    survivors
}

/// Where a firewall on one host answers packets with resets.
#[derive(Clone, Copy, Debug)]
enum Firewall {
    /// Both ends of every connection of this host are reset.
    Around(usize),
    /// Only the other ends are reset. This host hears nothing, but what it sends gets through.
    Before(usize),
    /// Both ends are reset, but only of the connections between the first two hosts.
    BetweenTheFirstTwo,
}

impl Firewall {
    fn raise(self, network: &Network) {
        let host = |number: usize| &network.hosts[number].inside;
        match self {
            Self::Around(number) => {
                host(number).filter("inet", "input", RESET);
                host(number).filter("inet", "output", RESET);
            }
            Self::Before(number) => {
                host(number).filter("inet", "input", &format!("{RESET}; meta l4proto tcp drop"));
            }
            Self::BetweenTheFirstTwo => {
                host(0).filter("inet", "input", &format!("ip saddr 192.0.2.2 {RESET}"));
                host(1).filter("inet", "input", &format!("ip saddr 192.0.2.1 {RESET}"));
            }
        }
    }
}

/// The ranks that carry on behind `firewall`. Taking it down afterwards must change nothing.
fn survivors_of(firewall: Firewall, size: usize, settings: &str) -> Vec<usize> {
    let (network, mut job) = start(size, "", settings);
    firewall.raise(&network);
    for error in next_lines(&mut job, 0..size) {
        let kinds = ["RankFailed", "Transport", "Fenced"];
        assert!(kinds.iter().any(|kind| error.starts_with(kind)), "{error}");
        assert!(!error.contains(" died"), "a reset was taken for a death: {error}");
    }
    let group = survivors(&mut job, size);
    network.hosts.iter().for_each(|host| host.inside.unfilter());
    // Long enough for what the firewall held back to be sent again and arrive.
    thread::sleep(HEARTBEAT);
    assert_eq!(survivors(&mut job, size), group);
    finish(job, 0..size);
    group
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn neither_of_two_ranks_carries_on_alone_after_resets() {
    if played_a_shrinker() {
        return;
    }
    let short = format!("heartbeat={HEARTBEAT:?}");
    let cases = [
        (Firewall::BetweenTheFirstTwo, ""),
        (Firewall::Around(0), ""),
        (Firewall::Before(0), short.as_str()),
        (Firewall::Before(1), short.as_str()),
    ];
    side_by_side(cases, |(firewall, settings)| assert_eq!(survivors_of(firewall, 2, settings), []));
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn the_majority_carries_on_without_a_rank_whose_connections_are_reset() {
    if played_a_shrinker() {
        return;
    }
    side_by_side([(3, 0), (3, 2), (5, 1)], |(size, lost)| {
        let others = Vec::from_iter((0..size).filter(|&rank| rank != lost));
        let settings = format!("heartbeat={HEARTBEAT:?}");
        assert_eq!(survivors_of(Firewall::Around(lost), size, &settings), others);
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn resets_that_only_some_ranks_see_leave_one_group_at_most() {
    if played_a_shrinker() {
        return;
    }
    let firewalls = [Firewall::Before(0), Firewall::Before(2), Firewall::BetweenTheFirstTwo];
    side_by_side(firewalls.into_iter().flat_map(|f| [(f, 3), (f, 4)]), |(firewall, size)| {
        let group = survivors_of(firewall, size, &format!("heartbeat={HEARTBEAT:?}"));
        assert!(group.len() < size, "the firewall had no effect");
    });
}

/// Applies `action` to what reaches the last host on its data connection to the first.
fn filter_data(network: &Network, action: &str) {
    let last = &network.hosts.last().unwrap().inside;
    let (local, remote) = last.busiest_connection();
    last.filter("inet", "input", &format!("tcp sport {remote} tcp dport {local} {action}"));
}

/// Checks that each of `errors` blames the data connection from the first rank to `last`.
#[track_caller]
fn assert_blame_the_connection(errors: &[String], last: usize) {
    let names = ["rank 0 (node-0".into(), format!("rank {last} (node-{last}")];
    for error in errors {
        assert!(error.starts_with(&format!("Transport [0, {last}]")), "{errors:#?}");
        assert!(names.iter().all(|name| error.contains(name)), "{error}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn all_ranks_soon_blame_a_broken_data_connection_and_so_does_shrink() {
    if played_a_shrinker() {
        return;
    }
    side_by_side([("drop", 2), ("drop", 4), (RESET, 2), (RESET, 4)], |(action, size)| {
        let (network, mut job) = start(size, "", &format!("heartbeat={HEARTBEAT:?}"));
        filter_data(&network, action);
        let broken = Instant::now();
        let errors = next_lines(&mut job, 0..size);
        assert_blame_the_connection(&errors, size - 1);
        // The addresses show which of a host's links to look at.
        let path = ["tcp on eth0 (192.0.2.1:".into(), format!("tcp on eth0 (192.0.2.{size}:")];
        let names_the_path = |error: &String| path.iter().all(|end| error.contains(end));
        assert!(action == RESET || errors.iter().all(names_the_path), "{errors:#?}");
        assert!(broken.elapsed() < 2 * HEARTBEAT + SLACK, "it took {:?}", broken.elapsed());
        for _ in 0..2 {
            assert_blame_the_connection(&next_lines(&mut job, 0..size), size - 1);
        }
        finish(job, 0..size);
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn shrink_succeeds_once_one_end_of_a_broken_data_connection_is_gone() {
    if played_a_shrinker() {
        return;
    }
    let (network, mut job) = start(4, "", "");
    filter_data(&network, RESET);
    assert_blame_the_connection(&next_lines(&mut job, 0..4), 3);
    job.signal(3, libc::SIGKILL);
    for _ in 0..2 {
        assert_eq!(next_lines(&mut job, 0..3), ["Ok [0, 1, 2]"; 3]);
    }
    finish(job, 0..3);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_group_fails_if_a_broken_connection_kept_a_member_from_making_it() {
    let Some((mut world, _)) = as_rank() else {
        let (network, mut job) = start(2, "", &format!("heartbeat={HEARTBEAT:?}"));
        // Rank 0 still gets rank 1's part of the call, so the call succeeds there.
        filter_data(&network, "meta length gt 100 drop");
        let lines = next_lines(&mut job, 0..2);
        assert_eq!(lines[0], "Ok 2");
        assert_blame_the_connection(&lines[1..], 1);
        assert_blame_the_connection(&[job.line(0)], 1);
        return finish(job, 0..2);
    };
    mark_data_connection(&mut world);
    await_fault();
    let copy = world.duplicate();
    report(describe(copy.as_ref().map(Group::size).map_err(Clone::clone)));
    if let Ok(copy) = copy {
        // It makes no call on the group, which would fail because of the connection alone.
        let failure = (0..2000).find_map(|_| {
            thread::sleep(Duration::from_millis(10));
            copy.communicator().check().err()
        });
        report(describe(failure.map_or(Ok(()), Err)));
    }
    await_release();
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_black_hole_is_found_while_the_sender_computes_and_spares_other_groups() {
    let Some((mut world, from)) = as_rank() else {
        return side_by_side(["rank 0", "any rank"], |from| {
            let (network, mut job) = start(3, from, &format!("heartbeat={HEARTBEAT:?}"));
            filter_data(&network, "drop");
            let broken = Instant::now();
            (0..3).for_each(|rank| job.release(rank));
            assert_blame_the_connection(&[job.line(2), job.line(2)], 2);
            assert!(broken.elapsed() < 2 * HEARTBEAT + SLACK, "it took {:?}", broken.elapsed());
            finish(job, 0..3);
        });
    };
    let from = if from == "any rank" { Source::Any } else { Source::Rank(0) };
    let spared = [[0, 1], [1, 2]].map(|ranks| world.subgroup(&ranks).unwrap());
    mark_data_connection(&mut world);
    await_fault();
    match world.rank() {
        // So small a send is complete once the kernel has it.
        0 => world.send(&[0u8], 2, 0).unwrap(),
        // The second receive begins when the connection is already known to be broken.
        2 => (0..2).for_each(|_| report(describe(world.recv(&mut [0u8], from, 0)))),
        _ => {}
    }
    await_release();
    spared.into_iter().flatten().for_each(|mut group| work(&mut group).unwrap());
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_black_hole_is_found_while_the_receiver_computes() {
    let Some((mut world, _)) = as_rank() else {
        let (network, mut job) = start(2, "", &format!("heartbeat={HEARTBEAT:?}"));
        filter_data(&network, "drop");
        let broken = Instant::now();
        (0..2).for_each(|rank| job.release(rank));
        assert_blame_the_connection(&[job.line(0)], 1);
        assert!(broken.elapsed() < 2 * HEARTBEAT + SLACK, "it took {:?}", broken.elapsed());
        return finish(job, 0..2);
    };
    mark_data_connection(&mut world);
    await_fault();
    if world.rank() == 0 {
        report(describe(world.send(&vec![0u8; 16 << 20], 1, 0)));
    }
    await_release();
}
