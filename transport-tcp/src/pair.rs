//! A pair's TCP connections: one for each direction, or a single one on loopback.
//!
//! When a process ends, its kernel goes on sending what it had written. But it resets the
//! connection, and discards the rest, if any input is unread or arrives later. A connection that
//! carries one direction never has input at its sending end, so a dead rank's last messages arrive
//! however slow the link is. The price is that acknowledgements need packets of their own. Loopback
//! passes bytes on as they are written, so there both directions share a connection.

use std::io::{self, IoSlice, Read};
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use tenon_transport_core::net::Line;
use tenon_transport_core::{Error, ErrorKind, Pair, Result};

use crate::device::Home;

pub(crate) struct TcpPair {
    /// The token of each line, whether this side is on loopback, and its listeners' addresses.
    address: Vec<u8>,
    incoming: Line,
    /// `None` if `incoming` carries both directions.
    outgoing: Option<Line>,
    home: Arc<Home>,
}

impl TcpPair {
    pub(crate) fn new([first, second]: [Line; 2], home: Arc<Home>) -> Self {
        let location = [&[u8::from(home.is_loopback)], home.location.as_bytes()].concat();
        let address = first.address(&second.address(&location));
        Self { address, incoming: first, outgoing: Some(second), home }
    }
}

impl Pair for TcpPair {
    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn connect(&mut self, first: &[u8]) -> Result<()> {
        let second = Line::location(first)?;
        let (is_loopback, addresses) = parse(Line::location(second)?)
            .ok_or_else(|| Error::new(ErrorKind::Protocol, "the peer's address is unreadable"))?;
        let dial = |_: &[u8]| self.home.dial(&addresses);
        self.incoming.connect(first, dial)?;
        self.outgoing.take_if(|_| is_loopback || self.home.is_loopback);
        if let Some(outgoing) = &mut self.outgoing {
            outgoing.connect(second, dial)?;
            // The two sides' first lines are one connection, which exactly one of them sends on.
            if self.address.as_slice() < first {
                mem::swap(&mut self.incoming, outgoing);
            }
        }
        Ok(())
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        let line = self.outgoing.as_mut().unwrap_or(&mut self.incoming);
        let Some(socket) = line.socket()? else { return Ok(0) };
        moved(socket.send_vectored_with_flags(bytes, libc::MSG_NOSIGNAL))
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        let Some(mut socket) = self.incoming.socket()? else { return Ok(0) };
        match socket.read(into) {
            Ok(0) if !into.is_empty() => {
                Err(Error::new(ErrorKind::Transport, "the peer closed it"))
            }
            result => moved(result),
        }
    }

    fn check_sending(&mut self) -> Result<()> {
        let Some(outgoing) = &mut self.outgoing else { return Ok(()) };
        let Some(socket) = outgoing.socket()? else { return Ok(()) };
        socket.take_error()?.map_or(Ok(()), |error| Err(error.into()))
    }
}

fn parse(location: &[u8]) -> Option<(bool, Vec<SocketAddr>)> {
    let (&is_loopback, addresses) = location.split_first()?;
    let addresses = str::from_utf8(addresses).ok()?.split(' ').map(|text| text.parse().ok());
    Some((is_loopback != 0, addresses.collect::<Option<_>>()?))
}

fn moved(result: io::Result<usize>) -> Result<usize> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        result => Ok(result?),
    }
}
