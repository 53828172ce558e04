//! The listeners of one IP interface.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use socket2::Socket;
use tenon_transport_core::net::{Interface, Listener};
use tenon_transport_core::{Device, DeviceInfo, Pair, PairId, Result, Settings, Sleep};

use crate::pair::TcpPair;

/// TCP on one IP interface.
#[derive(Debug)]
pub struct TcpDevice {
    listener: Listener,
    home: Arc<Home>,
}

/// Where a device listens.
#[derive(Debug)]
pub(crate) struct Home {
    interface: Interface,
    pub(crate) is_loopback: bool,
    /// The listeners' addresses, separated by spaces.
    pub(crate) location: String,
}

impl TcpDevice {
    /// Opens a rail on each IP interface that `settings` names, or else on the one that it chose.
    pub fn open(settings: &Settings) -> Result<Vec<Self>> {
        let open = |interface: &Interface| {
            Self::listen(interface.clone(), interface.addresses().iter().all(IpAddr::is_loopback))
        };
        settings.ip_interfaces().iter().map(open).collect()
    }

    fn listen(interface: Interface, is_loopback: bool) -> Result<Self> {
        let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
        for listener in interface.listen()? {
            addresses.push(listener.local_addr()?.to_string());
            let listener = Socket::from(listener);
            // Accepted sockets inherit it.
            listener.set_tcp_nodelay(true)?;
            tune(&listener, is_loopback);
            listeners.push(listener);
        }
        let home = Arc::new(Home { interface, is_loopback, location: addresses.join(" ") });
        Ok(Self { listener: Listener::new(listeners, true)?, home })
    }
}

impl Home {
    /// Starts a non-blocking connect to one of a peer's listeners.
    pub(crate) fn dial(&self, addresses: &[SocketAddr]) -> Result<Socket> {
        self.interface.dial(addresses).inspect(|socket| tune(socket, self.is_loopback))
    }
}

#[cfg(not(target_os = "linux"))]
fn tune(_: &Socket, _: bool) {}

#[cfg(target_os = "linux")]
fn tune(socket: &Socket, is_loopback: bool) {
    tenon_transport_core::net::widen_receive_window(socket);
    // Loopback has no network to protect, and pacing such as BBR's only delays it. So there,
    // sockets use the one congestion control that Linux always allows.
    if is_loopback {
        let _ = socket.set_tcp_congestion(b"reno");
    }
}

impl Device for TcpDevice {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(format!("tcp on {} ({})", self.home.interface.name(), self.home.location))
            .sends_after_exit()
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        Ok(Box::new(TcpPair::new(self.listener.line(id)?, self.home.clone())))
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        self.listener.poll(active)
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        sleep.until_readable(&self.listener);
        Ok(())
    }
}

/// The conformance suite on pairs of two connections, which loopback does not otherwise get.
#[cfg(test)]
mod as_between_hosts {
    use tenon::testkit::Subject;
    use tenon_transport_core::Registry;

    use super::*;

    fn subject() -> Subject {
        let open = |settings: &Settings| TcpDevice::listen(settings.ip_interface().clone(), false);
        Subject::new(Registry::new().with("tcp", open), "transport=tcp interface=127.0.0.1")
    }

    tenon::conformance!(subject());
}
