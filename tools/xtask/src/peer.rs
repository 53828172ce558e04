//! The programs that Tenon is measured against, and how to get the best out of each.
//!
//! Their drivers are in `tools/xtask/peers`. Each takes sizes as its last arguments, and prints
//! `size microseconds` for each in turn.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::job::{ALL_REDUCE, Gemm, Job, Size, Transport, World};
use crate::results::Timings;
use crate::tenon::Tenon;
use crate::toolbox::Toolbox;
use crate::{machine, process, workspace};

const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Peer {
    /// With each rank pinned to a core, as is its default when there are enough.
    OpenMpi,
    OpenMpiUnpinned,
    Gloo(GlooMode),
    /// With its Gloo back end.
    PyTorch,
    PyTorchOverOpenMpi,
    /// Computing in this type.
    PyTorchIn(&'static str),
    /// Its shared-memory operator for inference.
    DeepSpeed,
    /// No rival but a yardstick: about the fastest that the machine allows.
    BareLoop,
}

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
pub(crate) struct Attempt {
    pub(crate) timings: Timings,
    pub(crate) timed_out: bool,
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
            Self::DeepSpeed => "DeepSpeed".into(),
            Self::BareLoop => "Bare loop".into(),
        }
    }

    /// Gloo's synchronous pairs often give no result for large messages.
    pub(crate) fn can_run(self, size: Size) -> bool {
        !matches!(self, Self::Gloo(GlooMode::Sync | GlooMode::Poll)) || size <= Size(1 << 20)
    }

    /// Runs the peer once. If it fails, that is reported, and is no error.
    pub(crate) fn attempt(
        self,
        job: Job,
        sizes: &[Size],
        toolbox: &Toolbox,
        tenon: &Tenon,
    ) -> Result<Attempt> {
        let store = tempfile::tempdir()?;
        let mut command = self.command(job, toolbox, tenon, store.path())?;
        command.args(sizes.iter().map(Size::as_argument));
        let captured = process::capture(&mut command, TIME_LIMIT)?;
        if let Err(error) = captured.check() {
            eprintln!("{}: {error}", self.name());
        }
        Ok(Attempt { timings: parse(&captured.stdout, sizes), timed_out: captured.timed_out() })
    }

    fn command(self, job: Job, toolbox: &Toolbox, tenon: &Tenon, store: &Path) -> Result<Command> {
        let python = toolbox.program("python");
        let script = |name| workspace::path("tools/xtask/peers").join(name);
        let mut command;
        match (self, job) {
            (Self::OpenMpi | Self::OpenMpiUnpinned, Job::Collective(name, world)) => {
                command = mpirun(world, self == Self::OpenMpi, toolbox);
                command.arg(toolbox.driver("mpi")).arg(name);
            }
            (Self::Gloo(mode), Job::Collective(ALL_REDUCE, world)) => {
                command = tenon.launcher(world.ranks);
                command.arg(toolbox.driver("gloo")).arg(mode.name()).arg(store);
            }
            (Self::PyTorch, Job::Collective(name @ ALL_REDUCE, world)) => {
                command = tenon.launcher(world.ranks);
                command.arg(python).arg(script("pytorch.py")).args(["gloo", name]).arg(store);
            }
            (Self::PyTorch | Self::DeepSpeed, Job::PyTorch(name, world)) => {
                let contender = if self == Self::PyTorch { "gloo" } else { "deepspeed" };
                command = tenon.launcher(world.ranks);
                tenon.pytorch()?.drive(&mut command, name, contender, store);
            }
            (Self::BareLoop, Job::Collective(ALL_REDUCE, world)) => {
                command = Command::new(toolbox.driver("bare_loop"));
                command.arg(world.transport.name());
            }
            (Self::PyTorch | Self::PyTorchOverOpenMpi, Job::Ep(world)) => {
                let mover = if self == Self::PyTorch { "gloo" } else { "mpi" };
                command = mpirun(world, true, toolbox);
                command.arg(python).arg(script("ep.py")).arg(mover).arg(store);
            }
            (Self::PyTorchIn(dtype), Job::GroupedGemm(Gemm { groups, n, k, threads, .. })) => {
                command = Command::new(python);
                command.arg(script("grouped_gemm.py")).arg(dtype);
                command.args([groups, n, k, threads].map(|number| number.to_string()));
            }
            _ => bail!("{} has no driver for {}", self.name(), job.name()),
        }
        command.env("GLOO_SOCKET_IFNAME", "lo");
        Ok(command)
    }
}

fn mpirun(world: World, pinned: bool, toolbox: &Toolbox) -> Command {
    let layers = match world.transport {
        Transport::Shm => "self,sm",
        Transport::Tcp => "self,tcp",
    };
    // A rank that spins while the one it waits for has no CPU wastes a whole time slice.
    let yields = if world.ranks > machine::cpus() { "1" } else { "0" };
    let mut command = Command::new(toolbox.program("mpirun"));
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

/// Matches rows to sizes by their order, since a driver may round a size. Libraries print banners,
/// so other lines are skipped.
pub(crate) fn parse(output: &str, sizes: &[Size]) -> Timings {
    let times = output.lines().filter_map(|line| {
        let (size, time) = line.split_once(' ')?;
        size.parse::<u64>().ok().and(time.parse().ok())
    });
    sizes.iter().copied().zip(times).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banners_are_skipped_and_sizes_never_reached_are_absent() {
        let output = "[Gloo] Rank 0 is connected\n16 0.5\n2 more processes\n1024 1.25\n";
        let timings = parse(output, &[Size(8), Size(1024), Size(65536)]);
        assert_eq!(timings, Timings::from([(Size(8), 0.5), (Size(1024), 1.25)]));
    }
}
