//! Where the ranks of an mpirun meet, given that it names no address.
//!
//! On one host they share a folder, whose name is the same for all ranks of a job and differs
//! between any two jobs that are running.

use std::path::{Path, PathBuf};
use std::{fs, iter};

use super::{Environment, Launcher, invalid};
use crate::store::file_name;
use crate::{Result, net};

pub(super) fn folder(launcher: Launcher, env: &Environment) -> Result<PathBuf> {
    let (local_size, job, export) = match launcher {
        Launcher::OpenMpi => ("OMPI_COMM_WORLD_LOCAL_SIZE", pmix_job(env), "-x "),
        _ => ("MPI_LOCALNRANKS", hydra_proxy(), "-genv "),
    };
    let no_store = |why| {
        invalid(format!(
            "{why}, so they need a store to meet at; pass mpirun \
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
fn hydra_proxy() -> Option<String> {
    const MAX_DEPTH: usize = 64;
    let ancestors = iter::successors(Process::read("self"), |child| Process::read(&child.parent));
    let proxy = ancestors.take(MAX_DEPTH).find(|process| process.name == "hydra_pmi_proxy")?;
    Some(format!("{} {}", proxy.id, proxy.started))
}

/// Some fields of `/proc/<id>/stat`.
struct Process {
    id: String,
    name: String,
    parent: String,
    started: String,
}

impl Process {
    fn read(id: &str) -> Option<Self> {
        let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (id, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        // Numbered as in proc(5), where the name is the second.
        let field = |number: usize| rest.split(' ').nth(number - 3).map(String::from);
        Some(Self { id: id.into(), name: name.into(), parent: field(4)?, started: field(22)? })
    }
}
