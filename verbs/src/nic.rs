//! One port of an opened card, and the errors that explain its failures to a user.

use std::sync::Arc;

use tenon_transport_core::{Error, ErrorKind, Result};

use crate::address::PortAddress;
use crate::objects::{Context, Event, PortAttributes, ProtectionDomain, Route};
use crate::sys::{
    IBV_WC_LOC_PROT_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR, ibv_wc,
};

/// One port of an opened card, with a protection domain for the queue pairs and regions that use
/// it.
#[derive(Debug)]
pub struct Nic {
    name: String,
    domain: Arc<ProtectionDomain>,
    route: Route,
}

impl Nic {
    /// The port of `context` that `route` names, with a new protection domain.
    ///
    /// # Errors
    /// If the card cannot make another protection domain.
    pub fn new(context: &Arc<Context>, route: Route) -> Result<Self> {
        let name = format!("{}:{}", context.name(), route.port);
        Ok(Self { name, domain: ProtectionDomain::new(context)?, route })
    }

    /// The card and port, as the `interface` key names them: `mlx5_0:1`.
    #[inline]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The domain in which to make queue pairs and register memory.
    #[inline]
    pub fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.domain
    }

    /// The port's number, and the GID and quality of service that its packets are sent with.
    #[inline]
    pub fn route(&self) -> Route {
        self.route
    }

    /// The opened card.
    pub fn context(&self) -> &Arc<Context> {
        self.domain.context()
    }

    /// The port's present attributes.
    ///
    /// # Errors
    /// [`ErrorKind::Transport`] if the port is down, or the card does not answer.
    pub fn port(&self) -> Result<PortAttributes> {
        match self.context().port(self.route.port)? {
            port if !port.active => Err(self.port_down()),
            port => Ok(port),
        }
    }

    /// The port's present address, to send to a peer.
    ///
    /// # Errors
    /// [`ErrorKind::Transport`] if the card does not answer, or lacks the route's GID.
    pub fn address(&self) -> Result<PortAddress> {
        let Route { port, gid_index, .. } = self.route;
        let PortAttributes { lid, ethernet, global, mtu, .. } = self.context().port(port)?;
        Ok(PortAddress { lid, gid: self.context().gid(port, gid_index)?, ethernet, global, mtu })
    }

    /// The error with which `event` fails this port's connections. `None` if it concerns another
    /// port.
    pub fn event_error(&self, event: Event) -> Option<Error> {
        match event {
            Event::PortDown(port) => (port == self.route.port).then(|| self.port_down()),
            Event::Fatal => Some(self.error("the card has failed", "see the kernel's log")),
        }
    }

    fn port_down(&self) -> Error {
        self.error("the port is down", "check its cable and its switch, and run `tenon doctor`")
    }

    /// The error for a failed `completion`, with its cause and what to do about it.
    #[cold]
    pub fn completion_error(&self, completion: &ibv_wc) -> Error {
        // The port's own event may come later than the failures that it causes.
        if self.context().port(self.route.port).is_ok_and(|port| !port.active) {
            return self.port_down();
        }
        let remedy = match completion.status {
            IBV_WC_RETRY_EXC_ERR => {
                "the peer has gone or cannot be reached; if it is running, check the network, \
                 `interface` and `gid_index`"
            }
            IBV_WC_REM_ACCESS_ERR => {
                "the peer has dropped that buffer, or never had it; see its log"
            }
            IBV_WC_LOC_PROT_ERR => "keep a buffer registered until its bytes have left",
            IBV_WC_WR_FLUSH_ERR => "the card has stopped the connection; see the peer's error",
            _ => "see the kernel's log on both hosts",
        };
        let ibv_wc { status, vendor_err, .. } = *completion;
        let words = self.context().library().describe_status(status);
        self.error(&format!("{words} (status {status}, vendor code {vendor_err:#x})"), remedy)
    }

    fn error(&self, cause: &str, remedy: &str) -> Error {
        Error::new(ErrorKind::Transport, format!("{}: {cause}; {remedy}", self.name))
    }
}
