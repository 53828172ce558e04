//! What the pairs of one device share and never change, and the words for its failures.

use std::sync::Arc;

use tenon_transport_core::{Error, ErrorKind, Result};

use crate::Counters;
use crate::sys::{
    IBV_WC_LOC_PROT_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR, ibv_wc,
};
use crate::verbs::{Context, Port, ProtectionDomain, Route};

/// One port of an opened card.
#[derive(Debug)]
pub struct Nic {
    /// As the `interface` key would have it: `mlx5_0:1`.
    pub name: String,
    pub(crate) domain: Arc<ProtectionDomain>,
    /// How packets leave it.
    pub route: Route,
    pub(crate) counters: Arc<Counters>,
}

impl Nic {
    pub(crate) fn new(context: &Arc<Context>, route: Route) -> Result<Self> {
        Ok(Self::on(&ProtectionDomain::new(context)?, route))
    }

    /// The port of `route`, for queue pairs of `domain`.
    pub fn on(domain: &Arc<ProtectionDomain>, route: Route) -> Self {
        let name = format!("{}:{}", domain.context().name(), route.port);
        Self { name, domain: domain.clone(), route, counters: Arc::default() }
    }

    pub(crate) fn context(&self) -> &Context {
        self.domain.context()
    }

    /// The port as it is now, provided that it is up.
    pub fn port(&self) -> Result<Port> {
        match self.context().port(self.route.port)? {
            port if !port.active => Err(self.port_down()),
            port => Ok(port),
        }
    }

    pub(crate) fn port_down(&self) -> Error {
        self.error("the port is down", "check its cable and its switch, and run `tenon doctor`")
    }

    pub(crate) fn fatal(&self) -> Error {
        self.error("the card has failed", "see the kernel's log")
    }

    /// Why a request failed, and what to do about it.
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
