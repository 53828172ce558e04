//! Listening and dialling on one IP interface.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::{fmt, io};

use socket2::Socket;

use crate::{Error, ErrorKind, Result};

/// The IP interface that a rank listens on, with at most one address of each family.
///
/// ```
/// use tenon::Result;
/// use tenon::transport::Settings;
///
/// fn dial_myself(settings: &Settings) -> Result<()> {
///     let interface = settings.ip_interface();
///     let listeners = interface.listen()?;
///     let connecting = interface.dial(&[listeners[0].local_addr()?])?;
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Interface {
    name: String,
    addresses: Vec<IpAddr>,
    reason: String,
    ports: Option<RangeInclusive<u16>>,
    /// The store's port, which rank 0 may not have bound yet.
    reserved: Option<u16>,
}

impl Interface {
    /// The interface `name`, with its preferred address and perhaps one of the other family.
    /// [`Settings::ip_interfaces`](crate::Settings::ip_interfaces) has those that the user chose.
    pub fn new(name: &str, preferred: IpAddr, other: Option<IpAddr>, reason: &str) -> Self {
        let addresses = [preferred].into_iter().chain(other).collect();
        Self { name: name.into(), addresses, reason: reason.into(), ports: None, reserved: None }
    }

    /// Listens only on `ports`, or with `None` on any port.
    #[must_use]
    pub fn with_ports(self, ports: Option<RangeInclusive<u16>>) -> Self {
        Self { ports, ..self }
    }

    /// Never listens on the port `reserved`, which is kept for a server that may not have bound it
    /// yet, such as the store.
    #[must_use]
    pub fn without_port(self, reserved: Option<u16>) -> Self {
        Self { reserved, ..self }
    }

    /// Its name, such as `eth0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its addresses, the preferred one first. Never empty.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// Why it was chosen, as a clause that can follow "because".
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Opens one non-blocking listener for each address, within the `ports` setting.
    ///
    /// # Errors
    /// If every allowed port is taken, or no address can be bound.
    pub fn listen(&self) -> Result<Vec<TcpListener>> {
        let mut listeners = Vec::new();
        for &ip in &self.addresses {
            match self.listen_on(ip) {
                Ok(listener) => listeners.push(listener),
                // An IPv6 address is listed, but cannot be bound, until duplicate address detection
                // has finished.
                Err(e) if e.kind() == io::ErrorKind::AddrNotAvailable && !listeners.is_empty() => {
                    tracing::debug!("not listening on {ip}: {e}");
                }
                Err(error) => return Err(self.cannot_listen(ip, error)),
            }
        }
        Ok(listeners)
    }

    fn listen_on(&self, ip: IpAddr) -> io::Result<TcpListener> {
        let taken = io::ErrorKind::AddrInUse;
        let bind = |port| super::bind(SocketAddr::new(ip, port));
        let Some(ports) = self.ports.clone() else {
            let first = bind(0)?;
            let reserved = Some(first.local_addr()?.port()) == self.reserved;
            return if reserved { bind(0) } else { Ok(first) };
        };
        ports
            .filter(|&port| Some(port) != self.reserved)
            .map(bind)
            .find(|outcome| !matches!(outcome, Err(error) if error.kind() == taken))
            .unwrap_or_else(|| Err(taken.into()))
    }

    fn cannot_listen(&self, ip: IpAddr, error: io::Error) -> Error {
        match &self.ports {
            Some(ports) if error.kind() == io::ErrorKind::AddrInUse => {
                let (first, last) = (ports.start(), ports.end());
                let message = format!("no port in {first}-{last} is free on {ip}; widen `ports`");
                Error::new(ErrorKind::Config, message)
            }
            _ => Error::from(error).during(format_args!("listening on {ip} ({})", self.name)),
        }
    }

    /// Starts a non-blocking connect, with `TCP_NODELAY`, to one of a peer's addresses. The socket
    /// becomes writable when the attempt has succeeded or failed.
    ///
    /// # Errors
    /// If the peer has no address of a family that this interface has, or the attempt fails at
    /// once.
    pub fn dial(&self, remote: &[SocketAddr]) -> Result<Socket> {
        let address = self.pick(remote)?;
        super::connect(address)
            .map_err(|e| Error::from(e).during(format_args!("dialling {address}")))
    }

    /// The address that [`dial`](Self::dial) would use.
    ///
    /// # Errors
    /// If the peer has no address of a family that this interface has.
    pub fn pick(&self, remote: &[SocketAddr]) -> Result<SocketAddr> {
        let alike = |own: &IpAddr| remote.iter().find(|peer| peer.is_ipv4() == own.is_ipv4());
        self.addresses.iter().find_map(alike).copied().ok_or_else(|| {
            let message = format!(
                "{self} has no address family in common with the peer at {remote:?}; set \
                 `interface` so that both have IPv4 or both have IPv6"
            );
            Error::new(ErrorKind::Unavailable, message)
        })
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.addresses.iter().map(IpAddr::to_string).collect();
        write!(f, "{} ({})", self.name, addresses.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loopback() -> Interface {
        Interface::new("lo", [127, 0, 0, 1].into(), None, "this is a test")
    }

    #[test]
    fn a_listener_is_bound_to_the_interface_alone_and_can_be_dialled() {
        let listener = loopback().listen().unwrap().remove(0);
        let address = listener.local_addr().unwrap();
        assert!(address.ip().is_loopback());

        let socket = loopback().dial(&[address]).unwrap();
        assert!(socket.tcp_nodelay().unwrap() && socket.nonblocking().unwrap());
        listener.set_nonblocking(false).unwrap();
        assert_eq!(Some(listener.accept().unwrap().1), socket.local_addr().unwrap().as_socket());
    }

    #[test]
    fn a_full_port_range_is_an_error_that_names_the_setting() {
        let holder = loopback().listen().unwrap();
        let port = holder[0].local_addr().unwrap().port();
        let error = loopback().with_ports(Some(port..=port)).listen().unwrap_err();
        assert!(error.to_string().contains("widen `ports`"), "{error}");
    }

    #[test]
    fn listeners_take_distinct_ports_within_the_range_and_spare_the_stores() {
        let interface = loopback().with_ports(Some(21_000..=21_100)).without_port(Some(21_000));
        let listeners = [interface.listen().unwrap(), interface.listen().unwrap()];
        let [first, second] = listeners.each_ref().map(|all| all[0].local_addr().unwrap().port());
        assert!(first != second && [first, second].iter().all(|p| (21_001..=21_100).contains(p)));
    }

    #[test]
    fn a_peer_of_another_family_is_not_dialled() {
        let error = loopback().dial(&["[::1]:1".parse().unwrap()]).unwrap_err();
        assert!(error.to_string().contains("no address family in common"), "{error}");
    }
}
