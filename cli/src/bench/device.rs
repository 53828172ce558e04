//! Where a benchmark's data lies.

use tenon::gpu::Gpu;
use tenon::{Group, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Device {
    /// The host's memory
    Cpu,
    /// A GPU's memory. The ranks of a node take its GPUs in turn
    Cuda,
}

impl Device {
    /// This rank's GPU, if it is to use one.
    pub(super) fn open(self, world: &Group) -> Result<Option<Gpu>> {
        if self == Self::Cpu {
            return Ok(None);
        }
        let node = world.node(world.rank());
        let neighbours_before = (0..world.rank()).filter(|&rank| world.node(rank) == node).count();
        Gpu::open(neighbours_before % Gpu::count()?.max(1)).map(Some)
    }
}
