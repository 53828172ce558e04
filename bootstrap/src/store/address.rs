//! The host and port of a store's server.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::{fmt, io};

use tenon_transport_core::net::Interface;

use crate::net;

const EXPECTED: &str = "expected tcp://host:port, with an IPv6 address in brackets";

/// A host that has not been resolved: its name may come to exist only once rank 0 has started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoreAddress {
    host: String,
    port: u16,
}

impl StoreAddress {
    /// The error says what was expected, and repeats none of the input.
    pub(crate) fn new(host: &str, port: &str) -> Result<Self, String> {
        let host = host.trim();
        let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let is_name = !host.is_empty() && host.chars().all(in_name);
        match (host.parse::<IpAddr>(), port.trim().parse()) {
            (Err(_), _) if !is_name => Err("expected a host name or an IP address".into()),
            (Ok(ip), _) if ip.is_unspecified() => {
                Err("expected an address of rank 0's host that the other ranks can dial".into())
            }
            (_, Ok(port @ 1..)) => Ok(Self { host: host.to_owned(), port }),
            _ => Err("expected a port from 1 to 65535".into()),
        }
    }

    pub(crate) fn from_url(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(EXPECTED)?;
        let (host, port) = rest.trim_end_matches('/').rsplit_once(':').ok_or(EXPECTED)?;
        if !scheme.eq_ignore_ascii_case("tcp") || host.contains(':') && !host.ends_with(']') {
            return Err(EXPECTED.into());
        }
        Self::new(host, port)
    }

    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    pub(super) fn host_and_port(&self) -> (String, u16) {
        (self.host.clone(), self.port)
    }

    /// `host:port`, as in a URL.
    pub(super) fn authority(&self) -> String {
        let Self { host, port } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.resolve().is_ok_and(|all| all.iter().all(|one| one.ip().is_loopback()))
    }

    /// Whether the host is a name that other hosts may know this one by, though here it resolves to
    /// loopback or to nothing. Such a name says which host is meant, but not which of its
    /// addresses.
    pub(crate) fn is_own_name(&self) -> bool {
        let name = self.host.to_ascii_lowercase();
        let means_loopback = name.contains("localhost") || name.contains("loopback");
        if means_loopback || name.parse::<IpAddr>().is_ok() {
            return false;
        }
        match self.look_up() {
            Ok(addresses) => addresses.iter().any(|address| address.ip().is_loopback()),
            Err(_) => name.eq_ignore_ascii_case(&net::host_name()),
        }
    }

    /// Where the store may be, in the order in which to try.
    pub(crate) fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if !self.is_own_name() {
            return self.look_up();
        }
        let own =
            net::assigned_addresses()?.into_iter().map(|own| SocketAddr::new(own.ip, self.port));
        Ok(self.look_up().into_iter().flatten().chain(own).collect())
    }

    /// Where a rank that listens on `interface` binds the store's port, if the store is on its host.
    pub(crate) fn to_bind(&self, interface: &Interface) -> io::Result<Vec<SocketAddr>> {
        if !self.is_own_name() {
            return self.look_up();
        }
        Ok(interface.addresses().iter().map(|&ip| SocketAddr::new(ip, self.port)).collect())
    }

    /// IPv4 comes first, so that every rank tries the same address first.
    fn look_up(&self) -> io::Result<Vec<SocketAddr>> {
        let addresses = (self.host.as_str(), self.port).to_socket_addrs()?.collect();
        Ok(net::ipv4_first(addresses, SocketAddr::is_ipv4))
    }
}

impl From<SocketAddr> for StoreAddress {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for StoreAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tcp://{}", self.authority())
    }
}
