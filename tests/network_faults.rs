//! Live ranks on a network that is slow, stalls, resets connections or silently drops them. No
//! message is lost, the job never splits in two, and errors blame the connection.
//!
//! Each rank has a host of its own. The cases of a test mostly wait, so they run side by side.

mod common;

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

use common::network::{Family, Network};
use common::processes::{Job, as_rank, await_release, report};
use tenon::{Group, Op, Operation, Result, Source};

const HEARTBEAT: Duration = Duration::from_secs(2);
/// For a busy machine. It is still far below the timeout, which must not be what ends a wait.
const SLACK: Duration = Duration::from_secs(10);
/// How long the links of these tests hold a last message back, at least.
const DRAIN: Duration = Duration::from_millis(5500);

const RESET: &str = "tcp flags & rst == 0 reject with tcp reset";

/// Runs `test` on all cases at once.
fn side_by_side<C: Debug + Send>(cases: impl IntoIterator<Item = C>, test: impl Fn(C) + Sync) {
    // A job finds the test that its ranks must run by the name of the thread that starts it.
    let name = thread::current().name().unwrap().to_owned();
    let failed: Vec<_> = thread::scope(|scope| {
        let start = |case: C| {
            let (label, thread) = (format!("{case:?}"), thread::Builder::new().name(name.clone()));
            (label, thread.spawn_scoped(scope, || test(case)).unwrap())
        };
        let running = Vec::from_iter(cases.into_iter().map(start));
        running.into_iter().filter_map(|(label, case)| case.join().err().map(|_| label)).collect()
    });
    assert!(failed.is_empty(), "these cases failed: {failed:?}");
}

/// Starts a job, and waits until all its ranks have reported that they are ready.
fn start(size: usize, argument: &str, settings: &str) -> (Network, Job) {
    let network = Network::of(&vec![Family::V4; size]);
    let settings = format!("store=tcp://192.0.2.1:5000 {settings}");
    let job = network.start(&Vec::from_iter(0..size), argument, &settings);
    (0..size).for_each(|rank| assert_eq!(job.line(rank), "ready"));
    (network, job)
}

/// In a rank's process: tells the test that it is ready, and waits for the fault.
fn await_fault() {
    report("ready");
    await_release();
}

/// Releases `ranks`, and returns the next line of each.
fn next_lines(job: &mut Job, ranks: impl IntoIterator<Item = usize> + Clone) -> Vec<String> {
    ranks.clone().into_iter().for_each(|rank| job.release(rank));
    ranks.into_iter().map(|rank| job.line(rank)).collect()
}

fn describe<T: Debug>(result: Result<T>) -> String {
    match result {
        Ok(value) => format!("Ok {value:?}"),
        Err(error) => format!("{:?} {:?} {error}", error.kind(), error.ranks()),
    }
}

/// Moves data between every two ranks, and checks it.
fn work(group: &mut Group) -> Result<()> {
    let (me, size) = (group.rank(), group.size());
    for shift in 1..size {
        let (from, mut sender) = ((me + size - shift) % size, [0]);
        group.run(Operation::send_recv(&[me][..], (me + shift) % size, &mut sender[..], from))?;
        assert_eq!(sender, [from]);
    }
    let mut ones = [1u32; 1000];
    group.all_reduce(&mut ones, Op::Sum)?;
    assert_eq!(ones, [size as u32; 1000]);
    Ok(())
}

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

/// The ways in which rank 0 sends a last message and goes.
const GOODBYES: [&str; 5] = [
    "broadcast and close",
    "drop the send and close",
    "send and drop",
    "send and _exit",
    "send and _exit while being sent to",
];

/// Receives from rank 0, and meanwhile sends to it until it is found dead.
fn recv_while_sending(world: &mut Group, len: usize) -> Result<Vec<u8>> {
    let mut request = world.start(Operation::recv(vec![0; len], 0));
    let error = (0..60_000).find_map(|_| {
        thread::sleep(Duration::from_millis(1));
        world.send(&[0u8], 0, 0).err()
    });
    assert_eq!(error.unwrap().ranks(), [0]);
    request.wait()
}

