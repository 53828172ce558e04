//! What everything that uses IP sockets shares: the chosen interface, and descriptors that a
//! forked child does not keep.

mod choice;
mod connection;
mod fork;
mod interface;
mod poll_thread;
mod switchboard;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

pub(crate) use choice::own_addresses;
pub(crate) use connection::{Connection, Frame};
pub(crate) use fork::ForkSafe;
#[doc(hidden)]
pub use fork::forks;
pub use interface::Interface;
pub(crate) use poll_thread::PollThread;
use socket2::{Domain, Socket, Type};
pub use switchboard::{Line, Switchboard};

pub use crate::auth::nonce;
use crate::{clock, interrupt};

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

/// Makes room in the kernel for all the messages that a peer may send before they are received.
/// They would otherwise wait in the sender's kernel, which discards them if the sender dies with
/// input unread.
///
/// Raising the low-water mark for a moment grows the buffer. Unlike `SO_RCVBUF`, that is not capped
/// by `rmem_max` and leaves autotuning on.
#[cfg(target_os = "linux")]
pub fn widen_receive_window(socket: &Socket) {
    use std::os::fd::AsRawFd;

    for mark in [2 << 20, 1 as libc::c_int] {
        let (value, len) = ((&raw const mark).cast(), size_of_val(&mark) as libc::socklen_t);
        // SAFETY: the option takes an integer, which `value` and `len` describe.
        unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len)
        };
    }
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
