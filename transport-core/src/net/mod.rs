//! What everything that uses IP sockets shares: the chosen interface, and descriptors that a
//! forked child does not keep.

mod choice;
mod connection;
mod fork;
mod interface;
mod switchboard;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Instant;

pub(crate) use choice::own_addresses;
pub(crate) use connection::{Connection, Frame};
pub(crate) use fork::ForkSafe;
#[doc(hidden)]
pub use fork::forks;
pub use interface::Interface;
use socket2::{Domain, Socket, Type};
pub use switchboard::{Line, Switchboard};

pub use crate::auth::nonce;
use crate::interrupt;

/// Every rank may dial at once. The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A non-blocking listener.
pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // A fixed port must be usable again while the last job's connections linger.
    socket.set_reuse_address(address.port() != 0)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Starts a non-blocking connect.
pub(crate) fn connect(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // The local port that this end is given must not keep a store from listening there later.
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Sleeps until a socket is ready, a signal arrives or the deadline passes, or for less.
pub(crate) fn wait(
    poll: &mut mio::Poll,
    events: &mut mio::Events,
    deadline: Option<Instant>,
) -> io::Result<()> {
    interrupt::check().map_err(io::Error::other)?;
    let left = deadline.map(|at| interrupt::bound(at.saturating_duration_since(Instant::now())));
    match poll.poll(events, left) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        outcome => outcome,
    }
}
