//! The transports that carried a benchmark's data, as its heading and its JSON name them.

use std::fmt;

use tenon::{Group, IbgdaMode};
use tenon_collectives::ext::GroupExt;

pub(super) struct Transports {
    /// A comma list such as `shm,tcp`.
    pub(super) names: String,
    /// The setting of that name, if `ibgda` is among the transports.
    pub(super) ibgda_mode: Option<IbgdaMode>,
}

impl Transports {
    /// The transports between this rank and `peers`.
    pub(super) fn to(world: &Group, peers: impl Iterator<Item = usize>) -> Self {
        Self::new(world, peers.filter_map(|peer| world.transport(peer)))
    }

    /// What GPU kernels use between this rank and `peers`: a transport's RMA channel where there is
    /// one, and otherwise the peer's memory, mapped by IPC. Scripts know that as `cuda-ipc`, whoever
    /// made the GPU.
    pub(super) fn of_kernels(world: &Group, peers: impl Iterator<Item = usize>) -> Self {
        let by_rma = world.communicator().rma_peers(true);
        let name = |peer| world.transport(peer).filter(|_| by_rma[peer]).unwrap_or("cuda-ipc");
        Self::new(world, peers.map(name))
    }

    fn new<'a>(world: &Group, names: impl Iterator<Item = &'a str>) -> Self {
        let mut names: Vec<_> = names.collect();
        names.sort_unstable();
        names.dedup();
        let ibgda_mode =
            names.contains(&"ibgda").then(|| world.communicator().settings().ibgda_mode());
        Self { names: names.join(","), ibgda_mode }
    }
}

impl fmt::Display for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.names)?;
        self.ibgda_mode.iter().try_for_each(|mode| write!(f, " (ibgda_mode={mode})"))
    }
}
