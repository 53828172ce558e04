//! The facts about a group that plans are chosen and made from. All members hold the same.

use rustc_hash::FxHashMap;

/// How the ranks of a group are laid out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    nodes: Vec<Vec<usize>>,
    size: usize,
    shares_memory: bool,
    crowded: bool,
}

impl Cluster {
    /// A cluster of one rank for each entry, which gives the number of that rank's node.
    pub fn new(node_of_each_rank: impl IntoIterator<Item = usize>) -> Self {
        let (mut nodes, mut indices, mut size) = (Vec::<Vec<_>>::new(), FxHashMap::default(), 0);
        for node in node_of_each_rank {
            let index = *indices.entry(node).or_insert(nodes.len());
            nodes.resize_with(nodes.len().max(index + 1), Vec::new);
            nodes[index].push(size);
            size += 1;
        }
        Self { nodes, size, shares_memory: false, crowded: false }
    }

    /// Says whether all the ranks can load and store each other's memory.
    #[must_use]
    pub fn sharing_memory(self, shares_memory: bool) -> Self {
        Self { shares_memory, ..self }
    }

    /// Says whether some machine has more ranks than CPUs.
    #[must_use]
    pub fn crowded(self, crowded: bool) -> Self {
        Self { crowded, ..self }
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The ranks of each node, in order.
    pub fn nodes(&self) -> &[Vec<usize>] {
        &self.nodes
    }

    /// Whether all the ranks can load and store each other's memory.
    pub fn shares_memory(&self) -> bool {
        self.shares_memory
    }

    /// Whether some machine is oversubscribed: it has more ranks than CPUs.
    pub(crate) fn is_crowded(&self) -> bool {
        self.crowded
    }

    /// Whether a hierarchy can help: there are several nodes, and one of them has several ranks.
    pub(crate) fn is_layered(&self) -> bool {
        (2..self.size).contains(&self.nodes.len())
    }
}
