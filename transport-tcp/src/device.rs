//! The listeners of one IP interface.

use std::sync::Arc;

use socket2::Socket;
use tenon_transport_core::net::{Interface, Switchboard};
use tenon_transport_core::{Device, DeviceInfo, Pair, PairId, Result, Settings, Sleep};

use crate::pair::TcpPair;

/// TCP on one IP interface.
#[derive(Debug)]
pub struct TcpDevice {
    switchboard: Switchboard,
    home: Arc<Home>,
}

/// Where a device listens.
#[derive(Debug)]
pub(crate) struct Home {
    pub(crate) interface: Interface,
    /// The listeners' addresses, separated by spaces.
    pub(crate) location: String,
}

impl TcpDevice {
    /// Opens a rail on each IP interface that `settings` names, or else on the one that it chose.
    pub fn open(settings: &Settings) -> Result<Vec<Self>> {
        settings.ip_interfaces().iter().cloned().map(Self::listen).collect()
    }

    fn listen(interface: Interface) -> Result<Self> {
        let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
        for listener in interface.listen()? {
            addresses.push(listener.local_addr()?.to_string());
            let listener = Socket::from(listener);
            // Accepted sockets inherit it.
            listener.set_tcp_nodelay(true)?;
            tune(&listener, &interface);
            listeners.push(listener);
        }
        let home = Arc::new(Home { interface, location: addresses.join(" ") });
        Ok(Self { switchboard: Switchboard::new(listeners, true)?, home })
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn tune(_: &Socket, _: &Interface) {}

#[cfg(target_os = "linux")]
pub(crate) fn tune(socket: &Socket, interface: &Interface) {
    tenon_transport_core::net::widen_receive_window(socket);
    // Loopback has no network to protect, and pacing such as BBR's only delays it. So there,
    // sockets use the one congestion control that Linux always allows.
    if interface.addresses().iter().all(|address| address.is_loopback()) {
        let _ = socket.set_tcp_congestion(b"reno");
    }
}

impl Device for TcpDevice {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(format!("tcp on {} ({})", self.home.interface.name(), self.home.location))
            .sends_after_exit()
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        Ok(Box::new(TcpPair::new(self.switchboard.line(id)?, self.home.clone())))
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        self.switchboard.poll(active)
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        sleep.until_readable(&self.switchboard);
        Ok(())
    }
}
