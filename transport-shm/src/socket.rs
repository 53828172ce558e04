//! The Unix socket beside a pair's rings. A message is either one byte, which only wakes the
//! receiver, or a buffer's key together with its descriptor.

use std::ffi::OsStr;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, SockAddr, Socket, Type};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::buffer::Key;

pub(crate) enum Message {
    Wake,
    Buffer(Key, OwnedFd),
    Closed,
}

fn open(name: &[u8]) -> io::Result<(Socket, SockAddr)> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
    Ok((socket, SockAddr::unix(OsStr::from_bytes(&[b"\0", name].concat()))?))
}

/// Listens under an abstract name, which is visible in this network namespace only.
pub(crate) fn listen(name: &[u8]) -> io::Result<Socket> {
    let (socket, address) = open(name)?;
    socket.bind(&address)?;
    socket.listen(i32::MAX)?;
    Ok(socket)
}

pub(crate) fn dial(name: &[u8]) -> io::Result<Socket> {
    let (socket, address) = open(name)?;
    socket.connect(&address)?;
    Ok(socket)
}

pub(crate) fn wake(socket: &Socket) {
    // If the socket is full the peer is awake anyway, and if it is closed a read will say so.
    let _ = net::send(socket, &[0], SendFlags::NOSIGNAL);
}

/// Sends a buffer's key and descriptor. Returns `false` if too many are in flight, so try again
/// later.
pub(crate) fn share(socket: &Socket, key: &Key, descriptor: BorrowedFd<'_>) -> Result<bool> {
    let descriptors = [descriptor];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    match net::sendmsg(socket, &[IoSlice::new(key)], &mut control, SendFlags::NOSIGNAL) {
        Ok(_) => Ok(true),
        Err(Errno::AGAIN | Errno::TOOMANYREFS) => Ok(false),
        Err(error) => Err(io::Error::from(error).into()),
    }
}

pub(crate) fn receive(socket: &Socket) -> Result<Option<Message>> {
    let mut key = Key::default();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received = match net::recvmsg(socket, &mut [IoSliceMut::new(&mut key)], &mut control, flags)
    {
        Ok(received) => received,
        Err(Errno::AGAIN) => return Ok(None),
        // The peer left wake-ups unread. What it sent before closing is still to come.
        Err(Errno::CONNRESET) => return Ok(Some(Message::Wake)),
        Err(error) => return Err(io::Error::from(error).into()),
    };
    if received.flags.contains(ReturnFlags::CTRUNC) {
        let message = "no room for a peer's descriptor; raise the limit with `ulimit -n`";
        return Err(Error::new(ErrorKind::Transport, message));
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok(Some(match descriptor {
        Some(descriptor) => Message::Buffer(key, descriptor),
        None if received.bytes == 0 => Message::Closed,
        None => Message::Wake,
    }))
}
