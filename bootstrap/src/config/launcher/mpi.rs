//! The default store under mpirun, which gives its ranks no address to connect to.
//!
//! On one host they share a folder, whose name is the same for all ranks of a job and differs
//! between any two jobs that are running.

use std::fs;
use std::path::{Path, PathBuf};

use tenon_transport_core::Result;

use super::{Environment, Launcher, invalid};
use crate::config::environment::Process;
use crate::net;
use crate::store::file_name;

pub(super) fn folder(launcher: Launcher, env: &Environment) -> Result<PathBuf> {
    let (local_size, job, export) = match launcher {
        Launcher::OpenMpi => ("OMPI_COMM_WORLD_LOCAL_SIZE", pmix_job(env), "-x "),
        _ => {
            let job = hydra_proxy(env).map(|proxy| format!("{} {}", proxy.id, proxy.started));
            ("MPI_LOCALNRANKS", job, "-genv ")
        }
    };
    let no_store = |why| {
        invalid(format!(
            "{why}, so they need a store to find each other; pass mpirun \
             `{export}TENON_STORE=tcp://host:port`, or MASTER_ADDR and MASTER_PORT, with a free \
             port on rank 0's host"
        ))
    };
    if env.get(local_size) != env.get(launcher.variables().1) {
        return Err(no_store("the ranks are not all on this host"));
    }
    let job = job.ok_or_else(|| no_store("nothing tells these ranks from those of another job"))?;
    // Hosts and containers may share a temporary folder, and repeat each other's process ids.
    let container = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    let name = file_name(&format!("{job} {} {}", net::host_name(), container.display()));
    let user = rustix::process::geteuid().as_raw();
    Ok(Path::new(env.get("TMPDIR").unwrap_or("/tmp")).join(format!("tenon-{user}-{name}")))
}

/// Before Open MPI 5 the namespace is a short hash, so the address of its server goes with it.
fn pmix_job(env: &Environment) -> Option<String> {
    let server = env.get("PMIX_SERVER_URI2").unwrap_or_default();
    Some(format!("{} {server}", env.get("PMIX_NAMESPACE")?))
}

/// MPICH puts no name of the job in the environment, but starts all of a host's ranks from one
/// proxy. That need not be the parent: a rank may be wrapped in a script.
fn hydra_proxy(env: &Environment) -> Option<&Process> {
    env.ancestry().iter().find(|process| process.name == "hydra_pmi_proxy")
}

/// The address of mpirun, which the proxy on every host is given, and the job's number there.
pub(super) fn hydra_job(env: &Environment) -> Option<String> {
    let arguments = &hydra_proxy(env)?.arguments;
    let option = |name: &str| arguments.iter().skip_while(|word| *word != name).nth(1);
    Some(format!("{}/{}", option("--control-port")?, option("--pgid").map_or("0", String::as_str)))
}