/// In a rank's process: rank 0 sends `len` bytes and goes, and rank 1 receives them.
fn played_a_last_message(len: usize) -> bool {
    let Some((mut world, goodbye)) = as_rank() else { return false };
    // The kernel grows a busy socket's buffer, until a send can finish long before it arrives.
    world.broadcast(&mut vec![0u8; 16 << 20], 0).unwrap();
    world.barrier().unwrap();
    await_fault();
    let mut message = Vec::from_iter((0..len).map(|index| (index % 251) as u8));
    if world.rank() == 1 {
        let mut buffer = vec![0; len];
        let received = match goodbye.as_str() {
            "broadcast and close" => world.broadcast(&mut buffer, 0),
            "send and _exit while being sent to" => {
                recv_while_sending(&mut world, len).map(|received| buffer = received)
            }
            _ => world.recv(&mut buffer, 0, 0).map(drop),
        };
        report(describe(received.map(|()| buffer == message)));
        world.close().unwrap();
        return true;
    }
    match goodbye.as_str() {
        "broadcast and close" => world.broadcast(&mut message, 0).unwrap(),
        "drop the send and close" => drop(world.start(Operation::send(message, 1))),
        _ => world.send(&message, 1, 0).unwrap(),
    }
    match goodbye.as_str() {
        "send and drop" => drop(world),
        // SAFETY: it ends the process, and runs none of its code first.
        _ if goodbye.contains("_exit") => unsafe { libc::_exit(0) },
        _ => world.close().unwrap(),
    }
    true
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_slow_last_message_arrives_though_a_third_rank_fails_the_group_for_want_of_its_sender() {
    let Some((mut world, _)) = as_rank() else {
        let (network, mut job) = start(3, "", "");
        network.hosts[0].inside.throttle("eth0", "1mbit");
        (0..3).for_each(|rank| job.release(rank));
        return job.expect_success(0..3);
    };
    world.broadcast(&mut vec![0u8; 16 << 20], 0).unwrap();
    work(&mut world).unwrap();
    await_fault();
    let mut message = vec![u8::from(world.rank() == 0); 250_000];
    match world.rank() {
        0 => world.send(&message, 1, 0).unwrap(),
        1 => {
            world.recv(&mut message, 0, 0).unwrap();
            assert!(message.iter().all(|&byte| byte == 1));
        }
        _ => assert_eq!(world.barrier().unwrap_err().ranks(), [0]),
    }
    world.close().unwrap();
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_last_message_arrives_over_a_slow_link() {
    if played_a_last_message(2 << 20) {
        return;
    }
    side_by_side(GOODBYES, |goodbye| {
        let (network, mut job) = start(2, goodbye, "");
        network.hosts[0].inside.throttle("eth0", "2mbit");
        let sent = Instant::now();
        job.release(0);
        assert_eq!(next_lines(&mut job, [1]), ["Ok true"]);
        assert!(sent.elapsed() > DRAIN, "the link was not slow");
        job.expect_success(0..2);
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_last_message_arrives_over_a_link_that_stalls() {
    if played_a_last_message(100_000) {
        return;
    }
    side_by_side(GOODBYES, |goodbye| {
        let (network, mut job) = start(2, goodbye, "");
        // The small packets of the control connections still pass.
        network.hosts[1].inside.filter("inet", "input", "meta length gt 1000 drop");
        (0..2).for_each(|rank| job.release(rank));
        thread::sleep(DRAIN);
        assert_eq!(job.is_running(0), !goodbye.contains("_exit"));
        network.hosts[1].inside.unfilter();
        assert_eq!(job.line(1), "Ok true");
        job.expect_success(0..2);
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn close_says_so_when_the_timeout_passes_before_its_messages_have_arrived() {
    const TIMEOUT: Duration = Duration::from_secs(6);
    let Some((mut world, _)) = as_rank() else {
        let (network, mut job) = start(2, "", &format!("timeout={TIMEOUT:?}"));
        network.hosts[0].inside.throttle("eth0", "1mbit");
        let sent = Instant::now();
        let lines = next_lines(&mut job, 0..2);
        assert!(lines[0].starts_with("Timeout [1]"), "{lines:#?}");
        assert!(lines[1].starts_with("RankFailed [0]"), "{lines:#?}");
        assert!(sent.elapsed() > TIMEOUT, "it gave up after {:?}", sent.elapsed());
        return job.expect_success(0..2);
    };
    world.barrier().unwrap();
    await_fault();
    // It would take over two minutes.
    let mut message = vec![0u8; 16 << 20];
    if world.rank() == 0 {
        drop(world.start(Operation::send(message, 1)));
        let start = Instant::now();
        report(describe(world.close()));
        assert!(start.elapsed() < TIMEOUT + SLACK, "it gave up after {:?}", start.elapsed());
    } else {
        world.set_timeout(10 * TIMEOUT);
        report(describe(world.recv(&mut message, 0, 0)));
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
            copy.channel().check().err()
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
