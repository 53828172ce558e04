//! A card's port, and the entry of its GID table to send from.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use tenon_transport_core::{Error, ErrorKind, Result};

use super::card::CARDS;
use super::{FileTree, unavailable};

/// What the kernel leaves free in an Ethernet frame for RoCE's headers and checksum.
const ROCE_HEADERS: u32 = 96;

/// How a port's packets travel. Two ports can talk only if theirs is the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkLayer {
    /// A link layer that needs more than verbs to connect, such as iWARP or EFA.
    Other,
    /// Ethernet, by RoCE.
    Ethernet,
    /// InfiniBand.
    InfiniBand,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Other => "neither InfiniBand nor RoCE",
            Self::Ethernet => "Ethernet",
            Self::InfiniBand => "InfiniBand",
        })
    }
}

/// An entry of a GID table that is in use.
#[derive(Clone, Debug)]
pub struct Gid {
    /// Its index in the table, where used entries need not be adjacent.
    pub index: u8,
    /// The GID, as the IP address that it stands for on RoCE.
    pub address: IpAddr,
    /// Whether it is for RoCE v2, which routers can forward.
    pub roce_v2: bool,
    /// The Linux interface that has the address: the card's own, or a VLAN or bond above it.
    pub interface: Option<String>,
}

impl Gid {
    fn read(port: &FileTree, index: u8) -> Option<Self> {
        let gid: Ipv6Addr = port.text(&format!("gids/{index}"))?.parse().ok()?;
        // An unused entry is zero, but for the subnet's prefix on InfiniBand.
        let unused = gid.is_unspecified() || gid == Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0);
        (!unused).then(|| Self {
            index,
            address: gid.to_canonical(),
            roce_v2: port.text(&format!("gid_attrs/types/{index}")).is_some_and(|t| t == "RoCE v2"),
            interface: port.text(&format!("gid_attrs/ndevs/{index}")),
        })
    }

    /// Whether the address is link-local, and so cannot be routed.
    pub fn is_link_local(&self) -> bool {
        match self.address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}", self.index, self.address)?;
        if let Some(interface) = &self.interface {
            write!(f, ", RoCE v{} on {interface}", if self.roce_v2 { 2 } else { 1 })?;
        }
        f.write_str(")")
    }
}

/// One port of a card. It is shown as `interface` would name it.
#[derive(Clone, Debug)]
pub struct Port {
    /// The card's name.
    pub card: String,
    /// Its number, from 1.
    pub number: u8,
    /// `active`, `down`, `init` or `armed`.
    pub state: String,
    /// How its packets travel.
    pub link_layer: LinkLayer,
    /// Its rate in Gb/s, or 0 if unknown.
    pub rate: f64,
    /// On RoCE, the largest payload of a packet. sysfs does not give it for InfiniBand.
    pub mtu: Option<u32>,
    /// Its address on InfiniBand, once a subnet manager has given it one.
    pub lid: Option<u32>,
    /// The entries of its GID table that this network namespace can see.
    pub gids: Vec<Gid>,
    /// The Linux interfaces directly on it.
    pub interfaces: Vec<String>,
}

impl Port {
    pub(super) fn read(
        tree: &FileTree,
        name: &str,
        number: u8,
        iwarp: bool,
        interfaces: Vec<String>,
    ) -> Self {
        let port = tree.under(&format!("{CARDS}/{name}/ports/{number}"));
        // The file reads "4: ACTIVE".
        let state = port.text("state").and_then(|s| Some(s.split_once(": ")?.1.to_lowercase()));
        let link_layer = match port.text("link_layer").as_deref() {
            Some("InfiniBand") => LinkLayer::InfiniBand,
            Some("Ethernet") if !iwarp => LinkLayer::Ethernet,
            _ => LinkLayer::Other,
        };
        let frame = interfaces.first().filter(|_| link_layer == LinkLayer::Ethernet);
        let frame = frame.and_then(|name| tree.value(&format!("/sys/class/net/{name}/mtu")));
        let fits = |mtu: &u32| Some(mtu + ROCE_HEADERS) <= frame;
        let indices = port.names("gids").into_iter().flat_map(|index| index.parse());
        Self {
            card: name.into(),
            number,
            state: state.unwrap_or_else(|| "unknown".into()),
            link_layer,
            rate: port.value("rate").unwrap_or(0.0),
            mtu: [4096, 2048, 1024, 512, 256].into_iter().find(fits),
            lid: port.hex("lid").filter(|lid| !matches!(lid, 0 | 0xffff)),
            gids: indices.filter_map(|index| Gid::read(&port, index)).collect(),
            interfaces,
        }
    }

    /// The GID to send from: the one at `index` if that is given, and otherwise the best.
    ///
    /// # Errors
    /// If the port cannot carry traffic, or the entry at `index` is unused.
    pub fn gid(&self, index: Option<u8>) -> Result<&Gid> {
        self.gid_among(index, |_| true)
    }

    /// Like [`gid`](Self::gid), but on RoCE it takes the best of those that are `wanted`.
    pub(super) fn gid_among(
        &self,
        index: Option<u8>,
        wanted: impl Fn(&Gid) -> bool,
    ) -> Result<&Gid> {
        self.check()?;
        let infiniband = self.link_layer == LinkLayer::InfiniBand;
        if let Some(index) = index.or(infiniband.then_some(0)) {
            return self
                .gids
                .iter()
                .find(|gid| gid.index == index)
                .ok_or_else(|| self.unused_entry_error(index));
        }
        let candidates = self.gids.iter().filter(|gid| gid.roce_v2 && wanted(gid));
        let best = candidates.min_by_key(|gid| (gid.is_link_local(), gid.address.is_ipv6()));
        best.ok_or_else(|| self.no_gid())
    }

    fn check(&self) -> Result<()> {
        let problem = match (self.link_layer, self.state.as_str(), self.lid) {
            (LinkLayer::Other, ..) => "is neither InfiniBand nor RoCE; use another card, or tcp",
            (LinkLayer::Ethernet, "active", _) | (_, "active", Some(_)) => return Ok(()),
            (LinkLayer::Ethernet, ..) => {
                "is down; check its cable, and bring its interface up with `ip link set`"
            }
            (LinkLayer::InfiniBand, "down", _) => "is down; check its cable and its switch",
            (LinkLayer::InfiniBand, ..) => {
                "has not been given a LID and made active; start a subnet manager, such as opensm"
            }
        };
        Err(unavailable(format!("port {self} {problem}")))
    }

    fn no_gid(&self) -> Error {
        unavailable(format!(
            "port {self} has no RoCE v2 GID to send from; give its interface an IP address, and \
             start a container with `--network host` or move the interface into it"
        ))
    }

    fn unused_entry_error(&self, index: u8) -> Error {
        if self.gids.is_empty() {
            return self.no_gid();
        }
        let gids: Vec<_> = self.gids.iter().map(Gid::to_string).collect();
        let message = format!(
            "port {self} has no GID at index {index}; unset `gid_index`, or choose from {}",
            gids.join(", ")
        );
        Error::new(ErrorKind::Config, message)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.card, self.number)
    }
}
