//! The protocol on a simulated network, where a seed picks the order of deliveries and time is a
//! variable.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::peer::{ConnectionId, initial_dials};
use super::{Action, DialFailure, Protocol};
use crate::control::packet::{MAX_PACKET, Packet, Role};
use crate::control::tests::summary;
use crate::members::{Member, Members};
use crate::net::Frame;

const LIMIT: Duration = Duration::from_secs(1);
const STEP: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
enum Process {
    Running,
    Stopped,
    Gone,
}

enum Segment {
    Connect,
    Accept,
    Packet(Packet),
    Fin,
    Reset,
}

struct Network {
    ranks: Vec<Protocol>,
    processes: Vec<Process>,
    /// Ranks on different sides do not hear each other.
    sides: Vec<bool>,
    /// What is in flight, by link, sender and receiver. A closed end has no entry as a receiver.
    wires: BTreeMap<(ConnectionId, usize, usize), VecDeque<Segment>>,
    links: Vec<[usize; 2]>,
    roles: Vec<Role>,
    /// The ends that have dialled and await their welcome.
    connecting: BTreeSet<(ConnectionId, usize)>,
    now: Instant,
    seed: u64,
}

impl Network {
    fn new(size: usize, seed: u64) -> Self {
        let member = Member { host: "host".into(), pid: 1, addresses: vec![] };
        let (members, now) = (Members::from_iter(vec![member; size]), Instant::now());
        let ranks = (0..size).map(|me| Protocol::new(me, members.clone(), LIMIT, LIMIT, now));
        let mut network = Self {
            ranks: ranks.collect(),
            processes: vec![Process::Running; size],
            sides: vec![false; size],
            wires: BTreeMap::new(),
            links: Vec::new(),
            roles: Vec::new(),
            connecting: BTreeSet::new(),
            now,
            seed,
        };
        network.run(STEP);
        assert!(network.ranks.iter().all(|rank| rank.is_linked().unwrap()));
        network
    }

    fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            while self.deliver_one() {}
            self.now += STEP;
            for (rank, process) in self.ranks.iter_mut().zip(&self.processes) {
                if *process == Process::Running {
                    rank.tick(self.now);
                }
            }
        }
    }

    fn kill(&mut self, rank: usize) {
        self.perform(rank);
        self.processes[rank] = Process::Gone;
        for link in 0..self.links.len() {
            if self.links[link].contains(&rank) {
                self.close(link, rank);
            }
        }
    }

    fn events(&self, rank: usize) -> Vec<String> {
        self.ranks[rank].events.iter().map(summary).collect()
    }

    fn other_end(&self, link: ConnectionId, rank: usize) -> usize {
        self.links[link].iter().sum::<usize>() - rank
    }

    fn put(&mut self, link: ConnectionId, from: usize, packet: Segment) {
        let to = self.other_end(link, from);
        self.wires.entry((link, from, to)).and_modify(|wire| wire.push_back(packet));
    }

    fn close(&mut self, link: ConnectionId, rank: usize) {
        if let Some(unread) = self.wires.remove(&(link, self.other_end(link, rank), rank)) {
            let is_killed = self.processes[rank] == Process::Gone;
            self.put(
                link,
                rank,
                if is_killed && !unread.is_empty() { Segment::Reset } else { Segment::Fin },
            );
        }
    }

    /// Has a firewall reset the end of `link` at `rank`. The other end hears nothing more.
    fn reset(&mut self, link: ConnectionId, rank: usize) {
        self.wires.remove(&(link, self.other_end(link, rank), rank));
        self.ranks[rank].link_reset(self.links[link].iter().sum::<usize>() - rank, link, self.now);
    }

    /// The connection with that role between ranks 0 and 1.
    fn first(&self, role: Role) -> ConnectionId {
        let joins = |link: &ConnectionId| self.links[*link].iter().sum::<usize>() == 1;
        (0..self.links.len()).filter(joins).find(|&link| self.roles[link] == role).unwrap()
    }

    fn perform(&mut self, rank: usize) {
        while let Some(action) = self.ranks[rank].actions.pop_front() {
            match action {
                Action::Dial(to, role) if self.processes[to] == Process::Gone => {
                    self.ranks[rank].dial_failed(to, role, DialFailure::Refused, self.now);
                }
                Action::Dial(to, role) => {
                    self.wires.insert((self.links.len(), rank, to), [Segment::Connect].into());
                    self.wires.insert((self.links.len(), to, rank), [].into());
                    self.connecting.insert((self.links.len(), rank));
                    self.links.push([rank, to]);
                    self.roles.push(role);
                }
                Action::Send(link, packet) => self.put(link, rank, Segment::Packet(packet)),
                Action::Close(link) => self.close(link, rank),
            }
        }
    }

    fn deliver_one(&mut self) -> bool {
        (0..self.ranks.len()).for_each(|rank| self.perform(rank));
        let mut open: Vec<_> = (self.wires.iter_mut())
            .filter(|((_, from, to), wire)| {
                let listening = self.processes[*to] == Process::Running;
                listening && self.sides[*from] == self.sides[*to] && !wire.is_empty()
            })
            .collect();
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let Some(choice) = ((self.seed >> 33) as usize).checked_rem(open.len()) else {
            return false;
        };
        let (&(link, from, to), wire) = open.swap_remove(choice);
        let (rank, role, now) = (&mut self.ranks[to], self.roles[link], self.now);
        match wire.pop_front().unwrap() {
            Segment::Connect => {
                rank.link_up(from, (link, role), false, now);
                self.put(link, to, Segment::Accept);
            }
            Segment::Accept => {
                self.connecting.remove(&(link, to));
                rank.link_up(from, (link, role), true, now);
            }
            Segment::Packet(packet) => rank.received(from, link, packet, now),
            Segment::Fin | Segment::Reset if self.connecting.remove(&(link, to)) => {
                rank.dial_failed(from, role, DialFailure::Interrupted("reset".into()), now);
            }
            Segment::Fin => rank.link_closed(from, link, now),
            Segment::Reset => rank.link_reset(from, link, now),
        }
        self.perform(to);
        true
    }
}

