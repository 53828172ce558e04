//! What Tenon and its peers are asked to do, and at which sizes.

use std::fmt;

pub(crate) const ALL_REDUCE: &str = "all-reduce";
pub(crate) const DDP: &str = "ddp";
/// `dist.all_reduce`, beside a back end that does nothing.
pub(crate) const OVERHEAD: &str = "overhead";
/// An all-reduce of a PyTorch tensor that bypasses `torch.distributed`.
pub(crate) const TENSOR_ALL_REDUCE: &str = "tensor-all-reduce";

/// Of the jobs that run in one process.
pub(crate) const THREADS: usize = 2;

/// The form in which Tenon is given experts' weights.
#[derive(Clone, Copy)]
pub(crate) enum Weights {
    /// bf16, as a checkpoint has them.
    Plain,
    /// The same, packed beforehand as zentorch's are.
    Packed,
    Quantised(&'static str),
}

impl Weights {
    /// What asks `tenon bench`, or Granite's driver, for them.
    pub(crate) fn flag(self) -> Option<String> {
        match self {
            Self::Plain => None,
            Self::Packed => Some("--packed".into()),
            Self::Quantised(format) => Some(format!("--format={format}")),
        }
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain => "bf16",
            Self::Packed => "packed bf16",
            Self::Quantised(format) => format,
        })
    }
}

/// One piece of work that is timed.
#[derive(Clone, Copy)]
pub(crate) enum Job {
    /// A collective, named as `tenon bench` and the MPI driver both spell it.
    Collective(&'static str, World),
    /// Dispatch and then combine, in the default shape of `tenon bench ep`.
    Ep(World),
    GroupedGemm(Gemm),
    /// The fused expert layer, in one process.
    Layer(Layer),
    /// A forward pass of a real model under transformers, on PyPI's PyTorch.
    Granite(Granite),
    /// A job on PyPI's PyTorch, which Tenon runs through its Python package.
    PyTorch(&'static str, World),
}

impl Job {
    pub(crate) fn name(self) -> String {
        match self {
            Self::Collective(name, world) => format!("{name}-{}", world.name()),
            Self::Ep(world) => format!("ep-{}", world.name()),
            Self::GroupedGemm(gemm) => format!("grouped-gemm-{}", gemm.name),
            Self::Layer(_) => "moe-layer".into(),
            Self::Granite(Granite::Experts) => "granite-experts".into(),
            Self::Granite(Granite::Step(world)) => format!("granite-step-{}", world.name()),
            Self::PyTorch(name, world) => format!("pytorch-{name}-{}", world.name()),
        }
    }

    pub(crate) fn world(self) -> Option<World> {
        match self {
            Self::Collective(_, world)
            | Self::Ep(world)
            | Self::PyTorch(_, world)
            | Self::Granite(Granite::Step(world)) => Some(world),
            Self::GroupedGemm(_) | Self::Layer(_) | Self::Granite(Granite::Experts) => None,
        }
    }

    /// Whether Tenon does this job through its Python package.
    pub(crate) fn is_in_python(self) -> bool {
        matches!(self, Self::PyTorch(..) | Self::Granite(_))
    }

    /// A round of the layer or of Granite takes a minute or so on a processor without bf16 arithmetic.
    pub(crate) fn most_rounds(self) -> usize {
        if matches!(self, Self::Layer(_) | Self::Granite(_)) { 3 } else { usize::MAX }
    }

    /// The job as a sweep does it, with nothing but the size changing from one size to the next.
    pub(crate) fn for_sweep(self) -> Self {
        match self {
            Self::GroupedGemm(gemm) => Self::GroupedGemm(Gemm { most_rows: usize::MAX, ..gemm }),
            other => other,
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
            Self::GroupedGemm(_) | Self::Layer(_) => "kernel",
            Self::Granite(_) => "implementation",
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
            Self::Ep(_) | Self::Layer(_) | Self::Granite(_) => {
                format!("{} token{plural}", super::page::with_commas(size))
            }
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
    pub(crate) name: &'static str,
    pub(crate) groups: usize,
    pub(crate) n: usize,
    pub(crate) k: usize,
    /// Of all groups together. Many rows are bound by arithmetic, where more groups would only make
    /// a run longer.
    pub(crate) most_rows: usize,
}

impl Gemm {
    /// How many groups every contender multiplies, when each group has `rows`.
    pub(crate) fn groups_at(self, Size(rows): Size) -> usize {
        (self.most_rows / rows as usize).max(THREADS).min(self.groups)
    }
}

/// SiLU-gated experts, of which each token picks `top_k`.
#[derive(Clone, Copy)]
pub(crate) struct Layer {
    pub(crate) experts: usize,
    pub(crate) hidden: usize,
    pub(crate) inner: usize,
    pub(crate) top_k: usize,
}

/// What is timed of Granite's forward pass.
#[derive(Clone, Copy)]
pub(crate) enum Granite {
    /// Its expert blocks, in one process.
    Experts,
    /// All of it, with the experts spread over the ranks.
    Step(World),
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
