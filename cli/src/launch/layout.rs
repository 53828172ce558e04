//! How many ranks there are, and which node each pretends to be on.

use std::num::NonZeroU16;
use std::str::FromStr;

use anyhow::{Result, ensure};

/// The value of `--simulate-nodes` or `--nodes`.
#[derive(Clone, Debug)]
pub(crate) enum Nodes {
    /// This many nodes, as equal in size as they can be.
    Count(NonZeroU16),
    /// The number of ranks on each node.
    Sizes(Vec<NonZeroU16>),
}

impl FromStr for Nodes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split('+').map(str::parse).collect::<Result<Vec<_>, _>>().map_err(
            |_| "give a number of nodes such as 2, or their sizes such as 3+1; none may be 0",
        )?;
        Ok(if let [count] = numbers[..] { Self::Count(count) } else { Self::Sizes(numbers) })
    }
}

/// One or more ranks, in contiguous blocks that each stand for a node.
#[derive(Debug)]
pub(crate) struct Layout {
    /// The number of ranks on each node.
    blocks: Vec<usize>,
    /// Whether the user asked for nodes. If not, ranks keep the identity of the real host.
    simulated: bool,
}

/// One rank's position in a [`Layout`]: in the job, and on its node.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) rank: usize,
    pub(super) local_rank: usize,
    pub(super) local_size: usize,
    pub(super) simulated_node: Option<usize>,
}

impl Layout {
    pub(crate) fn new(ranks: u16, nodes: Option<Nodes>) -> Result<Self> {
        ensure!(ranks > 0, "-n is 0, but a job needs at least one rank");
        let ranks = usize::from(ranks);
        let blocks = match &nodes {
            None => vec![ranks],
            Some(Nodes::Count(count)) => {
                let count = usize::from(count.get());
                ensure!(
                    count <= ranks,
                    "there are {count} nodes but -n is {ranks}; every node needs a rank"
                );
                (0..count).map(|node| ranks / count + usize::from(node < ranks % count)).collect()
            }
            Some(Nodes::Sizes(sizes)) => sizes.iter().map(|size| size.get().into()).collect(),
        };
        let layout = Self { blocks, simulated: nodes.is_some() };
        let total = layout.size();
        ensure!(total == ranks, "the list of nodes adds up to {total} ranks, but -n is {ranks}");
        Ok(layout)
    }

    pub(super) fn size(&self) -> usize {
        self.blocks.iter().sum()
    }

    pub(crate) fn node_of_each_rank(&self) -> impl Iterator<Item = usize> {
        self.places().map(|place| place.simulated_node.unwrap_or(0))
    }

    /// Every rank's place, in order of rank.
    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        let nodes = self.blocks.iter().enumerate();
        let ranks = nodes.flat_map(|(node, &size)| (0..size).map(move |local| (node, local, size)));
        ranks.enumerate().map(|(rank, (node, local_rank, local_size))| Place {
            rank,
            local_rank,
            local_size,
            simulated_node: self.simulated.then_some(node),
        })
    }
}
