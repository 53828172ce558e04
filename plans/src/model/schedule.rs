//! A compact form of all ranks' plans, which keeps only what takes time.
//!
//! A ring of 4,096 ranks has 10⁸ steps, too many to keep. So steps are grouped into rounds, and a
//! round names each peer by its distance from the rank. That makes most ranks' rounds equal, and
//! equal rounds are stored once.

use rustc_hash::FxHashMap;

use crate::{Cluster, Plan, PlanSpec, Step};

/// A number of messages, and the total number of blocks in them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Load {
    pub(super) messages: usize,
    pub(super) blocks: usize,
}

/// The peers of consecutive messages, as an arithmetic sequence of distances modulo the group's
/// size.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Stride {
    first: usize,
    last: usize,
    step: usize,
    count: usize,
}

/// What a round sends, or what it receives.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Traffic {
    pub(super) local: Load,
    pub(super) network: Load,
    strides: Vec<Stride>,
}

/// `(a + b) % ranks`, without the division, for a sum below twice the ranks.
fn around(a: usize, b: usize, ranks: usize) -> usize {
    if a + b < ranks { a + b } else { a + b - ranks }
}

impl Traffic {
    pub(super) fn messages(&self) -> usize {
        self.local.messages + self.network.messages
    }

    /// The peer of each message of `rank`, in order.
    pub(super) fn peers(&self, rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
        self.strides.iter().flat_map(move |&Stride { first, step, count, .. }| {
            let next = move |&peer: &usize| Some(around(peer, step, ranks));
            std::iter::successors(Some(around(rank, first, ranks)), next).take(count)
        })
    }

    fn add(&mut self, rank: usize, peer: usize, blocks: usize, nodes: &[usize]) {
        let load = if nodes[rank] == nodes[peer] { &mut self.local } else { &mut self.network };
        *load = Load { messages: load.messages + 1, blocks: load.blocks + blocks };
        let ranks = nodes.len();
        let distance = around(peer, ranks - rank, ranks);
        if let Some(stride) = self.strides.last_mut() {
            let step = around(distance, ranks - stride.last, ranks);
            if stride.count == 1 || stride.step == step {
                *stride = Stride { last: distance, step, count: stride.count + 1, ..*stride };
                return;
            }
        }
        self.strides.push(Stride { first: distance, last: distance, step: 0, count: 1 });
    }

    fn clear(&mut self) {
        (self.local, self.network) = Default::default();
        self.strides.clear();
    }
}

/// The steps up to a join, a signal or a wait. Local work is counted in blocks.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Round {
    pub(super) copied: usize,
    pub(super) reduced: usize,
    pub(super) sent: Traffic,
    pub(super) received: Traffic,
    /// The blocks that are reduced as they arrive.
    pub(super) reduced_on_arrival: usize,
    pub(super) signal: Option<u8>,
    /// A rank, and the phase that is awaited of it.
    pub(super) wait: Option<(usize, u8)>,
}

impl Round {
    /// Empties it, but keeps its allocations.
    fn clear(&mut self) {
        (self.copied, self.reduced, self.reduced_on_arrival, self.signal, self.wait) =
            Default::default();
        self.sent.clear();
        self.received.clear();
    }
}

/// One round, some number of times in a row.
#[derive(Clone, Copy)]
pub(super) struct Repeat {
    pub(super) round: u32,
    pub(super) times: u32,
}

/// The rounds of all ranks.
#[derive(Default)]
pub(super) struct Schedule {
    /// Each distinct round, once.
    pub(super) rounds: Vec<Round>,
    /// For each rank, its rounds in order, as indices into `rounds`.
    pub(super) ranks: Vec<Vec<Repeat>>,
    /// The node of each rank.
    pub(super) nodes: Vec<usize>,
    indices: FxHashMap<Round, u32>,
}

impl Schedule {
    pub(super) fn new(plan_spec: PlanSpec, cluster: &Cluster) -> Self {
        let mut schedule = Self { nodes: vec![0; cluster.size()], ..Self::default() };
        for (node, ranks) in cluster.nodes().iter().enumerate() {
            ranks.iter().for_each(|&rank| schedule.nodes[rank] = node);
        }
        (0..cluster.size()).for_each(|rank| schedule.add(&Plan::new(plan_spec, cluster, rank)));
        schedule
    }

    fn add(&mut self, plan: &Plan) {
        let (rank, mut round, mut repeats) = (self.ranks.len(), Round::default(), Vec::new());
        for step in &plan.steps {
            match *step {
                Step::Send { peer, from, .. } => {
                    round.sent.add(rank, peer, from.cells(), &self.nodes)
                }
                Step::Recv { peer, into, .. } => {
                    round.received.add(rank, peer, into.cells(), &self.nodes);
                }
                Step::RecvReduce { peer, into, .. } => {
                    round.received.add(rank, peer, into.len, &self.nodes);
                    round.reduced_on_arrival += into.len;
                }
                Step::Copy { into, .. } => round.copied += into.len,
                Step::Reduce { into, .. } => round.reduced += into.len,
                Step::Fold { ref operands, into } => {
                    round.reduced += (operands.len() - 1) * into.len;
                }
                Step::Merge { ref operands, into } => {
                    round.reduced += (operands.len() - 1).max(1) * into.len;
                }
                Step::Signal { phase } => round.signal = Some(phase),
                Step::Wait { peer, phase } => round.wait = Some((peer, phase)),
                // Only an average has anything to finish.
                Step::Join | Step::Finish(_) => {}
            }
            if matches!(step, Step::Join | Step::Signal { .. } | Step::Wait { .. }) {
                self.close(&mut round, &mut repeats);
            }
        }
        self.close(&mut round, &mut repeats);
        self.ranks.push(repeats);
    }

    /// Appends `round` to a rank's `repeats`, and empties it for the next steps.
    fn close(&mut self, round: &mut Round, repeats: &mut Vec<Repeat>) {
        match repeats.last_mut() {
            Some(last) if self.rounds[last.round as usize] == *round => last.times += 1,
            _ => repeats.push(Repeat { round: self.index(round), times: 1 }),
        }
        round.clear();
    }

    fn index(&mut self, round: &Round) -> u32 {
        self.indices.get(round).copied().unwrap_or_else(|| {
            let index = self.rounds.len() as u32;
            self.rounds.push(round.clone());
            self.indices.insert(round.clone(), index);
            index
        })
    }
}