#[test]
fn the_initial_dials_make_each_link_to_a_power_of_two_exactly_once() {
    for size in 1..70 {
        let calls = |rank| initial_dials(rank, size).map(move |to| (to.min(rank), to.max(rank)));
        let mut made: Vec<_> = (0..size).flat_map(calls).collect();
        made.sort_unstable();
        let pairs = (0..size).flat_map(|low| (low + 1..size).map(move |high| (low, high)));
        let near =
            |&(a, b): &(usize, usize)| [b - a, size - (b - a)].iter().any(|d| d.is_power_of_two());
        assert_eq!(made, pairs.filter(near).collect::<Vec<_>>());
    }
}

#[test]
fn everyone_hears_of_a_silence_within_the_limit_but_not_of_a_short_pause() {
    let mut network = Network::new(12, 0);
    network.processes[5] = Process::Stopped;
    network.run(LIMIT / 2);
    network.processes[5] = Process::Running;
    network.run(2 * LIMIT);
    assert!((0..12).all(|rank| network.events(rank).is_empty()));

    network.processes[5] = Process::Stopped;
    network.run(LIMIT);
    network.kill(5);
    network.run(LIMIT);
    assert!((0..12).filter(|&rank| rank != 5).all(|rank| network.events(rank) == ["5 given up"]));
}

#[test]
fn ranks_that_were_all_stopped_together_accuse_nobody() {
    let mut network = Network::new(4, 0);
    network.processes.fill(Process::Stopped);
    network.run(5 * LIMIT);
    network.processes[0] = Process::Running;
    network.run(LIMIT / 4);
    network.processes.fill(Process::Running);
    network.run(2 * LIMIT);
    assert!((0..4).all(|rank| network.events(rank).is_empty()));
}

#[test]
fn when_a_partition_heals_the_smaller_side_is_fenced_and_the_larger_ignores_it() {
    let mut network = Network::new(5, 0);
    network.sides[3..].fill(true);
    network.run(2 * LIMIT);
    network.ranks[4].flood(b"from beyond".as_slice().into());
    network.sides.fill(false);
    network.run(2 * LIMIT);
    for rank in 0..3 {
        let mut events = network.events(rank);
        events.sort();
        assert_eq!(events, ["3 given up", "4 given up"]);
    }
    assert!((3..5).all(|rank| network.events(rank).last().unwrap() == "fenced"));
}

#[test]
fn a_broken_link_is_no_proof_of_death() {
    let mut network = Network::new(3, 0);
    let link = network.first(Role::Link);
    network.ranks[0].link_broken(1, link, "timed out", network.now);
    network.run(2 * LIMIT);
    assert_eq!(
        [0, 1, 2].map(|rank| network.events(rank)),
        [["1 given up"], ["fenced"], ["1 given up"]]
    );
}

#[test]
fn resets_are_no_proof_of_death() {
    let mut network = Network::new(2, 0);
    for link in 0..network.links.len() {
        (0..2).for_each(|rank| network.reset(link, rank));
    }
    network.sides[1] = true;
    network.run(2 * LIMIT);
    assert_eq!([network.events(0), network.events(1)], [["1 given up"], ["0 given up"]]);
}

#[test]
fn a_proxy_that_closes_an_idle_liveness_connection_disturbs_nobody_and_proves_nothing_later() {
    let mut network = Network::new(2, 0);
    (0..2).for_each(|rank| network.put(network.first(Role::Liveness), rank, Segment::Fin));
    network.run(2 * LIMIT);
    assert!((0..2).all(|rank| network.events(rank).is_empty()));
    network.reset(network.first(Role::Link), 0);
    network.run(LIMIT);
    assert_eq!(network.events(0), ["1 given up"]);
}

