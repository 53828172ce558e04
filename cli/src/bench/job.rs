//! The ranks of a benchmark: the arguments that every kind shares, and starting or joining them.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use tenon::{Config, Group};

use super::device::Device;
use crate::launch::{Job, Layout, Nodes};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// Start this many ranks on this host
    #[arg(short = 'n', long, value_name = "N")]
    ranks: Option<u16>,

    /// Pretend that the ranks are on K nodes, or on nodes of given sizes such as 3+1
    #[arg(long, value_name = "K", requires = "ranks")]
    simulate_nodes: Option<Nodes>,

    /// The transport, or a list of them such as shm,tcp
    #[arg(long)]
    transport: Option<String>,

    /// The network interface, by name or address
    #[arg(long)]
    interface: Option<String>,

    /// Who posts the puts on ibgda: proxy or direct
    #[arg(long, value_name = "MODE")]
    ibgda_mode: Option<String>,

    /// The longest that any call waits, such as 30s
    #[arg(long)]
    timeout: Option<String>,

    /// Leave the ranks that -n starts to the scheduler, instead of pinning each to a CPU
    #[arg(long, requires = "ranks")]
    no_pin: bool,

    /// Where the data lies
    #[arg(long, default_value = "cpu")]
    pub(super) device: Device,

    /// Print one JSON object for each result instead of a table
    #[arg(long)]
    pub(super) json: bool,

    /// This is one of the ranks that -n started.
    #[arg(long, hide = true)]
    launched: bool,
}

impl Args {
    /// Runs `bench` on every rank, with these arguments added to `config`. With -n that is in
    /// copies of this process, which get the same command line.
    pub(super) fn run(
        &self,
        config: Config,
        bench: impl FnOnce(Group) -> Result<()>,
    ) -> Result<ExitCode> {
        let config = self.settings(config)?;
        if let Some(ranks) = self.ranks.filter(|_| !self.launched) {
            // A world of one finds a misspelt setting once, rather than once for each rank.
            tenon::connect(config.rank(0).size(1))?;
            let mut arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
            let flags = arguments.iter().take_while(|&argument| argument != "--").count();
            arguments.insert(flags, "--launched".into());
            let layout = Layout::new(ranks, self.simulate_nodes.clone())?;
            return Job::of_this_program(layout, arguments)?.run();
        }
        let world = tenon::connect(config)?;
        if self.launched && !self.no_pin {
            pin(world.rank(), world.size());
        }
        bench(world).map(|()| ExitCode::SUCCESS)
    }

    fn settings(&self, config: Config) -> tenon::Result<Config> {
        let Self { transport, interface, ibgda_mode, timeout, .. } = self;
        [
            ("transport", transport),
            ("interface", interface),
            ("ibgda_mode", ibgda_mode),
            ("timeout", timeout),
        ]
        .into_iter()
        .filter_map(|(key, value)| Some((key, value.as_ref()?)))
        .try_fold(config, |config, (key, value)| config.set(key, value))
    }
}

/// Pins the calling thread to one CPU, as mpirun pins its ranks. Ranks that outnumber the CPUs
/// share them evenly.
pub(super) fn pin(rank: usize, ranks: usize) {
    #[cfg(target_os = "linux")]
    if let Ok(allowed) = rustix::thread::sched_getaffinity(None) {
        let cpus: Vec<_> =
            (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        let mut own = rustix::thread::CpuSet::new();
        own.set(cpus[rank * cpus.len().min(ranks) / ranks]);
        // Unpinned, the figures are only noisier.
        let _ = rustix::thread::sched_setaffinity(None, &own);
    }
}
