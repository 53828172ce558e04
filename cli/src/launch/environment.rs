//! The variables that tell each rank who it is and where to meet the others.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow};
use socket2::{Domain, Socket, Type};

use super::layout::{Layout, Place};

/// Variables that an enclosing job may have set. They are removed, since a rank would prefer them
/// to the ones set here.
const OVERRIDING: [&str; 8] = [
    "TENONRUN_NOTIFY",
    "TENONRUN_RESTARTS",
    "TENON_JOIN",
    "TENON_RANK",
    "TENON_SIZE",
    "TENON_STORE",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_USE_AGENT_STORE",
];

/// What the ranks of one job share. Keep it until they end: it holds their port.
pub(super) struct Environment {
    size: usize,
    port: ReservedPort,
    secret: OsString,
    /// Keeps this job's ranks apart from those of others on any store that they share.
    id: String,
    /// `OMP_NUM_THREADS`, if it is the launcher's to set.
    threads: Option<usize>,
}

impl Environment {
    pub(super) fn new(layout: &Layout) -> Result<Self> {
        let port = ReservedPort::new().context("cannot find a free port for the job's store")?;
        let inherited = env::var_os("TENON_SECRET").filter(|secret| !secret.is_empty());
        let secret = inherited.map_or_else(|| random_text::<32>().map(Into::into), Ok)?;
        let size = layout.size();
        Ok(Self { size, port, secret, id: random_text::<8>()?, threads: threads_of_rank(size) })
    }

    pub(super) fn apply(&self, command: &mut Command, place: Place) {
        for name in OVERRIDING {
            command.env_remove(name);
        }
        command
            .env("RANK", place.rank.to_string())
            .env("WORLD_SIZE", self.size.to_string())
            .env("ROLE_WORLD_SIZE", self.size.to_string())
            .env("LOCAL_RANK", place.local_rank.to_string())
            .env("LOCAL_WORLD_SIZE", place.local_size.to_string())
            .env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string())
            .env("MASTER_PORT", self.port.number.to_string())
            .env("TENONRUN_ID", &self.id)
            .env("TENON_SECRET", &self.secret)
            .envs(self.threads.map(|threads| ("OMP_NUM_THREADS", threads.to_string())))
            .envs(place.simulated_node.map(|node| ("TENON_NODE", format!("node-{node}"))));
    }
}

/// A rank's share of the launcher's CPUs, unless it has them all or the user has chosen. By default
/// OpenMP, and so PyTorch, would start a thread for every CPU in every rank.
fn threads_of_rank(ranks: usize) -> Option<usize> {
    let chosen = env::var_os("OMP_NUM_THREADS").is_some_and(|threads| !threads.is_empty());
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    (ranks > 1 && !chosen).then_some((cpus / ranks).max(1))
}

pub(super) fn random_text<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes)
        .map_err(|error| anyhow!("the system gave no random bytes: {error}"))?;
    Ok(bytes.map(|byte| format!("{byte:02x}")).concat())
}

/// A free port that stays free for rank 0.
///
/// The launcher binds the port and does not listen on it. Linux then never assigns it to a socket
/// that asks for any free port, yet lets rank 0 bind it by number with `SO_REUSEADDR`. Other
/// systems do not allow that, so there it is released, and another process could take it first.
struct ReservedPort {
    number: u16,
    _holder: Option<Socket>,
}

impl ReservedPort {
    fn new() -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        // On every address, since rank 0 may want them all. This socket never listens.
        socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into())?;
        let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { number: address.port(), _holder: cfg!(target_os = "linux").then_some(socket) })
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_reserved_port_is_in_use_except_to_a_listener_that_reuses_addresses() {
        let port = ReservedPort::new().unwrap();
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port.number));

        let other = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        assert_eq!(other.bind(&address.into()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        TcpListener::bind(address).expect("the standard listener sets SO_REUSEADDR");
    }
}
