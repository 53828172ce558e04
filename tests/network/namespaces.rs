//! Ranks on separate hosts, made of network namespaces: how they find each other with no
//! `interface` setting, and what they do when the link between them is cut.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use tenon::{Error, Group, Result};

use crate::common::healing;
use crate::common::network::Family::{Both, V4, V6};
use crate::common::network::{Host, Network};
use crate::common::processes::{Job, as_rank, as_unconnected_rank, await_release, report};

const STORE_PORT: u16 = 5000;
const BY_NAME: &str = "store=tcp://node-0:5000";
const BY_ADDRESS: &str = "store=tcp://192.0.2.1:5000";
/// Two ranks share the store's host.
const PLACEMENT: [usize; 4] = [0, 0, 1, 2];

const HEARTBEAT: Duration = Duration::from_secs(2);
/// For a busy machine. It is still far below the timeout, which must not be what ends a wait.
const SLACK: Duration = Duration::from_secs(10);

fn work(group: &mut Group) -> Result<()> {
    healing::work(group, 1 << 20)
}

fn describe(error: &Error) -> String {
    format!("{:?} {:?} {error}", error.kind(), error.ranks())
}

/// In a rank's process: connects once released, works, and reports its transport to each peer.
fn played_a_joiner() -> bool {
    let Some((config, _)) = as_unconnected_rank() else { return false };
    await_release();
    match tenon::connect(config) {
        Ok(mut world) => {
            work(&mut world).unwrap();
            report(Vec::from_iter(world.traffic().into_iter().map(|t| t.transport)).join(" "));
            await_release();
            world.barrier().unwrap();
        }
        Err(error) => report(describe(&error)),
    }
    true
}

/// Checks that joiners form a working job, share memory just within hosts, and listen on `eth0`
/// alone. Returns their listeners.
#[track_caller]
fn assert_forms(network: &Network, placement: &[usize], settings: &str) -> Vec<SocketAddr> {
    let (mut job, size) = (network.start(placement, "", settings), placement.len());
    let on_eth0 = |rank: usize, listeners: Vec<SocketAddr>| {
        let eth0 = &network.hosts[placement[rank]].addresses;
        assert!(listeners.iter().all(|at| eth0.contains(&at.ip())), "rank {rank}: {listeners:?}");
        listeners
    };
    // The store can be seen only while rank 0 waits for the others.
    job.release(0);
    let mut listeners = on_eth0(0, job.listeners(0, 3));
    assert!(listeners.iter().any(|at| at.port() == STORE_PORT), "{listeners:?}");
    (1..size).for_each(|rank| job.release(rank));
    for rank in 0..size {
        let route = |peer: usize| if placement[peer] == placement[rank] { "shm" } else { "tcp" };
        let routes = Vec::from_iter((0..size).filter(|&peer| peer != rank).map(route));
        assert_eq!(job.line(rank), routes.join(" "), "rank {rank}");
        listeners.extend(on_eth0(rank, job.listeners(rank, 2)));
    }
    finish(job, size);
    listeners
}

/// What each joiner reports, when they are not expected to form a job.
fn refusals(network: &Network, placement: &[usize], settings: &str) -> Vec<String> {
    let mut job = network.start(placement, "", settings);
    (0..placement.len()).for_each(|rank| job.release(rank));
    (0..placement.len()).map(|rank| job.line(rank)).collect()
}

#[track_caller]
fn finish(mut job: Job, size: usize) {
    (0..size).for_each(|rank| job.release(rank));
    job.expect_success(0..size);
}

/// Every host knows the others, and resolves its own name as `own` says.
fn name_hosts(network: &Network, own: impl Fn(&Host) -> String) {
    for host in &network.hosts {
        let others = network.hosts.iter().filter(|other| other.addresses != host.addresses);
        host.resolve(&(others.map(Host::entries).collect::<String>() + &own(host)));
    }
}

