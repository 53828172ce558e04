//! Simulates one segment. Times are in microseconds.
//!
//! In a round a rank does its local work, sends its messages one after another, waits for the last
//! arrival, and then pays for receiving. A sender's simulated clock never waits for the receiver.
//! But the simulation does not start the sender's next round until the receive is posted, so the
//! messages in flight between two ranks always belong to their current rounds.

use std::collections::VecDeque;

use super::schedule::{Load, Round, Schedule, Traffic};
use super::{Link, Model};
use crate::{MAX_PIPELINE_DEPTH, PHASES};

/// The time of one segment.
pub(super) struct Segment {
    /// From its start to its end on the last rank.
    pub(super) span: f64,
    /// The time between the ends of consecutive segments, once the pipeline is full.
    pub(super) interval: f64,
}

/// One direction of a node's link.
#[derive(Clone, Copy, Default)]
struct Port {
    /// How many ranks use it. The model assumes that they all do so at the same time.
    users: usize,
    blocks: usize,
}

#[derive(Clone, Default)]
struct Rank {
    /// The index of its current entry in the schedule.
    repeat: usize,
    /// How many times it has completed that entry's round.
    completed: u32,
    in_round: bool,
    /// When its sends start, in a round; and otherwise, when its last round ended.
    clock: f64,
    /// The latest time among the events that its round is so far known to wait for.
    ready: f64,
    /// Transfers of its round that the peer has not yet started.
    unmatched: usize,
    signals: [Option<f64>; PHASES as usize],
    /// The CPU time that it has used.
    busy: f64,
    /// How long it waited for its first data. In a full pipeline that wait is gone.
    lead_in: Option<f64>,
}

struct Timeline<'a> {
    model: &'a Model,
    schedule: &'a Schedule,
    block_bytes: f64,
    /// The outward and inward ports of each node.
    ports: Vec<[Port; 2]>,
    ranks: Vec<Rank>,
    /// For each sender and receiver: how many more messages have been sent than asked for, and how
    /// long after the start of the sender's sends the last of them arrives.
    wires: Vec<(i32, f32)>,
    runnable: VecDeque<usize>,
}

pub(super) fn run(model: &Model, schedule: &Schedule, block_bytes: f64) -> Segment {
    let size = schedule.ranks.len();
    let mut timeline = Timeline {
        model,
        schedule,
        block_bytes,
        ports: ports(schedule),
        ranks: vec![Rank::default(); size],
        wires: vec![(0, 0.0); size * size],
        runnable: (0..size).collect(),
    };
    while let Some(rank) = timeline.runnable.pop_front() {
        timeline.advance(rank);
    }

    let Timeline { ranks, ports, .. } = &timeline;
    let cpus = ranks.iter().map(|rank| rank.busy);
    let pipeline = ranks
        .iter()
        .map(|rank| (rank.clock - rank.lead_in.unwrap_or(0.0)) / MAX_PIPELINE_DEPTH as f64);
    let links = ports.as_flattened().iter();
    let links = links.map(|port| timeline.time(port.blocks, model.network.bandwidth_gb_s));
    Segment {
        span: ranks.iter().map(|rank| rank.clock).fold(0.0, f64::max),
        interval: cpus.chain(pipeline).chain(links).fold(0.0, f64::max),
    }
}

fn ports(schedule: &Schedule) -> Vec<[Port; 2]> {
    let mut ports = vec![[Port::default(); 2]; schedule.nodes.len()];
    let directions: [fn(&Round) -> &Traffic; 2] = [|round| &round.sent, |round| &round.received];
    for (repeats, &node) in schedule.ranks.iter().zip(&schedule.nodes) {
        for (port, traffic) in ports[node].iter_mut().zip(directions) {
            let each = repeats.iter().map(|repeat| {
                let round = &schedule.rounds[repeat.round as usize];
                traffic(round).network.blocks * repeat.times as usize
            });
            let blocks: usize = each.sum();
            port.users += usize::from(blocks > 0);
            port.blocks += blocks;
        }
    }
    ports
}

