//! The programs that Tenon is measured against, and how to get the best out of each.
//!
//! A peer is timed by a small program, its *driver*, in `tools/xtask/peers`. A driver takes sizes as
//! its last arguments, and prints `size microseconds` for each in turn. If its library
//! cannot run here, or gives a wrong result, it prints `unusable: ` and the reason instead.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};

use super::job::{ALL_REDUCE, Gemm, Granite, Job, Layer, Size, THREADS, Transport, World};
use super::machine;
use super::peer_programs::PeerPrograms;
use super::pytorch::GraniteSetup;
use super::tenon::Tenon;
use super::timings::{self, Timings};
use crate::{process, workspace};

const TIME_LIMIT: Duration = Duration::from_secs(60);
/// For the experts' arithmetic, which is slow in bf16 on a processor that has to emulate it.
const LONG_TIME_LIMIT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Peer {
    /// Open MPI with each rank pinned to a core, as is its default when there are enough.
    OpenMpi,
    OpenMpiUnpinned,
    Gloo(GlooMode),
    /// PyTorch with its Gloo back end.
    PyTorch,
    PyTorchOverOpenMpi,
    /// PyTorch's matmul, computing in this element type.
    PyTorchIn(&'static str),
    /// AMD's zentorch, computing in this element type.
    Zentorch(&'static str),
    /// transformers, with this `experts_implementation`.
    Transformers(&'static str),
    /// transformers on PyTorch's Gloo back end, with this `ep_implementation`.
    TransformersOverGloo(&'static str),
    /// DeepSpeed's shared-memory allreduce for inference.
    DeepSpeed,
    /// A plain C loop with no library. It is a baseline, about the fastest that the machine allows,
    /// and Tenon is not judged against it.
    BareLoop,
}

/// How Gloo's TCP pairs wait: on their event thread, by blocking, or by busy polling.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GlooMode {
    Default,
    Sync,
    Poll,
}

impl GlooMode {
    fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Sync => "sync",
            Self::Poll => "poll",
        }
    }
}

/// What one run of a peer gave. Sizes that it did not reach are absent.
pub(crate) struct Run {
    pub(crate) timings: Timings,
    pub(crate) timed_out: bool,
    /// See [`timings::unusable`].
    pub(crate) unusable: Option<String>,
}

impl Peer {
    pub(crate) fn name(self) -> String {
        match self {
            Self::OpenMpi => "Open MPI".into(),
            Self::OpenMpiUnpinned => "Open MPI, unpinned".into(),
            Self::Gloo(mode) => format!("Gloo, {}", mode.name()),
            Self::PyTorch => "PyTorch Gloo".into(),
            Self::PyTorchOverOpenMpi => "PyTorch, Open MPI".into(),
            Self::PyTorchIn(dtype) => format!("PyTorch, {dtype}"),
            Self::Zentorch(dtype) => format!("zentorch, {dtype}"),
            Self::Transformers(experts) => format!("transformers, `{experts}`"),
            Self::TransformersOverGloo(mode) => format!("Gloo, `{mode}`"),
            Self::DeepSpeed => "DeepSpeed".into(),
            Self::BareLoop => "Bare loop".into(),
        }
    }

    /// Gloo's synchronous pairs often give no result for large messages.
    pub(crate) fn can_run(self, size: Size) -> bool {
        !matches!(self, Self::Gloo(GlooMode::Sync | GlooMode::Poll)) || size <= Size(1 << 20)
    }

    /// Runs the peer once. A peer's failure is printed but not returned, so that the comparison
    /// goes on with the sizes that it reached.
    pub(crate) fn run(
        self,
        job: Job,
        sizes: &[Size],
        programs: &PeerPrograms,
        tenon: &Tenon,
    ) -> Result<Run> {
        let store = tempfile::tempdir()?;
        let mut command = self.command(job, sizes, programs, tenon, store.path())?;
        command.args(sizes.iter().map(Size::as_argument));
        let limit = match job {
            Job::GroupedGemm(_) | Job::Layer(_) | Job::Granite(_) => LONG_TIME_LIMIT,
            _ => TIME_LIMIT,
        };
        let captured = process::capture(&mut command, limit)?;
        if let Err(error) = captured.check() {
            eprintln!("{}: {error}", self.name());
        }
        Ok(Run {
            timings: timings::parse(&captured.stdout, sizes),
            timed_out: captured.timed_out(),
            unusable: timings::unusable(&captured.stdout).map(String::from),
        })
    }

    fn command(
        self,
        job: Job,
        sizes: &[Size],
        programs: &PeerPrograms,
        tenon: &Tenon,
        store: &Path,
    ) -> Result<Command> {
        let python = programs.program("python");
        let script = |name| workspace::path("tools/xtask/peers").join(name);
        let mut command;
        match (self, job) {
            (Self::OpenMpi | Self::OpenMpiUnpinned, Job::Collective(name, world)) => {
                command = mpirun(world, self == Self::OpenMpi, programs);
                command.arg(programs.driver("mpi")).arg(name);
            }
            (Self::Gloo(mode), Job::Collective(ALL_REDUCE, world)) => {
                command = tenon.launcher(world.ranks);
                command.arg(programs.driver("gloo")).arg(mode.name()).arg(store);
            }
            (Self::PyTorch, Job::Collective(name @ ALL_REDUCE, world)) => {
                command = tenon.launcher(world.ranks);
                command.arg(python).arg(script("pytorch.py")).args(["gloo", name]).arg(store);
            }
            (Self::PyTorch | Self::DeepSpeed, Job::PyTorch(name, world)) => {
                let library = if self == Self::PyTorch { "gloo" } else { "deepspeed" };
                command = tenon.launcher(world.ranks);
                tenon.pytorch()?.add_driver(&mut command, name, library, store);
            }
            (Self::BareLoop, Job::Collective(ALL_REDUCE, world)) => {
                command = Command::new(programs.driver("bare_loop"));
                command.arg(world.transport.name());
            }
            (Self::PyTorch | Self::PyTorchOverOpenMpi, Job::Ep(world)) => {
                let backend = if self == Self::PyTorch { "gloo" } else { "mpi" };
                command = mpirun(world, true, programs);
                command.arg(python).arg(script("ep.py")).arg(backend).arg(store);
            }
            (Self::PyTorchIn(dtype), Job::GroupedGemm(gemm)) => {
                command = Command::new(python);
                command.arg(script("grouped_gemm.py")).arg(dtype).args(gemm_arguments(gemm, sizes));
            }
            (Self::Zentorch(dtype), Job::GroupedGemm(gemm)) => {
                command = programs.zentorch()?.python();
                command.arg(script("grouped_gemm.py")).args(["--zentorch", dtype]);
                command.args(gemm_arguments(gemm, sizes));
            }
            (Self::Zentorch(dtype), Job::Layer(Layer { experts, hidden, inner, top_k })) => {
                command = programs.zentorch()?.python();
                command.arg(script("moe_layer.py")).arg(dtype);
                command.args(
                    [experts, hidden, inner, top_k, THREADS].map(|number| number.to_string()),
                );
            }
            (Self::Transformers(experts), Job::Granite(Granite::Experts)) => {
                command = tenon.launcher(1);
                tenon.pytorch()?.add_granite(
                    &mut command,
                    GraniteSetup { experts, ranks: None },
                    store,
                );
            }
            (Self::TransformersOverGloo(mode), Job::Granite(Granite::Step(world))) => {
                // transformers' default.
                let setup = GraniteSetup { experts: "grouped_mm", ranks: Some(["gloo", mode]) };
                command = tenon.launcher(world.ranks);
                tenon.pytorch()?.add_granite(&mut command, setup, store);
            }
            _ => bail!("{} has no driver for {}", self.name(), job.name()),
        }
        command.env("GLOO_SOCKET_IFNAME", "lo");
        Ok(command)
    }
}

fn gemm_arguments(gemm: Gemm, sizes: &[Size]) -> [String; 4] {
    let groups: Vec<_> = sizes.iter().map(|&size| gemm.groups_at(size).to_string()).collect();
    [groups.join(","), gemm.n.to_string(), gemm.k.to_string(), THREADS.to_string()]
}

fn mpirun(world: World, pinned: bool, programs: &PeerPrograms) -> Command {
    let layers = match world.transport {
        Transport::Shm => "self,sm",
        Transport::Tcp => "self,tcp",
    };
    // A rank that spins while the one it waits for has no CPU wastes a whole time slice.
    let yields = if world.ranks > machine::cpus() { "1" } else { "0" };
    let mut command = Command::new(programs.program("mpirun"));
    command.args(["--allow-run-as-root", "--oversubscribe", "-n", &world.ranks.to_string()]);
    command.args(["--bind-to", if pinned { "core:overload-allowed" } else { "none" }]);
    for (key, value) in [
        ("pml", "ob1"),
        ("btl", layers),
        ("btl_tcp_if_include", "lo"),
        ("mpi_yield_when_idle", yields),
    ] {
        command.args(["--mca", key, value]);
    }
    command
}