fn as_debian_does(host: &Host) -> String {
    format!("127.0.1.1 {host}")
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_list_of_interfaces_shares_a_large_transfer_evenly() {
    if played_a_joiner() {
        return;
    }
    let network = Network::of(&[V4, V4]);
    network.add_rail();
    let mut job = network.start(&[0, 1], "", &format!("{BY_ADDRESS} interface=eth0,eth1"));
    (0..2).for_each(|rank| job.release(rank));
    (0..2).for_each(|rank| assert_eq!(job.line(rank), "tcp"));
    finish(job, 2);
    for (host, link) in network.hosts.iter().flat_map(|host| [(host, "eth0"), (host, "eth1")]) {
        // The allreduce sends 4 MiB each way.
        let sent = host.inside.bytes_sent(link);
        assert!((15 << 17..3 << 20).contains(&sent), "{host} sent {sent} bytes by {link}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_host_name_that_resolves_to_loopback_does_no_harm() {
    if played_a_joiner() {
        return;
    }
    let network = Network::of(&[V4; 3]);
    name_hosts(&network, as_debian_does);
    assert_forms(&network, &PLACEMENT, BY_NAME);
    assert_forms(&network, &PLACEMENT, BY_ADDRESS);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_host_name_that_resolves_to_nothing_does_no_harm() {
    if played_a_joiner() {
        return;
    }
    let network = Network::of(&[V4; 3]);
    name_hosts(&network, |_| String::new());
    assert_forms(&network, &PLACEMENT, BY_NAME);
    assert_forms(&network, &PLACEMENT, BY_ADDRESS);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_store_at_localhost_keeps_every_listener_on_loopback() {
    if played_a_joiner() {
        return;
    }
    let network = Network::of(&[V4]);
    name_hosts(&network, as_debian_does);
    let mut job = network.start(&[0, 0], "", "store=tcp://localhost:5000");
    job.release(0);
    let mut listeners = job.listeners(0, 3);
    job.release(1);
    assert_eq!([job.line(0), job.line(1)], ["shm"; 2]);
    listeners.extend(job.listeners(1, 2));
    assert!(listeners.iter().all(|at| at.ip().is_loopback()), "{listeners:?}");
    finish(job, 2);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_docker_bridge_is_passed_over_for_the_real_link() {
    if played_a_joiner() {
        return;
    }
    // It is made before `eth0`, so that it is listed first.
    let with_docker = |number| {
        let host = Host::new(number, V4);
        host.inside.run(
            "ip link add name docker0 up type veth peer name veth0
             ip address add 172.17.0.1/16 dev docker0
             ip link set veth0 up",
        );
        host.inside.await_link("docker0");
        host
    };
    let network = Network::joining((0..3).map(with_docker).collect());
    name_hosts(&network, as_debian_does);
    assert_forms(&network, &PLACEMENT, BY_NAME);
    assert_forms(&network, &PLACEMENT, BY_ADDRESS);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn hosts_with_only_ipv6_form_a_job() {
    if played_a_joiner() {
        return;
    }
    let network = Network::of(&[V6; 3]);
    name_hosts(&network, as_debian_does);
    assert_forms(&network, &PLACEMENT, BY_NAME);
    assert_forms(&network, &PLACEMENT, "store=tcp://[2001:db8::1]:5000");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn hosts_with_both_families_meet_a_host_with_either() {
    if played_a_joiner() {
        return;
    }
    for family in [V4, V6] {
        for own in [Host::entries, as_debian_does] {
            let network = Network::of(&[Both, Both, family]);
            name_hosts(&network, own);
            assert_forms(&network, &PLACEMENT, BY_NAME);
        }
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn all_ranks_hear_of_two_hosts_with_no_family_in_common() {
    if played_a_joiner() {
        return;
    }
    let network = Network::of(&[Both, V4, V6]);
    name_hosts(&network, Host::entries);
    for error in refusals(&network, &[0, 1, 2], BY_NAME) {
        assert!(error.contains("no address family in common"), "{error}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn ports_keeps_every_listener_within_what_a_firewall_allows() {
    if played_a_joiner() {
        return;
    }
    let network = Network::of(&[Both; 3]);
    name_hosts(&network, Host::entries);
    for host in &network.hosts {
        let rule = "tcp flags & (syn | ack) == syn tcp dport != 5000-5007 drop";
        host.inside.filter("inet", "input", rule);
    }
    let listeners = assert_forms(&network, &PLACEMENT, &format!("{BY_NAME} ports=5000-5007"));
    assert!(listeners.iter().all(|at| (5000..=5007).contains(&at.port())), "{listeners:?}");

    for error in refusals(&network, &[0, 1], &format!("{BY_NAME} timeout=2s")) {
        assert!(error.starts_with("Timeout"), "the firewall let a job through: {error}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn hosts_of_one_name_are_not_taken_to_share_memory() {
    if played_a_joiner() {
        return;
    }
    let network = Network::of(&[V4; 3]);
    network.hosts.iter().for_each(|host| host.inside.run("hostname twin"));
    assert_forms(&network, &PLACEMENT, BY_ADDRESS);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_tiny_dev_shm_does_no_harm() {
    if played_a_joiner() {
        return;
    }
    let network = Network::of(&[V4]);
    network.hosts[0].inside.run("mount -t tmpfs -o size=4k tmpfs /dev/shm");
    assert_forms(&network, &[0; 3], BY_ADDRESS);
}

/// In a rank's process: works until the link is cut, or idles through that, and reports the error.
fn cut_rank() -> Option<Group> {
    let (mut world, argument) = as_rank()?;
    work(&mut world).unwrap();
    // No rank is still in the first round when the last has reported.
    world.barrier().unwrap();
    report("ready");
    if argument == "idle" {
        await_release();
    }
    let error = (0..100_000).find_map(|_| work(&mut world).err()).expect("an error");
    report(describe(&error));
    await_release();
    Some(world)
}

/// Cuts `host` off, and checks that every rank soon blames a rank on the other side.
#[track_caller]
fn cut(network: &Network, placement: &[usize], host: usize, argument: &str) -> Job {
    let settings = format!("{BY_ADDRESS} heartbeat={HEARTBEAT:?}");
    let (mut job, size) = (network.start(placement, argument, &settings), placement.len());
    (0..size).for_each(|rank| assert_eq!(job.line(rank), "ready"));
    network.cut_off(host);
    let start = Instant::now();
    if argument == "idle" {
        thread::sleep(HEARTBEAT);
        (0..size).for_each(|rank| job.release(rank));
    }
    for rank in 0..size {
        let error = job.line(rank);
        let beyond = |&peer: &usize| (placement[peer] == host) != (placement[rank] == host);
        let blamed = |peer| {
            error.starts_with(&format!("RankFailed [{peer}]"))
                && error.contains(&format!("rank {peer} (node-{}", placement[peer]))
        };
        assert!((0..size).filter(beyond).any(blamed), "rank {rank}: {error}");
    }
    assert!(start.elapsed() < HEARTBEAT + SLACK, "it took {:?}", start.elapsed());
    job
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn after_a_cut_every_rank_names_one_beyond_it_within_the_heartbeat_limit() {
    if cut_rank().is_some() {
        return;
    }
    for (host, argument) in [(2, "idle"), (2, "busy"), (0, "busy")] {
        let job = cut(&Network::of(&[V4; 3]), &PLACEMENT, host, argument);
        finish(job, PLACEMENT.len());
    }
}

/// In a rank's process: after a cut, twice reports the members of a working group or an error.
/// A rank that has no group asks for one again.
fn played_a_shrinker() -> bool {
    let Some(mut world) = cut_rank() else { return false };
    let mut shrunk = None;
    for _ in 0..2 {
        match shrunk.take().map_or_else(|| world.shrink(), Ok) {
            Ok(group) => {
                let group = shrunk.insert(group);
                work(group).unwrap();
                report(format_args!("{:?}", group.members()));
            }
            Err(error) => report(describe(&error)),
        }
        await_release();
    }
    true
}

/// Lets shrinkers take their next turn, and returns those that have a group. It must be the same
/// group, of just those ranks, and all others must be fenced off.
#[track_caller]
fn survivors(job: &mut Job, size: usize) -> Vec<usize> {
    (0..size).for_each(|rank| job.release(rank));
    let reports = Vec::from_iter((0..size).map(|rank| job.line(rank)));
    let survivors = Vec::from_iter((0..size).filter(|&rank| !reports[rank].starts_with("Fenced")));
    let group = format!("{survivors:?}");
    assert!(survivors.iter().all(|&rank| reports[rank] == group), "{reports:#?}");
    survivors
}

/// Long enough for what the cut held back to be sent again and arrive.
fn heal(network: &Network) {
    network.heal();
    thread::sleep(2 * HEARTBEAT);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn only_the_larger_side_of_a_cut_shrinks_even_after_it_heals() {
    if played_a_shrinker() {
        return;
    }
    for (host, larger) in [(2, [0, 1, 2]), (0, [2, 3, 4])] {
        let network = Network::of(&[V4; 3]);
        let mut job = cut(&network, &[0, 0, 1, 2, 2], host, "busy");
        assert_eq!(survivors(&mut job, 5), larger);
        heal(&network);
        assert_eq!(survivors(&mut job, 5), larger);
        finish(job, 5);
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn neither_half_of_an_even_cut_shrinks_even_after_it_heals() {
    if played_a_shrinker() {
        return;
    }
    let network = Network::of(&[V4; 2]);
    let mut job = cut(&network, &[0, 0, 1, 1], 1, "busy");
    assert_eq!(survivors(&mut job, 4), []);
    heal(&network);
    assert_eq!(survivors(&mut job, 4), []);
    finish(job, 4);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_cut_that_heals_before_the_shrink_leaves_one_group() {
    if played_a_shrinker() {
        return;
    }
    let network = Network::of(&[V4; 3]);
    let mut job = cut(&network, &[0, 0, 1, 2, 2], 2, "busy");
    // Ranks are given up one by one, and all must have been before the link is back.
    thread::sleep(2 * HEARTBEAT);
    heal(&network);
    for _ in 0..2 {
        assert_eq!(survivors(&mut job, 5), [0, 1, 2]);
    }
    finish(job, 5);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_smaller_side_that_exits_leaves_the_larger_ones_group_working() {
    if played_a_shrinker() {
        return;
    }
    let network = Network::of(&[V4; 3]);
    let mut job = cut(&network, &[0, 0, 1, 2, 2], 2, "busy");
    assert_eq!(survivors(&mut job, 5), [0, 1, 2]);
    for rank in [3, 4, 3, 4] {
        job.release(rank);
    }
    job.expect_success([3, 4]);
    heal(&network);
    assert_eq!(survivors(&mut job, 3), [0, 1, 2]);
    finish(job, 3);
}
