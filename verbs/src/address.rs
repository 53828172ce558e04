//! What two ranks tell each other so that their queue pairs can connect and write.
//!
//! These types are serialised onto the wire. Check one that came from a peer with its `is_valid`
//! before a card is given it.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};
use tenon_transport_core::net::nonce;
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::objects::{Endpoint, MemoryRegion, Path, Route};
use crate::sys::{IBV_MTU_256, IBV_MTU_4096};

/// Queue pair numbers and packet sequence numbers have 24 bits, and so are less than this.
pub const NUMBER_LIMIT: u32 = 1 << 24;

/// A random packet sequence number (PSN) for a new queue pair to start from, so that a late packet
/// of an earlier connection is not taken for one of its own.
///
/// # Errors
/// If the system has no random bytes to give.
pub fn random_psn() -> Result<u32> {
    Ok(u128::from_le_bytes(nonce()?) as u32 % NUMBER_LIMIT)
}

/// Registered memory, as the RDMA writes of a peer name it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RemoteBuffer {
    /// The address of its first byte, in the process that owns it.
    pub address: u64,
    /// Its size in bytes.
    pub len: u64,
    /// The remote key of its region.
    pub key: u32,
}

impl RemoteBuffer {
    /// The first `len` bytes of `region`.
    pub fn new(region: &MemoryRegion, len: usize) -> Self {
        Self { address: region.address(), len: len as u64, key: region.remote_key() }
    }

    /// Whether the buffer ends within the address space, so that no offset into it can overflow.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.address.checked_add(self.len).is_some()
    }
}

/// What a peer must know of a port to send to it. [`Nic::address`](crate::Nic::address) gives it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PortAddress {
    /// The port's address within an InfiniBand subnet.
    pub lid: u16,
    /// The port's global address, which on RoCE is an IP address.
    pub gid: [u8; 16],
    /// Whether the port is on RoCE rather than InfiniBand.
    pub ethernet: bool,
    /// Whether packets to the port must be addressed by GID.
    pub global: bool,
    /// The port's active MTU, as one of `IBV_MTU_*`.
    pub mtu: u32,
}

impl PortAddress {
    /// Whether its fields have values that libibverbs defines.
    pub fn is_valid(&self) -> bool {
        (IBV_MTU_256..=IBV_MTU_4096).contains(&self.mtu)
    }

    /// The path from this port, by `route`, to the queue pair `qpn` on the port `other`. `psn` is
    /// the sequence number of the first packet which that queue pair sends.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`] if the ports are on different kinds of network, or on different
    /// InfiniBand subnets.
    pub fn path_to(&self, other: &Self, qpn: u32, psn: u32, route: Route) -> Result<Path> {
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
            remote: Endpoint { qpn, psn, lid: other.lid, gid: other.gid },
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

#[cfg(test)]
mod tests {
    use super::*;

    fn address(ethernet: bool, gid: &str, mtu: u32) -> PortAddress {
        let gid = gid.parse::<Ipv6Addr>().unwrap().octets();
        PortAddress { lid: 3, gid, ethernet, global: ethernet, mtu }
    }

    #[test]
    fn a_path_takes_the_smaller_mtu_and_goes_by_gid_if_either_side_must() {
        let path = |there: PortAddress| {
            let here = address(there.ethernet, "fe80::1", 5);
            here.path_to(&there, 1, 2, Route::default()).map(|path| (path.global, path.mtu))
        };
        let infiniband = address(false, "fe80::2", 3);
        assert_eq!(path(infiniband).unwrap(), (false, 3));
        assert_eq!(path(PortAddress { global: true, ..infiniband }).unwrap(), (true, 3));
        assert_eq!(path(address(true, "fec0::2", 3)).unwrap(), (true, 3));
        let error = path(address(false, "fec0::2", 3)).unwrap_err().to_string();
        assert!(error.contains("different InfiniBand subnets"), "{error}");
    }

    #[test]
    fn ports_on_different_kinds_of_network_are_told_so() {
        let (here, there) = (address(false, "fe80::1", 5), address(true, "::ffff:10.0.0.1", 5));
        let error = here.path_to(&there, 1, 2, Route::default()).unwrap_err().to_string();
        assert!(error.contains("on InfiniBand and the peer's on RoCE over IPv4"), "{error}");
    }
}