impl Timeline<'_> {
    /// Simulates the rounds of `rank` until one must wait for a peer.
    fn advance(&mut self, rank: usize) {
        let schedule = self.schedule;
        while let Some(repeat) = schedule.ranks[rank].get(self.ranks[rank].repeat) {
            let round = &schedule.rounds[repeat.round as usize];
            if !std::mem::replace(&mut self.ranks[rank].in_round, true) {
                self.open(rank, round);
            }
            let signalled = round.wait.map_or(Some(0.0), |(peer, phase)| {
                Some(self.ranks[peer].signals[usize::from(phase)]? + self.model.local.latency_us)
            });
            let Some(signalled) = signalled.filter(|_| self.ranks[rank].unmatched == 0) else {
                return;
            };
            self.close(rank, round, signalled);

            let state = &mut self.ranks[rank];
            (state.in_round, state.completed) = (false, state.completed + 1);
            if state.completed == repeat.times {
                (state.repeat, state.completed) = (state.repeat + 1, 0);
            }
        }
    }

    /// Starts a round: does its local work, and posts its sends and receives.
    fn open(&mut self, rank: usize, round: &Round) {
        let (model, size) = (self.model, self.ranks.len());
        let [outward, _] = self.ports[self.schedule.nodes[rank]];
        let work =
            self.time(round.copied, model.copy_gb_s) + self.time(round.reduced, model.reduce_gb_s);
        let sending = self.overhead(&round.sent) + self.on_wire(&round.sent, outward);
        let state = &mut self.ranks[rank];
        state.busy += work;
        state.clock += work;
        state.ready = state.clock + sending;
        state.unmatched = round.sent.messages() + round.received.messages();

        let gap = sending / round.sent.messages() as f64;
        for (position, peer) in (1..).zip(round.sent.peers(rank, size)) {
            let delay = gap * f64::from(position) + self.link(rank, peer).latency_us;
            let wire = &mut self.wires[rank * size + peer];
            *wire = (wire.0 + 1, delay as f32);
            if wire.0 <= 0 {
                self.match_message(rank, peer, peer);
            }
        }
        for peer in round.received.peers(rank, size) {
            let wire = &mut self.wires[peer * size + rank];
            wire.0 -= 1;
            if wire.0 >= 0 {
                self.match_message(peer, rank, peer);
            }
        }
    }

    /// Matches a send with its receive. `first` is the rank that posted earlier, and may be
    /// waiting.
    fn match_message(&mut self, sender: usize, receiver: usize, first: usize) {
        let (_, delay) = self.wires[sender * self.ranks.len() + receiver];
        let arrival = self.ranks[sender].clock + f64::from(delay);
        self.ranks[receiver].ready = self.ranks[receiver].ready.max(arrival);
        self.ranks[sender].unmatched -= 1;
        self.ranks[receiver].unmatched -= 1;
        if self.ranks[first].unmatched == 0 {
            self.runnable.push_back(first);
        }
    }

    /// Ends a round whose transfers are all matched, and whose awaited signal came at `signalled`.
    fn close(&mut self, rank: usize, round: &Round, signalled: f64) {
        let (model, Round { sent, received, .. }) = (self.model, round);
        let [_, inward] = self.ports[self.schedule.nodes[rank]];
        // However early many peers send, their bytes come in one after another.
        let link = if received.network.messages > 0 { model.network } else { model.local };
        let latency = if received.messages() > 0 { link.latency_us } else { 0.0 };
        let intake = latency + self.on_wire(received, inward);
        let signalling = if round.signal.is_some() { model.local.overhead_us } else { 0.0 };
        let after = self.overhead(received)
            + self.time(round.reduced_on_arrival, model.reduce_gb_s)
            + signalling;
        // Within a node it is a CPU that moves the bytes.
        let moved = sent.local.blocks.max(received.local.blocks);
        let busy = after + self.overhead(sent) + self.time(moved, model.local.bandwidth_gb_s);

        let state = &mut self.ranks[rank];
        let (unhindered, ready) = (state.clock + intake, state.ready.max(signalled));
        let only_waits = sent.messages() == 0 && round.signal.is_none();
        state.lead_in.get_or_insert(if only_waits { (ready - unhindered).max(0.0) } else { 0.0 });
        state.clock = ready.max(unhindered) + after;
        state.busy += busy;
        if let Some(phase) = round.signal {
            state.signals[usize::from(phase)] = Some(state.clock);
            self.runnable.extend(0..self.ranks.len());
        }
    }

    fn link(&self, rank: usize, peer: usize) -> &Link {
        let nodes = &self.schedule.nodes;
        if nodes[rank] == nodes[peer] { &self.model.local } else { &self.model.network }
    }

    fn time(&self, blocks: usize, gb_s: f64) -> f64 {
        blocks as f64 * self.block_bytes / (gb_s * 1e3)
    }

    fn overhead(&self, traffic: &Traffic) -> f64 {
        let of = |load: Load, link: Link| load.messages as f64 * link.overhead_us;
        of(traffic.local, self.model.local) + of(traffic.network, self.model.network)
    }

    fn on_wire(&self, traffic: &Traffic, port: Port) -> f64 {
        self.time(traffic.local.blocks, self.model.local.bandwidth_gb_s)
            + self.time(traffic.network.blocks * port.users, self.model.network.bandwidth_gb_s)
    }
}
