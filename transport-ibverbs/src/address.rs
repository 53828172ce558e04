//! The wire forms of a pair's address and of a buffer's remote key. Whatever comes from a peer is
//! checked here, before the card is given it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};
use tenon_verbs::{NUMBER_LIMIT, Path, PortAddress, RemoteBuffer, Route};

use crate::flow::RING;

/// The remote key that the engine passes to a peer for `buffer`: at most 25 bytes.
pub(crate) fn encode_remote_key(buffer: RemoteBuffer) -> Vec<u8> {
    postcard::to_stdvec(&buffer).unwrap_or_default()
}

/// Decodes a remote key, and checks that its buffer has `len` bytes at `offset`.
pub(crate) fn decode_remote_key(bytes: &[u8], offset: usize, len: usize) -> Result<RemoteBuffer> {
    let buffer =
        decode(bytes).filter(RemoteBuffer::is_valid).ok_or_else(|| malformed("remote key"))?;
    if offset.checked_add(len).is_none_or(|end| end as u64 > buffer.len) {
        let size = buffer.len;
        let message = format!("cannot put {len} bytes at {offset} in a buffer of {size}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(buffer)
}

/// What a peer needs to connect to one side of a connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    pub port: PortAddress,
    /// The number of the reliable queue pair.
    pub qpn: u32,
    /// The sequence number of its first packet.
    pub psn: u32,
    /// The ring that the peer writes the stream into.
    pub ring: RemoteBuffer,
    /// The number and Q_Key of the datagram queue pair that takes the peer's hello.
    pub handshake: (u32, u32),
}

impl Address {
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        decode(bytes).filter(Self::is_valid).ok_or_else(|| malformed("address"))
    }

    fn is_valid(&self) -> bool {
        [self.qpn, self.psn, self.handshake.0].iter().all(|&number| number < NUMBER_LIMIT)
            && self.port.is_valid()
            && self.ring.len == RING as u64
            && self.ring.is_valid()
    }

    /// The path from this side to `remote`.
    pub(crate) fn path_to(&self, remote: &Self, route: Route) -> Result<Path> {
        self.port.path_to(&remote.port, remote.qpn, remote.psn, route)
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().and_then(|(value, rest)| rest.is_empty().then_some(value))
}

fn malformed(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer's ibverbs {what} is malformed"))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    fn address(ethernet: bool, gid: &str, mtu: u32) -> Address {
        let gid = gid.parse::<Ipv6Addr>().unwrap().octets();
        let ring = RemoteBuffer { address: 4096, len: RING as u64, key: 9 };
        let port = PortAddress { lid: 3, gid, ethernet, global: ethernet, mtu };
        Address { port, qpn: 1, psn: 2, ring, handshake: (4, 5) }
    }

    #[test]
    fn a_malformed_address_is_refused() {
        let good = address(true, "::ffff:10.0.0.1", 3);
        let bytes = good.encode();
        assert_eq!(Address::decode(&bytes).unwrap().encode(), bytes);
        (0..bytes.len()).for_each(|len| drop(Address::decode(&bytes[..len]).unwrap_err()));
        Address::decode(&[&bytes[..], &[0]].concat()).unwrap_err();
        for bad in [
            Address { port: PortAddress { mtu: 0, ..good.port }, ..good },
            Address { handshake: (NUMBER_LIMIT, 0), ..good },
            Address { ring: RemoteBuffer { len: 1, ..good.ring }, ..good },
            Address { ring: RemoteBuffer { address: u64::MAX, ..good.ring }, ..good },
        ] {
            assert_eq!(Address::decode(&bad.encode()).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }

    #[test]
    fn the_longest_remote_key_suits_a_rail_and_bounds_its_puts() {
        let key =
            encode_remote_key(RemoteBuffer { address: 1 << 63, len: (1 << 63) - 1, key: u32::MAX });
        assert!(key.len() <= 30);
        decode_remote_key(&key, (1 << 63) - 2, 1).unwrap();
        decode_remote_key(&key, (1 << 63) - 2, 2).unwrap_err();
        decode_remote_key(&key, usize::MAX, 2).unwrap_err();
    }
}
