//! Sockets for start-up and control traffic, and waiting on them.

mod connection;
mod poll_thread;

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

pub(crate) use connection::{Connection, Frame};
pub(crate) use poll_thread::PollThread;

use crate::{clock, interrupt};

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// One address of one of this host's interfaces.
pub(crate) struct Assigned {
    pub name: String,
    pub ip: IpAddr,
    pub up: bool,
}

/// Every address at which this host may be listening. IPv4 addresses come first.
pub(crate) fn assigned_addresses() -> io::Result<Vec<Assigned>> {
    let mut assigned: Vec<_> = if_addrs::get_if_addrs()?
        .into_iter()
        .map(|entry| Assigned { ip: entry.ip(), up: entry.is_oper_up(), name: entry.name })
        // A link-local address means nothing without a scope, which differs between hosts.
        .filter(|entry| !matches!(entry.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
        .collect();
    assigned.sort_by_key(|entry| entry.ip.is_ipv6());
    Ok(assigned)
}

/// Sleeps until a socket is ready, a signal arrives or the [`clock`] passes the deadline, or for
/// less.
pub(crate) fn wait(
    poll: &mut mio::Poll,
    events: &mut mio::Events,
    deadline: Option<Instant>,
) -> io::Result<()> {
    interrupt::check().map_err(io::Error::other)?;
    let Some(deadline) = deadline else { return wait_for(poll, events, None) };
    let left = deadline.saturating_duration_since(clock::now());
    clock::sleep(left, |span| wait_for(poll, events, Some(span)))
}

/// Sleeps until a socket is ready, a signal arrives or `limit` has passed.
pub(crate) fn wait_for(
    poll: &mut mio::Poll,
    events: &mut mio::Events,
    limit: Option<Duration>,
) -> io::Result<()> {
    match poll.poll(events, limit) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        outcome => outcome,
    }
}
