//! What the two ends of a conduit tell each other, in either mode. Whatever comes from a peer is
//! checked here, before the card sees it.

use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};
use tenon_verbs::{
    ConnectAttempts, MemoryRegion, NUMBER_LIMIT, Nic, Path, PortAddress, QueuePair, RemoteBuffer,
    Route, random_psn,
};

/// The most that an accelerator's `upload` adds to its bytes, to align them and to fill a page.
pub(crate) const UPLOAD_PADDING: usize = 128 << 10;

/// How many lanes a conduit has to all its `peers` together.
pub(crate) fn count(peers: &[bool], lanes: usize) -> usize {
    peers.iter().filter(|&&reached| reached).count() * lanes
}

/// Fails unless a conduit may have so many `lanes`.
pub(crate) fn check(lanes: usize, most: usize) -> Result<()> {
    let wrong = || format!("a conduit has 1 to {most} lanes, not {lanes}");
    let fits = (1..=most).contains(&lanes);
    fits.then_some(()).ok_or_else(|| Error::new(ErrorKind::InvalidArgument, wrong()))
}

/// One end of the lanes between two ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    port: PortAddress,
    pub(crate) block: RemoteBuffer,
    /// The first packet of every lane.
    pub(crate) psn: u32,
    /// The number of each lane's queue pair.
    queues: Vec<u32>,
}

impl Address {
    pub(crate) fn new(nic: &Nic, block: &MemoryRegion, queues: Vec<u32>) -> Result<Self> {
        let (port, psn) = (nic.address()?, random_psn()?);
        Ok(Self { port, block: RemoteBuffer::new(block, block.memory().len()), psn, queues })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// Reads the other end's address, and returns its block and the way to each of its lanes.
    pub(crate) fn meet(&self, other: &[u8], route: Route) -> Result<(RemoteBuffer, Vec<Path>)> {
        let fits = |other: &Self| {
            other.port.is_valid()
                && other.block.is_valid()
                && other.block.len == self.block.len
                && other.queues.len() == self.queues.len()
                && other.queues.iter().chain([&other.psn]).all(|&number| number < NUMBER_LIMIT)
        };
        let other = postcard::from_bytes(other).ok().filter(fits).ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "the peer's ibgda address is malformed")
        })?;
        let paths =
            other.queues.iter().map(|&qpn| self.port.path_to(&other.port, qpn, other.psn, route));
        Ok((other.block, paths.collect::<Result<_>>()?))
    }
}

/// Connects a queue pair, and tries again while the peer's port is only slow to be resolved.
pub(crate) fn connect(pair: &QueuePair, path: &Path, psn: u32) -> Result<()> {
    let mut attempts = ConnectAttempts::default();
    while !attempts.record(pair.connect(path, psn))? {}
    Ok(())
}