#[test]
fn a_link_that_is_reset_at_both_ends_costs_one_rank() {
    let mut network = Network::new(3, 0);
    (0..2).for_each(|rank| network.reset(network.first(Role::Link), rank));
    network.run(2 * LIMIT);
    assert_eq!(
        [0, 1, 2].map(|rank| network.events(rank)),
        [["1 given up"], ["fenced"], ["1 given up"]]
    );
}

#[test]
fn a_rank_that_was_given_up_does_not_take_the_others_exit_for_its_own_survival() {
    let mut network = Network::new(2, 0);
    network.reset(network.first(Role::Link), 0);
    network.run(LIMIT * 3 / 5);
    network.kill(0);
    network.run(LIMIT);
    assert_eq!(network.events(1), ["fenced"]);
}

#[test]
fn a_death_with_input_unread_is_proven_at_once_even_by_a_liveness_connection_that_was_replaced() {
    let mut network = Network::new(2, 0);
    (0..2).for_each(|rank| network.reset(network.first(Role::Liveness), rank));
    network.run(LIMIT);
    network.processes[1] = Process::Stopped;
    network.run(LIMIT / 2);
    network.kill(1);
    while network.deliver_one() {}
    assert_eq!(network.events(0), ["1 died"]);
}

proptest! {
    #![proptest_config(tenon_test_support::seeded(128))]

    #[test]
    fn survivors_get_each_flood_once_however_many_die(
        dies in prop::collection::vec(prop::bool::weighted(0.6), 2..24),
        seed: u64,
    ) {
        let mut network = Network::new(dies.len(), seed);
        let (dead, alive): (Vec<_>, Vec<_>) = (0..dies.len()).partition(|&rank| dies[rank]);
        for &rank in &alive {
            network.ranks[rank].flood(b"hi".as_slice().into());
        }
        for &rank in &dead {
            network.kill(rank);
            network.deliver_one();
        }
        network.run(10 * STEP);
        for &rank in &alive {
            let events = network.events(rank);
            let count = |line: String| events.iter().filter(|heard| **heard == line).count();
            for &other in &alive {
                prop_assert_eq!(count(format!("{other}: hi")), usize::from(other != rank));
                prop_assert_eq!(count(format!("{other} died")) + count(format!("{other} left")), 0);
            }
            for &other in &dead {
                let died = format!("{other} died");
                let known = alive.iter().any(|&anyone| network.events(anyone).contains(&died));
                prop_assert_eq!(count(died), usize::from(known));
            }
        }
    }

    #[test]
    fn a_cause_is_heard_before_anyone_leaves_because_of_it(size in 2..20_usize, seed: u64) {
        let mut network = Network::new(size, seed);
        network.ranks[0].flood(b"abort".as_slice().into());
        network.ranks[0].leave();
        while network.deliver_one() {
            network.ranks.iter_mut().step_by(2).filter(|r| !r.events.is_empty()).for_each(Protocol::leave);
        }
        for rank in 1..size {
            let events = network.events(rank);
            prop_assert_eq!(&events[0], "0: abort");
            prop_assert!(events[1..].iter().all(|line| line.ends_with("left")), "{events:?}");
        }
    }

    #[test]
    fn messages_precede_the_end_of_their_sender_even_on_crossed_links(seed: u64, crash: bool) {
        let mut network = Network::new(8, seed);
        for (from, to, text) in [(0, 3, b"a"), (3, 0, b"x")] {
            network.ranks[from].send(to, text.as_slice().into(), network.now);
        }
        network.run(STEP);
        network.ranks[0].send(3, b"b".as_slice().into(), network.now);
        if !crash {
            network.ranks[0].leave();
        }
        network.kill(0);
        network.run(10 * STEP);
        let mut events = network.events(3);
        if crash {
            // Another rank's report of the death may overtake the last message.
            events[1..].sort_by_key(|line| line.ends_with("died"));
        }
        prop_assert_eq!(events, ["0: a", "0: b", if crash { "0 died" } else { "0 left" }]);
    }

    #[test]
    fn any_bytes_on_a_link_are_refused_or_harmless(
        bodies in prop::collection::vec(prop::collection::vec(prop_oneof![0..6_u8, any::<u8>()], 0..8), 200),
    ) {
        let mut network = Network::new(3, 0);
        let link = network.first(Role::Link);
        for body in bodies {
            let frame = [&(body.len() as u64).to_le_bytes(), &body[..]].concat();
            prop_assert!(matches!(Frame::parse::<Packet>(&frame[..frame.len() - 1], MAX_PACKET), Ok(None)));
            if let Ok(Some((packet, length))) = Frame::parse(&frame, MAX_PACKET) {
                prop_assert_eq!(length, frame.len());
                network.ranks[0].received(1, link, packet, network.now);
            }
        }
        for event in &network.ranks[0].events {
            if let super::Event::Message { from: rank, .. } | super::Event::Failed { rank, .. } = event {
                prop_assert!(*rank < 3);
            }
        }
    }
}
