//! One TCP connection.

use std::io::{self, IoSlice, Read};
use std::net::SocketAddr;
use std::sync::Arc;

use tenon_transport_core::net::Line;
use tenon_transport_core::{Error, ErrorKind, Pair, Result};

use crate::device::{Home, tune};

pub(crate) struct TcpPair {
    line: Line,
    home: Arc<Home>,
}

impl TcpPair {
    pub(crate) fn new(line: Line, home: Arc<Home>) -> Self {
        Self { line, home }
    }
}

impl Pair for TcpPair {
    fn address(&self) -> Vec<u8> {
        self.line.address(self.home.location.as_bytes())
    }

    fn connect(&mut self, remote: &[u8]) -> Result<()> {
        let dial = |location: &[u8]| {
            let location = String::from_utf8_lossy(location);
            let addresses: Result<Vec<SocketAddr>, _> =
                location.split(' ').map(str::parse).collect();
            let unreadable =
                |_| Error::new(ErrorKind::Protocol, "the peer's address is unreadable");
            let interface = &self.home.interface;
            interface
                .dial(&addresses.map_err(unreadable)?)
                .inspect(|socket| tune(socket, interface))
        };
        self.line.connect(remote, dial).map(drop)
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        let Some(socket) = self.line.socket()? else { return Ok(0) };
        moved(socket.send_vectored_with_flags(bytes, libc::MSG_NOSIGNAL))
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        let Some(mut socket) = self.line.socket()? else { return Ok(0) };
        match socket.read(into) {
            Ok(0) if !into.is_empty() => {
                Err(Error::new(ErrorKind::Transport, "the peer closed it"))
            }
            result => moved(result),
        }
    }
}

fn moved(result: io::Result<usize>) -> Result<usize> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        result => Ok(result?),
    }
}
