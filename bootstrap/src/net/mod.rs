//! Sockets for start-up and control traffic, and waiting on them.

mod connection;
mod poll_thread;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub(crate) use connection::{Connection, Frame};
pub(crate) use poll_thread::PollThread;
use serde::Serialize;
use tenon_transport_core::net::nonce;

use crate::{clock, interrupt};

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A random number that stands for this process. Process ids repeat between containers.
pub(crate) fn this_process() -> u64 {
    static NUMBER: AtomicU64 = AtomicU64::new(0);
    let drawn = nonce().map_or(1, |nonce| u128::from_le_bytes(nonce) as u64 | 1);
    let first = NUMBER.compare_exchange(0, drawn, Ordering::Relaxed, Ordering::Relaxed);
    // A forked child inherits the number, and must not pass for its parent or a sibling.
    first.err().unwrap_or(drawn) ^ u64::from(std::process::id())
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("derived records have known lengths")
}

/// One address of one of this host's interfaces.
pub(crate) struct Assigned {
    pub name: String,
    pub ip: IpAddr,
    pub up: bool,
}

/// Every address at which this host may be listening. IPv4 addresses come first.
pub(crate) fn assigned_addresses() -> io::Result<Vec<Assigned>> {
    let assigned: Vec<_> = if_addrs::get_if_addrs()?
        .into_iter()
        .map(|entry| Assigned { ip: entry.ip(), up: entry.is_oper_up(), name: entry.name })
        // A link-local address means nothing without a scope, which differs between hosts.
        .filter(|entry| !matches!(entry.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
        .collect();
    Ok(ipv4_first(assigned, |entry| entry.ip.is_ipv4()))
}

/// Moves the items with an IPv4 address to the front, and otherwise keeps their order.
pub(crate) fn ipv4_first<T>(items: Vec<T>, is_ipv4: fn(&T) -> bool) -> Vec<T> {
    let (mut first, mut rest): (Vec<_>, Vec<_>) = items.into_iter().partition(is_ipv4);
    first.append(&mut rest);
    first
}

/// A UDP socket that is connected to `remote`. Connecting it sends nothing.
pub(crate) fn udp_socket_to(remote: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(remote)?;
    Ok(socket)
}

/// Sleeps until a socket is ready, a signal arrives or the [`clock`] passes `deadline`. It may
/// return earlier, and fails if this thread has been interrupted.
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
