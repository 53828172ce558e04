//! The routes from a token's own rank, its *source*, to the ranks that hold its experts.
//!
//! Each source is the root of a tree. In throughput mode, its children are the other ranks of its
//! node and one rank of every other node, which forwards to the rest of that node. In low-latency
//! mode, all other ranks are its children. Dispatch goes down the tree, and combine comes up.

use tenon_plans::Cluster;

use crate::Mode;
use crate::layout::Ring;

/// The rounds that a ring holds in throughput mode. Two would do; the third absorbs jitter.
const DEPTH: usize = 3;

/// The trees, as one rank sees them.
#[derive(Clone, Debug)]
pub struct Paths {
    /// This rank.
    pub me: usize,
    /// The ranks of each node. In low-latency mode nothing is forwarded, so each rank counts as a
    /// node.
    nodes: Vec<Vec<usize>>,
    /// Each rank's node, and its index within the node.
    positions: Vec<(usize, usize)>,
    /// How many sources each rank forwards for.
    forwarded: Vec<usize>,
    /// The number of rounds that a ring holds.
    depth: usize,
}

impl Paths {
    pub(crate) fn new(cluster: &Cluster, me: usize, mode: Mode) -> Self {
        let (nodes, depth) = match mode {
            Mode::Throughput => (cluster.nodes().to_vec(), DEPTH),
            Mode::LowLatency => ((0..cluster.size()).map(|rank| vec![rank]).collect(), 2),
        };
        let (mut positions, mut forwarded) =
            (vec![(0, 0); cluster.size()], vec![0; cluster.size()]);
        for (node, ranks) in nodes.iter().enumerate() {
            for (place, &rank) in ranks.iter().enumerate() {
                positions[rank] = (node, place);
                let others = nodes.iter().filter(|other| other.len() > 1 && *other != ranks);
                others.for_each(|other| forwarded[other[place % other.len()]] += 1);
            }
        }
        Self { me, nodes, positions, forwarded, depth }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.positions.len()
    }

    /// The first rank that the tokens of `source` reach on their way to `holder`.
    #[inline]
    fn via(&self, source: usize, holder: usize) -> usize {
        let ((from, place), (to, _)) = (self.positions[source], self.positions[holder]);
        if from == to { holder } else { self.nodes[to][place % self.nodes[to].len()] }
    }

    /// The rank that brings this one the tokens of `source`.
    pub fn parent(&self, source: usize) -> usize {
        Some(self.via(source, self.me)).filter(|&via| via != self.me).unwrap_or(source)
    }

    /// The child through which this rank passes the tokens of `source` to `holder`, if it does.
    #[inline]
    pub fn next_hop(&self, source: usize, holder: usize) -> Option<usize> {
        let via = self.via(source, holder);
        let next = if source == self.me { via } else { holder };
        (holder != self.me && (source == self.me || via == self.me)).then_some(next)
    }

    /// The ranks to which this one passes the tokens of `source`.
    pub fn children(&self, source: usize) -> impl Iterator<Item = usize> {
        let neighbours = self.nodes[self.positions[self.me].0].iter().copied();
        let everyone = self.others().take(if source == self.me { usize::MAX } else { 0 });
        let candidates = everyone.chain(neighbours.filter(move |_| source != self.me));
        candidates.filter(move |&rank| self.next_hop(source, rank) == Some(rank))
    }

    /// The sources that send to this rank directly or, if not `direct`, through a forwarding rank.
    pub fn sources(&self, direct: bool) -> impl Iterator<Item = usize> {
        self.others().filter(move |&source| (self.parent(source) == source) == direct)
    }

    /// The other ranks, in the same order on all ranks of a node, since its rings carry several
    /// sources' chunks. Nodes start at different ranks, so that they do not all write to one at
    /// once.
    fn others(&self) -> impl Iterator<Item = usize> {
        let first = self.nodes[self.positions[self.me].0][0];
        (first..self.size()).chain(0..first).filter(|&rank| rank != self.me)
    }

    /// The slots of the ring in either direction between two ranks.
    fn slots(&self, a: usize, b: usize) -> usize {
        let chunks_per_round = match self.positions[a].0 == self.positions[b].0 {
            true if a == b => 0,
            true => 1 + self.forwarded[a].max(self.forwarded[b]),
            false => usize::from(self.via(a, b) == b || self.via(b, a) == a),
        };
        chunks_per_round * self.depth
    }

    /// Where the ring from `writer` starts in the window of `reader`.
    fn start(&self, writer: usize, reader: usize) -> usize {
        (0..writer).map(|earlier| self.slots(earlier, reader)).sum()
    }

    /// The rings that join this rank to `peer`.
    pub fn ring(&self, peer: usize) -> Ring {
        let (recv_start, send_start) = (self.start(peer, self.me), self.start(self.me, peer));
        Ring { slots: self.slots(self.me, peer), recv_start, send_start }
    }

    /// The slots of all the rings that lead to the busiest rank.
    pub(crate) fn most_slots(&self) -> usize {
        (0..self.size()).map(|reader| self.start(self.size(), reader)).max().unwrap_or(0)
    }
}

/// The schedule of throughput mode: for each step, the round at each of three stages, if any.
///
/// In each step a rank starts one round, forwards the one before, and finishes the one before
/// that. All that it reads in a step was written in the step before, in the same order, so rings
/// that hold two steps cannot deadlock.
pub fn pipeline(rounds: usize) -> impl Iterator<Item = [Option<usize>; 3]> {
    let at = move |step: usize, stage| step.checked_sub(stage).filter(|&round| round < rounds);
    (0..rounds + 2).map(move |step| [0, 1, 2].map(|stage| at(step, stage)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tree_reaches_each_rank_once_and_enters_each_node_once() {
        for nodes in [&[0, 0, 0, 1][..], &[0, 1, 0, 1, 2, 1], &[0, 0, 0, 1, 1, 1], &[0, 1, 2], &[0]]
        {
            let cluster = Cluster::new(nodes.iter().copied());
            let ranks: Vec<_> =
                (0..nodes.len()).map(|me| Paths::new(&cluster, me, Mode::Throughput)).collect();
            for source in 0..nodes.len() {
                let edges =
                    ranks.iter().flat_map(|at| at.children(source).map(|child| (at.me, child)));
                let edges: Vec<_> = edges.collect();
                assert_eq!(edges.len(), nodes.len() - 1);
                let crossings = edges.iter().filter(|&&(a, b)| nodes[a] != nodes[b]).count();
                assert_eq!(crossings, cluster.nodes().len() - 1);
                for (parent, child) in edges {
                    assert_eq!(ranks[child].parent(source), parent);
                    let (down, up) = (ranks[parent].ring(child), ranks[child].ring(parent));
                    assert!(
                        down.slots > 0
                            && (down.slots, down.send_start) == (up.slots, up.recv_start)
                    );
                }
            }
        }
    }
}
