//! What a benchmark's data crossed, as its report says it.

use std::fmt;

use tenon::{Group, IbgdaMode};
use tenon_collectives::ext::GroupExt;

pub(super) struct Wire {
    /// A list such as `shm,tcp`.
    pub(super) transport: String,
    /// If `ibgda` is among them.
    pub(super) ibgda_mode: Option<IbgdaMode>,
}

impl Wire {
    /// The transports between this rank and `peers`.
    pub(super) fn to(world: &Group, peers: impl Iterator<Item = usize>) -> Self {
        Self::new(world, peers.filter_map(|peer| world.transport(peer)))
    }

    /// The same for kernels that send, which map every peer that they cannot put to.
    pub(super) fn of_kernels(world: &Group, peers: impl Iterator<Item = usize>) -> Self {
        let by_conduit = world.communicator().rma_peers(true);
        let name = |peer| world.transport(peer).filter(|_| by_conduit[peer]).unwrap_or("cuda-ipc");
        Self::new(world, peers.map(name))
    }

    fn new<'a>(world: &Group, names: impl Iterator<Item = &'a str>) -> Self {
        let mut names: Vec<_> = names.collect();
        names.sort_unstable();
        names.dedup();
        let ibgda_mode =
            names.contains(&"ibgda").then(|| world.communicator().settings().ibgda_mode());
        Self { transport: names.join(","), ibgda_mode }
    }
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.transport)?;
        self.ibgda_mode.iter().try_for_each(|mode| write!(f, " (ibgda_mode={mode})"))
    }
}
