//! What one side tells the other: how to connect to it, and how to reach one of its buffers.
//! Whatever comes from a peer is checked here, before the card sees it.

use std::net::Ipv6Addr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::flow::RING;
use crate::sys::{IBV_MTU_256, IBV_MTU_4096};
use crate::verbs::{Context, Endpoint, Path, Region, Route};

/// The numbers of queue pairs and packets have 24 bits.
pub const NUMBERS: u32 = 1 << 24;

/// A buffer, as a peer's writes name it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Target {
    /// Where it starts.
    pub address: u64,
    /// Its size.
    pub len: u64,
    /// Its remote key.
    pub key: u32,
}

impl Target {
    /// The first `len` bytes of `region`.
    pub fn new(region: &Region, len: usize) -> Self {
        Self { address: region.address(), len: len as u64, key: region.remote_key() }
    }

    /// At most 25 bytes.
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// Decodes a remote key, and checks that its buffer has `len` bytes at `offset`.
    pub(crate) fn decode(bytes: &[u8], offset: usize, len: usize) -> Result<Self> {
        let this = decode(bytes).filter(Self::is_valid).ok_or_else(|| malformed("remote key"))?;
        if offset.checked_add(len).is_none_or(|end| end as u64 > this.len) {
            let size = this.len;
            let message = format!("cannot put {len} bytes at {offset} in a buffer of {size}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(this)
    }

    /// Whether its end is an address.
    pub fn is_valid(&self) -> bool {
        self.address.checked_add(self.len).is_some()
    }
}

/// A port, as a peer must know it to find a way there.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Station {
    /// Its address on InfiniBand.
    pub lid: u16,
    /// Its address wherever a LID is not enough.
    pub gid: [u8; 16],
    ethernet: bool,
    /// Whether it needs packets addressed by GID.
    global: bool,
    mtu: u32,
}

impl Station {
    /// The port of `route` as it is now.
    pub fn of(context: &Context, route: Route) -> Result<Self> {
        let (port, gid) = (context.port(route.port)?, context.gid(route.port, route.gid_index)?);
        Ok(Self { lid: port.lid, gid, ethernet: port.ethernet, global: port.global, mtu: port.mtu })
    }

    /// Whether a card may be told of it.
    pub fn is_valid(&self) -> bool {
        (IBV_MTU_256..=IBV_MTU_4096).contains(&self.mtu)
    }

    /// The way from this port to the queue pair `remote` at `other`.
    pub fn path_to(&self, other: &Self, remote: Endpoint, route: Route) -> Result<Path> {
        let (here, there) = (self.network(), other.network());
        if here != there {
            let message = format!(
                "this port is on {here} and the peer's on {there}; choose ports of one kind with \
                 `interface` and `gid_index`"
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        // A LID means something only within a subnet, which the first half of a GID names.
        if !self.ethernet && self.gid[..8] != other.gid[..8] {
            let [here, there] = [self, other].map(|side| Ipv6Addr::from(side.gid));
            let message = format!(
                "this port ({here}) and the peer's ({there}) are on different InfiniBand subnets; \
                 choose ports of one subnet with `interface`"
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(Path {
            route,
            remote,
            global: self.global || other.global,
            mtu: self.mtu.min(other.mtu),
        })
    }

    fn network(&self) -> &'static str {
        match Ipv6Addr::from(self.gid).to_ipv4_mapped() {
            _ if !self.ethernet => "InfiniBand",
            Some(_) => "RoCE over IPv4",
            None => "RoCE over IPv6",
        }
    }
}

/// One side of a connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    pub station: Station,
    /// The number of its queue pair, and of its first packet.
    pub qpn: u32,
    pub psn: u32,
    pub ring: Target,
    /// The queue pair and key of its [`Door`](crate::door::Door).
    pub door: (u32, u32),
}

impl Address {
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        decode(bytes).filter(Self::is_valid).ok_or_else(|| malformed("address"))
    }

    fn is_valid(&self) -> bool {
        [self.qpn, self.psn, self.door.0].iter().all(|&number| number < NUMBERS)
            && self.station.is_valid()
            && self.ring.len == RING as u64
            && self.ring.is_valid()
    }

    /// The way from this side to `remote`.
    pub(crate) fn path_to(&self, remote: &Self, route: Route) -> Result<Path> {
        let Self { station: Station { lid, gid, .. }, qpn, psn, .. } = *remote;
        self.station.path_to(&remote.station, Endpoint { qpn, psn, lid, gid }, route)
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
    use super::*;

    fn address(ethernet: bool, gid: &str, mtu: u32) -> Address {
        let gid = gid.parse::<Ipv6Addr>().unwrap().octets();
        let ring = Target { address: 4096, len: RING as u64, key: 9 };
        let station = Station { lid: 3, gid, ethernet, global: ethernet, mtu };
        Address { station, qpn: 1, psn: 2, ring, door: (4, 5) }
    }

    #[test]
    fn a_malformed_address_is_refused() {
        let good = address(true, "::ffff:10.0.0.1", 3);
        let bytes = good.encode();
        assert_eq!(Address::decode(&bytes).unwrap().encode(), bytes);
        (0..bytes.len()).for_each(|len| drop(Address::decode(&bytes[..len]).unwrap_err()));
        Address::decode(&[&bytes[..], &[0]].concat()).unwrap_err();
        for bad in [
            Address { station: Station { mtu: 0, ..good.station }, ..good },
            Address { door: (NUMBERS, 0), ..good },
            Address { ring: Target { len: 1, ..good.ring }, ..good },
            Address { ring: Target { address: u64::MAX, ..good.ring }, ..good },
        ] {
            assert_eq!(Address::decode(&bad.encode()).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }

    #[test]
    fn a_path_takes_the_smaller_mtu_and_goes_by_gid_if_either_side_must() {
        let path = |there: Address| {
            let here = address(there.station.ethernet, "fe80::1", 5);
            here.path_to(&there, Route::default()).map(|path| (path.global, path.mtu))
        };
        let infiniband = address(false, "fe80::2", 3);
        assert_eq!(path(infiniband).unwrap(), (false, 3));
        let station = Station { global: true, ..infiniband.station };
        assert_eq!(path(Address { station, ..infiniband }).unwrap(), (true, 3));
        assert_eq!(path(address(true, "fec0::2", 3)).unwrap(), (true, 3));
        let error = path(address(false, "fec0::2", 3)).unwrap_err().to_string();
        assert!(error.contains("different InfiniBand subnets"), "{error}");
    }

    #[test]
    fn ports_on_different_kinds_of_network_are_told_so() {
        let (here, there) = (address(false, "fe80::1", 5), address(true, "::ffff:10.0.0.1", 5));
        let error = here.path_to(&there, Route::default()).unwrap_err().to_string();
        assert!(error.contains("on InfiniBand and the peer's on RoCE over IPv4"), "{error}");
    }

    #[test]
    fn the_longest_remote_key_suits_a_rail_and_bounds_its_puts() {
        let key = Target { address: 1 << 63, len: (1 << 63) - 1, key: u32::MAX }.encode();
        assert!(key.len() <= 30);
        Target::decode(&key, (1 << 63) - 2, 1).unwrap();
        Target::decode(&key, (1 << 63) - 2, 2).unwrap_err();
        Target::decode(&key, usize::MAX, 2).unwrap_err();
    }
}
