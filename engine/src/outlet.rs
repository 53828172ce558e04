//! A group's [`RmaChannel`]: making it together, and parting without a fault.
//!
//! A rank may drop its end while a peer still writes to it, as with a last acknowledgement. A card
//! reports that as a failure, but only after seconds of retries. The dropper's notice comes first,
//! and has the peer abandon those writes.

use std::sync::Arc;

use tenon_bootstrap::RmaSupport;
use tenon_transport_core::rma::{Accelerator, RmaChannel};
use tenon_transport_core::{Error, ErrorKind, Memory, Result};

use super::channel::Communicator;
use super::notice::Notice;

/// An address crosses as its length and then its bytes.
const ADDRESS: usize = 256;

/// A connected conduit. Flush it before dropping it, since writes under way are lost.
pub struct RmaEndpoint {
    conduit: Arc<dyn RmaChannel>,
    channel: Communicator,
    number: u64,
    peers: Vec<bool>,
}

impl Communicator {
    /// How many lanes the group's conduits have, on which all members agree. With none, no two
    /// members have a transport for it. `for_kernels` is false where threads would feed them.
    pub fn rma_queues(&self, for_kernels: bool) -> usize {
        self.conduits(for_kernels).map_or(0, |conduits| conduits.queues)
    }

    /// For each member, whether this rank reaches it by a conduit.
    pub fn rma_peers(&self, for_kernels: bool) -> Vec<bool> {
        let (route, me) =
            (self.conduits(for_kernels).map(|c| c.route), self.members()[self.rank()]);
        let joined =
            |peer| peer != me && route.is_some() && self.topology().route(me, peer) == route;
        self.members().iter().copied().map(joined).collect()
    }

    /// The most memory that this rank's end of a conduit would hold besides its block: the
    /// accelerator's if it is `for_kernels`, and otherwise the host's.
    pub fn rma_bytes(&self, for_kernels: bool) -> Result<usize> {
        let peers = self.rma_peers(for_kernels);
        let conduits = self.conduits(for_kernels).filter(|_| peers.contains(&true));
        let Some(RmaSupport { route, queues: lanes, .. }) = conduits else { return Ok(0) };
        let rma_provider = self.endpoint.driver.with(|engine| engine.links.rma_provider(route))?;
        Ok(rma_provider.map_or(0, |device| device.footprint(&peers, lanes, for_kernels)))
    }

    fn conduits(&self, for_kernels: bool) -> Option<RmaSupport> {
        self.topology().rma_support(self.members()).filter(|c| for_kernels || c.serves_threads)
    }
}

impl RmaEndpoint {
    /// Joins `block` to those of the [`rma_peers`](Communicator::rma_peers), if there are any.
    ///
    /// All members call it, `swap` is an all-to-all among them, and they must meet once more before
    /// anyone writes. An error of this rank's own fails the group in the name of `call`.
    pub fn open(
        channel: &Communicator,
        call: &str,
        block: &Memory,
        accelerator: Option<Arc<dyn Accelerator>>,
        swap: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Option<Self>> {
        let for_kernels = accelerator.is_some();
        let Some(RmaSupport { route, queues: lanes, .. }) = channel.conduits(for_kernels) else {
            return Ok(None);
        };
        let (peers, reject) = (channel.rma_peers(for_kernels), |e| channel.reject(call, e));
        let (rma_provider, number) = channel.endpoint.driver.with(|engine| {
            // Unique, since a collective call follows.
            let number = engine.ledger.contexts.open[channel.group].log.calls() + 1;
            (engine.links.rma_provider(route).filter(|_| peers.contains(&true)), number)
        })?;
        let conduit = rma_provider.map(|device| device.open(block, &peers, lanes, accelerator));
        let conduit = conduit.transpose().map_err(reject)?;

        let mut mine = vec![0; peers.len() * ADDRESS];
        for (peer, slot) in mine.chunks_mut(ADDRESS).enumerate().filter(|&(peer, _)| peers[peer]) {
            let address = conduit.as_ref().map(|end| end.address(peer)).unwrap_or_default();
            slot[0] = address.len().try_into().map_err(|_| {
                reject(Error::new(ErrorKind::Transport, "a conduit's address is over 255 bytes"))
            })?;
            slot[1..=address.len()].copy_from_slice(&address);
        }
        let mut theirs = vec![0; mine.len()];
        swap(&mine, &mut theirs)?;
        let Some(mut conduit) = conduit else { return Ok(None) };
        let addresses = theirs.chunks(ADDRESS).map(|slot| &slot[1..][..slot[0].into()]);
        conduit.connect(&addresses.collect::<Vec<_>>()).map_err(reject)?;

        let this = Self { conduit: conduit.into(), channel: channel.share()?, number, peers };
        channel.endpoint.driver.with(|engine| {
            let conduits = &mut engine.ledger.contexts.open[channel.group].conduits;
            conduits.insert(number, this.conduit.clone());
        })?;
        Ok(Some(this))
    }

    /// The conduit. Its peers are the group's ranks.
    pub fn rma_channel(&self) -> &Arc<dyn RmaChannel> {
        &self.conduit
    }

    /// Whether it leads to the member `rank`.
    pub fn reaches(&self, rank: usize) -> bool {
        self.peers[rank]
    }

    /// Fails the group if a write has failed, and then returns that error.
    pub fn check(&self) -> Result<()> {
        self.conduit.check().map_err(|error| {
            let error = blame(error, self.channel.members());
            self.channel.fail(error.clone());
            self.channel.check().err().unwrap_or(error)
        })
    }
}

/// Turns a conduit's error, which blames a rank of the group, into one for the world.
pub(super) fn blame(error: Error, members: &[usize]) -> Error {
    let ranks: Vec<_> = error.ranks().iter().filter_map(|&r| members.get(r).copied()).collect();
    let message = match ranks.first() {
        Some(rank) => format!("a put to rank {rank} failed: {error}"),
        None => error.to_string(),
    };
    Error::new(error.kind(), message).blaming(ranks)
}

impl Drop for RmaEndpoint {
    fn drop(&mut self) {
        let Self { channel, number, peers, .. } = self;
        let parted = channel.endpoint.driver.with(|engine| {
            engine.ledger.contexts.open[channel.group].conduits.remove(number);
            let notice = Notice::Parted { group: channel.id, conduit: *number };
            let peers = channel.members().iter().zip(&*peers).filter(|&(_, &reached)| reached);
            peers.for_each(|(&peer, _)| engine.links.tell(peer, &notice));
        });
        if parted.is_err() && channel.is_inherited() {
            // Its threads and its queues are the parent's.
            std::mem::forget(self.conduit.clone());
        }
    }
}

impl std::fmt::Debug for RmaEndpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RmaEndpoint").field("peers", &self.peers).finish_non_exhaustive()
    }
}
