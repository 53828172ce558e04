//! Builder methods for the keys that the built-in RDMA transports declare.

use std::fmt;

use super::{Config, JobSettings};

/// The keys that this file sets. A build without those transports accepts and ignores them, so that
/// one string of settings serves every build.
pub(super) const KEYS: [&str; 5] =
    ["gid_index", "traffic_class", "service_level", "ibgda_mode", "ibgda_queues"];

impl Config {
    /// The entry of an RDMA port's GID table to send from.
    pub fn gid_index(self, index: u8) -> Self {
        self.with("gid_index", index)
    }

    /// The traffic class of RDMA packets: on RoCE, four times the DSCP.
    pub fn traffic_class(self, class: u8) -> Self {
        self.with("traffic_class", class)
    }

    /// The service level of RDMA packets, from 0 to 15.
    pub fn service_level(self, level: u8) -> Self {
        self.with("service_level", level)
    }

    /// Who posts the puts of kernels on the `ibgda` transport.
    pub fn ibgda_mode(self, mode: IbgdaMode) -> Self {
        self.with("ibgda_mode", mode)
    }

    /// The queue pairs that each window or channel has to each peer on `ibgda`, from 1 to 16.
    pub fn ibgda_queues(self, count: usize) -> Self {
        self.with("ibgda_queues", count)
    }
}

impl JobSettings {
    /// The mode that the ranks have agreed on, for reports.
    pub fn ibgda_mode(&self) -> IbgdaMode {
        let is_direct = self.shared().contains(&("ibgda_mode", IbgdaMode::Direct.to_string()));
        if is_direct { IbgdaMode::Direct } else { IbgdaMode::Proxy }
    }
}

/// Who posts the puts of kernels on the `ibgda` transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IbgdaMode {
    /// A thread does, on any card.
    Proxy,
    /// The kernels do. This is experimental, and has not run on hardware.
    Direct,
}

impl fmt::Display for IbgdaMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Proxy => "proxy",
            Self::Direct => "direct",
        })
    }
}
