//! What the two ends of a conduit tell each other, in either mode. Whatever comes from a peer is
//! checked here, before the card sees it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenon_transport_core::net::nonce;
use tenon_transport_core::{Error, ErrorKind, Result};
use tenon_transport_ibverbs::verbs::{Endpoint, Path, ProtectionDomain, Region, Route};
use tenon_transport_ibverbs::{DIALS, NUMBERS, Station, Target};

/// The most that an accelerator's `upload` adds to its bytes, to align them and to fill a page.
pub(crate) const UPLOAD_PADDING: usize = 128 << 10;

/// How many lanes a conduit has to all its `peers` together.
pub(crate) fn count(peers: &[bool], lanes: usize) -> usize {
    peers.iter().filter(|&&reached| reached).count() * lanes
}

/// The port that conduits leave by.
#[derive(Clone, Debug)]
pub(crate) struct Rail {
    pub(crate) domain: Arc<ProtectionDomain>,
    pub(crate) route: Route,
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
    station: Station,
    pub(crate) block: Target,
    /// The first packet of every lane.
    pub(crate) psn: u32,
    /// The number of each lane's queue pair.
    queues: Vec<u32>,
}

impl Address {
    pub(crate) fn new(rail: &Rail, block: &Region, queues: Vec<u32>) -> Result<Self> {
        let station = Station::of(rail.domain.context(), rail.route)?;
        let psn = u128::from_le_bytes(nonce()?) as u32 % NUMBERS;
        Ok(Self { station, block: Target::new(block, block.memory().len()), psn, queues })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// Reads the other end's address, and returns its block and the way to each of its lanes.
    pub(crate) fn meet(&self, other: &[u8], route: Route) -> Result<(Target, Vec<Path>)> {
        let fits = |other: &Self| {
            other.station.is_valid()
                && other.block.is_valid()
                && other.block.len == self.block.len
                && other.queues.len() == self.queues.len()
                && other.queues.iter().chain([&other.psn]).all(|&number| number < NUMBERS)
        };
        let other = postcard::from_bytes(other).ok().filter(fits).ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "the peer's ibgda address is malformed")
        })?;
        let Station { lid, gid, .. } = other.station;
        let paths = other.queues.iter().map(|&qpn| {
            let remote = Endpoint { qpn, psn: other.psn, lid, gid };
            self.station.path_to(&other.station, remote, route)
        });
        Ok((other.block, paths.collect::<Result<_>>()?))
    }
}

/// Connects a lane, and tries again while the peer's port is only slow to be found.
pub(crate) fn dial(mut connect: impl FnMut() -> Result<()>) -> Result<()> {
    let is_slow = |error: &Error| error.kind() == ErrorKind::Timeout;
    for _ in 1..DIALS {
        match connect() {
            Err(error) if is_slow(&error) => {}
            result => return result,
        }
    }
    connect().map_err(|error| Error::new(ErrorKind::Transport, error.to_string()))
}
