//! What Tenon and its peers are asked to do, and at which sizes.

pub(crate) const ALL_REDUCE: &str = "all-reduce";
pub(crate) const DDP: &str = "ddp";
/// `dist.all_reduce`, beside a back end that does nothing.
pub(crate) const OVERHEAD: &str = "overhead";
/// An all-reduce of a PyTorch tensor that bypasses `torch.distributed`.
pub(crate) const TENSOR_ALL_REDUCE: &str = "tensor-all-reduce";

/// One piece of work that is timed.
#[derive(Clone, Copy)]
pub(crate) enum Job {
    /// A collective, named as `tenon bench` and the MPI driver both spell it.
    Collective(&'static str, World),
    /// Dispatch and then combine, in the default shape of `tenon bench ep`.
    Ep(World),
    GroupedGemm(Gemm),
    /// A job on PyPI's PyTorch, which Tenon runs through its Python package.
    PyTorch(&'static str, World),
}

impl Job {
    pub(crate) fn name(self) -> String {
        match self {
            Self::Collective(name, world) => format!("{name}-{}", world.name()),
            Self::Ep(world) => format!("ep-{}", world.name()),
            Self::GroupedGemm(gemm) => format!("grouped-gemm-{}", gemm.model),
            Self::PyTorch(name, world) => format!("pytorch-{name}-{}", world.name()),
        }
    }

    pub(crate) fn world(self) -> Option<World> {
        match self {
            Self::Collective(_, world) | Self::Ep(world) | Self::PyTorch(_, world) => Some(world),
            Self::GroupedGemm(_) => None,
        }
    }

    /// Whether `tools/xtask/peers/bare_loop.c` can do this job, to give a baseline.
    pub(crate) fn has_bare_loop(self) -> bool {
        matches!(self, Self::Collective(ALL_REDUCE, World { ranks: 2, .. }))
    }

    /// The field of `tenon bench --json` that says how Tenon chose to do the job at each size.
    pub(crate) fn choice(self) -> &'static str {
        match self {
            Self::Collective(..) => "algorithm",
            Self::Ep(_) => "mode",
            Self::GroupedGemm(_) => "kernel",
            Self::PyTorch(..) => "transport",
        }
    }

    /// A size with its unit.
    pub(crate) fn show(self, Size(size): Size) -> String {
        let plural = if size == 1 { "" } else { "s" };
        match self {
            Self::Collective(..) | Self::PyTorch(ALL_REDUCE | OVERHEAD | TENSOR_ALL_REDUCE, _) => {
                let units = [("MiB", 1 << 20), ("KiB", 1 << 10)];
                let (unit, scale) =
                    units.into_iter().find(|unit| size >= unit.1).unwrap_or(("B", 1));
                format!("{} {unit}", size as f64 / scale as f64)
            }
            Self::Ep(_) => format!("{} token{plural}", super::page::with_commas(size)),
            Self::GroupedGemm(_) | Self::PyTorch(..) => format!("{size} row{plural}"),
        }
    }
}

/// Ranks on one host.
#[derive(Clone, Copy)]
pub(crate) struct World {
    pub(crate) transport: Transport,
    pub(crate) ranks: usize,
}

impl World {
    fn name(self) -> String {
        format!("{}-{}", self.transport.name(), self.ranks)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Shm,
    Tcp,
}

impl Transport {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        }
    }

    pub(crate) const fn between(self, ranks: usize) -> World {
        World { transport: self, ranks }
    }
}

/// One rank's share of a model's experts, each `n` × `k`.
#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    pub(crate) model: &'static str,
    pub(crate) groups: usize,
    pub(crate) n: usize,
    pub(crate) k: usize,
    pub(crate) threads: usize,
}

/// How large a job is. The unit depends on the job: bytes in a rank's largest buffer, tokens on a
/// rank, or rows in a group or a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Size(pub(crate) u64);

impl Size {
    pub(crate) fn as_argument(&self) -> String {
        self.0.to_string()
    }
}
