//! What the program that started this process says about the job.
//!
//! Launchers nest, as when srun starts torchrun, so only the innermost is believed: a rank from
//! one is never paired with a size from another. A variable that is not needed is not read, and so
//! cannot be wrong.

mod mpi;
mod slurm;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use super::keys::{MAX_SIZE, Values};
use super::{Environment, StoreChoice, invalid, printable, values};
use crate::Result;
use crate::store::{StoreAddress, StoreUrl};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Launcher {
    /// Or anything that sets the same variables, as `tenon run` does.
    Torchrun,
    OpenMpi,
    Mpich,
    Srun,
}

impl Launcher {
    const INNERMOST_FIRST: [Self; 4] = [Self::Torchrun, Self::OpenMpi, Self::Mpich, Self::Srun];

    /// Without any, torchrun's variables are read, so that setting only some is reported.
    pub(super) fn detect(env: &Environment) -> Self {
        let present = |launcher: &Self| launcher.started_this_process(env);
        Self::INNERMOST_FIRST.into_iter().find(present).unwrap_or(Self::Torchrun)
    }

    fn started_this_process(self, env: &Environment) -> bool {
        let has = |name| env.get(name).is_some();
        match self {
            Self::Torchrun | Self::OpenMpi => has(self.variables().0),
            // srun sets PMI_RANK too, for the sake of MPI programs.
            Self::Mpich => {
                has("MPI_LOCALNRANKS") || has("PMI_RANK") && !Self::Srun.started_this_process(env)
            }
            // A batch script has a SLURM_PROCID as well, but is no step.
            Self::Srun => has("SLURM_PROCID") && has("SLURM_STEP_NUM_TASKS"),
        }
    }

    /// The variables that hold the rank and the size.
    fn variables(self) -> (&'static str, &'static str) {
        match self {
            Self::Torchrun => ("RANK", "WORLD_SIZE"),
            Self::OpenMpi => ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
            Self::Mpich => ("PMI_RANK", "PMI_SIZE"),
            Self::Srun => ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        }
    }

    /// This process's number among those of the job on its host. It is only a hint, so a bad value
    /// counts as none.
    pub(super) fn local_rank(self, env: &Environment) -> Option<usize> {
        let name = match self {
            Self::Torchrun => "LOCAL_RANK",
            Self::OpenMpi => "OMPI_COMM_WORLD_LOCAL_RANK",
            Self::Mpich => "MPI_LOCALRANKID",
            Self::Srun => "SLURM_LOCALID",
        };
        number(env, name, 0..=MAX_SIZE - 1).ok().flatten()
    }

    /// Fills in the rank and the size, if `values` lacks them.
    pub(super) fn place(self, values: &mut Values, env: &Environment) -> Result<()> {
        let (rank, size) = self.variables();
        if values.rank.is_none() {
            values.rank = number(env, rank, 0..=MAX_SIZE - 1)?;
        }
        if values.size.is_none() {
            values.size = number(env, size, 1..=MAX_SIZE)?;
        }
        // Each process would otherwise go on alone, as a world of one.
        if self != Self::Torchrun && values.size.is_none() {
            return Err(invalid(format!("the launcher did not set {size}; set `rank` and `size`")));
        }
        Ok(())
    }

    /// Where several ranks that were given no store meet.
    pub(super) fn store(
        self,
        values: &mut Values,
        env: &Environment,
    ) -> Result<Option<StoreChoice>> {
        // Ranks that were given another size may be one of several worlds within the launcher's.
        let whole_job = || number(env, self.variables().1, 1..=MAX_SIZE).ok() == Some(values.size);
        let address = match (self, env.get("MASTER_ADDR"), env.get("MASTER_PORT")) {
            (_, Some(host), Some(port)) => master(host, port)?,
            (Self::Srun, host, port) if whole_job() => {
                let step = slurm::Step::of(env)?;
                // Steps that happen on the same port must not take each other's ranks.
                values.job.get_or_insert_with(|| step.to_string());
                let host = host.map_or_else(|| slurm::first_host(env), |host| Ok(host.into()))?;
                let derived = step.port(values.ports.clone()).to_string();
                master(&host, port.unwrap_or(&derived))?
            }
            (_, Some(_), None) => {
                return Err(invalid("MASTER_ADDR is set; set MASTER_PORT to a free port there"));
            }
            (_, None, Some(_)) => {
                return Err(invalid("MASTER_PORT is set; set MASTER_ADDR to rank 0's host"));
            }
            (Self::OpenMpi | Self::Mpich, None, None) if whole_job() => {
                return mpi::folder(self, env).map(|folder| Some(StoreChoice::Scratch(folder)));
            }
            (_, None, None) => return Ok(None),
        };
        choose(StoreUrl::Tcp(address), env).map(Some)
    }
}

/// Works out who serves the store at `url`.
pub(super) fn choose(url: StoreUrl, env: &Environment) -> Result<StoreChoice> {
    Ok(match url {
        StoreUrl::Tcp(address) if agent_serves(&address, env) => StoreChoice::Launcher(address),
        StoreUrl::Tcp(address) => StoreChoice::Hosted(address),
        StoreUrl::File(folder) => StoreChoice::File(folder),
        #[cfg(feature = "redis")]
        StoreUrl::Redis(url) => StoreChoice::Redis(url),
        #[cfg(not(feature = "redis"))]
        StoreUrl::Redis(url) => {
            let message = format!(
                "this build cannot use the store at {url}; enable the cargo feature `redis`, or \
                 use a tcp:// or file:// store"
            );
            return Err(crate::Error::new(crate::ErrorKind::NotBuiltIn, message));
        }
    })
}

/// Whether torchrun's agent already serves the store at `address`, so that rank 0 must not.
fn agent_serves(address: &StoreAddress, env: &Environment) -> bool {
    env.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text.eq_ignore_ascii_case("true"))
        && env.get("MASTER_PORT").is_none_or(|port| port.trim().parse() == Ok(address.port()))
}

fn master(host: &str, port: &str) -> Result<StoreAddress> {
    StoreAddress::new(host, port).map_err(|hint| {
        let (host, port) = (printable(host), printable(port));
        invalid(format!("bad MASTER_ADDR `{host}` or MASTER_PORT `{port}`: {hint}"))
    })
}

fn number(env: &Environment, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
    let parse = |text| {
        values::integer(text, range)
            .map_err(|hint| invalid(format!("bad {name} `{}`: {hint}", printable(text))))
    };
    env.get(name).map(parse).transpose()
}
