//! A group's [`RmaChannel`]: making it together, and parting without a fault.
//!
//! A rank may drop its end while a peer still writes to it, as with a last acknowledgement. A card
//! reports that as a failure, but only after seconds of retries. The dropper's notice comes first,
//! and has the peer abandon those writes.

use std::sync::Arc;

use tenon_bootstrap::RmaSupport;
use tenon_transport_core::rma::{Accelerator, RmaChannel};
use tenon_transport_core::{Error, ErrorKind, Memory, Result};

use super::Communicator;
use crate::rma::blame;
use crate::wire::ControlMessage;

/// An address crosses as its length and then its bytes.
const ADDRESS: usize = 256;

/// A connected conduit. Flush it before dropping it, since writes under way are lost.
pub struct RmaEndpoint {
    rma_channel: Arc<dyn RmaChannel>,
    communicator: Communicator,
    number: u64,
    peers: Vec<bool>,
}

impl Communicator {
    /// How many lanes the group's support have, on which all members agree. With none, no two
    /// members have a transport for it. `for_kernels` is false where threads would feed them.
    pub fn rma_queues(&self, for_kernels: bool) -> usize {
        self.rma_support(for_kernels).map_or(0, |support| support.queues)
    }

    /// For each member, whether this rank reaches it by a conduit.
    pub fn rma_peers(&self, for_kernels: bool) -> Vec<bool> {
        let (route, me) =
            (self.rma_support(for_kernels).map(|c| c.route), self.members()[self.rank()]);
        let joined =
            |peer| peer != me && route.is_some() && self.topology().route(me, peer) == route;
        self.members().iter().copied().map(joined).collect()
    }

    /// The most memory that this rank's end of a conduit would hold besides its block: the
    /// accelerator's if it is `for_kernels`, and otherwise the host's.
    pub fn rma_bytes(&self, for_kernels: bool) -> Result<usize> {
        let peers = self.rma_peers(for_kernels);
        let support = self.rma_support(for_kernels).filter(|_| peers.contains(&true));
        let Some(RmaSupport { route, queues, .. }) = support else { return Ok(0) };
        let rma_provider =
            self.with_engine(|engine| engine.scheduler.connections.rma_provider(route))?;
        Ok(rma_provider.map_or(0, |device| device.footprint(&peers, queues, for_kernels)))
    }

    fn rma_support(&self, for_kernels: bool) -> Option<RmaSupport> {
        self.topology().rma_support(self.members()).filter(|c| for_kernels || c.serves_threads)
    }
}

impl RmaEndpoint {
    /// Joins `block` to those of the [`rma_peers`](Communicator::rma_peers), if there are any.
    ///
    /// All members call it, `swap` is an all-to-all among them, and they must meet once more before
    /// anyone writes. An error of this rank's own fails the group in the name of `call`.
    pub fn open(
        communicator: &Communicator,
        call: &str,
        block: &Memory,
        accelerator: Option<Arc<dyn Accelerator>>,
        swap: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Option<Self>> {
        let for_kernels = accelerator.is_some();
        let Some(RmaSupport { route, queues, .. }) = communicator.rma_support(for_kernels) else {
            return Ok(None);
        };
        let (peers, reject) =
            (communicator.rma_peers(for_kernels), |e| communicator.reject(call, e));
        let (rma_provider, number) = communicator.with_engine(|engine| {
            let number = engine.scheduler.tasks.groups.open[communicator.group].next_number();
            (
                engine.scheduler.connections.rma_provider(route).filter(|_| peers.contains(&true)),
                number,
            )
        })?;
        let rma_channel =
            rma_provider.map(|device| device.open(block, &peers, queues, accelerator));
        let rma_channel = rma_channel.transpose().map_err(reject)?;

        let mut mine = vec![0; peers.len() * ADDRESS];
        for (peer, slot) in mine.chunks_mut(ADDRESS).enumerate().filter(|&(peer, _)| peers[peer]) {
            let address = rma_channel.as_ref().map(|end| end.address(peer)).unwrap_or_default();
            slot[0] = address.len().try_into().map_err(|_| {
                reject(Error::new(ErrorKind::Transport, "a conduit's address is over 255 bytes"))
            })?;
            slot[1..=address.len()].copy_from_slice(&address);
        }
        let mut theirs = vec![0; mine.len()];
        swap(&mine, &mut theirs)?;
        let Some(mut rma_channel) = rma_channel else { return Ok(None) };
        let addresses = theirs.chunks(ADDRESS).map(|slot| &slot[1..][..slot[0].into()]);
        rma_channel.connect(&addresses.collect::<Vec<_>>()).map_err(reject)?;

        let this = Self {
            rma_channel: rma_channel.into(),
            communicator: communicator.share()?,
            number,
            peers,
        };
        communicator.with_engine(|engine| {
            let channels = &mut engine.scheduler.tasks.rma.groups[communicator.group].channels;
            channels.insert(number, this.rma_channel.clone());
        })?;
        Ok(Some(this))
    }

    /// The conduit. Its peers are the group's ranks.
    pub fn rma_channel(&self) -> &Arc<dyn RmaChannel> {
        &self.rma_channel
    }

    /// Whether it leads to the member `rank`.
    pub fn reaches(&self, rank: usize) -> bool {
        self.peers[rank]
    }

    /// Fails the group if a write has failed, and then returns that error.
    pub fn check(&self) -> Result<()> {
        self.rma_channel.check().map_err(|error| {
            let error = blame(error, self.communicator.members());
            self.communicator.fail(error.clone());
            self.communicator.check().err().unwrap_or(error)
        })
    }
}

impl Drop for RmaEndpoint {
    fn drop(&mut self) {
        let Self { communicator, number, peers, .. } = self;
        let parted = communicator.with_engine(|engine| {
            engine.scheduler.tasks.rma.groups[communicator.group].channels.remove(*number);
            let notice = ControlMessage::RmaClosed { group: communicator.id, number: *number };
            let peers = communicator.members().iter().zip(&*peers).filter(|&(_, &reached)| reached);
            peers.for_each(|(&peer, _)| engine.scheduler.connections.send_control(peer, &notice));
        });
        if parted.is_err() && communicator.is_inherited() {
            // Its threads and its queues are the parent's.
            std::mem::forget(self.rma_channel.clone());
        }
    }
}

impl std::fmt::Debug for RmaEndpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RmaEndpoint").field("peers", &self.peers).finish_non_exhaustive()
    }
}
