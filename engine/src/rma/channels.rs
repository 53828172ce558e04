//! The RMA channels of one group. Their writes bypass the engine, which only watches for their
//! failure, and tells them when a peer has gone.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenon_transport_core::Error;
use tenon_transport_core::rma::RmaChannel;

use crate::groups::GroupState;

/// The channels by number. Each also has an owner outside the engine, so none is dropped under the
/// engine's lock.
#[derive(Default)]
pub(crate) struct RmaChannels(FxHashMap<u64, Arc<dyn RmaChannel>>);

impl RmaChannels {
    pub(crate) fn insert(&mut self, number: u64, channel: Arc<dyn RmaChannel>) {
        self.0.insert(number, channel);
    }

    pub(crate) fn remove(&mut self, number: u64) {
        self.0.remove(&number);
    }

    /// Gives up the writes to the world rank `peer`, on the channel `number` or else on all.
    pub(crate) fn abandon(&self, group: &GroupState, peer: usize, number: Option<u64>) {
        let Some(rank) = group.members.iter().position(|&member| member == peer) else { return };
        let wanted = self.0.iter().filter(|&(&own, _)| number.is_none_or(|n| n == own));
        wanted.for_each(|(_, channel)| channel.abandon(rank));
    }

    /// The error of a window's write that has failed, if one has. The channels that kernels write
    /// to are left out, since each has a thread that watches it.
    pub(crate) fn failure(&self, group: &GroupState) -> Option<Error> {
        let mut of_windows = self.0.values().filter(|channel| channel.proxy_fifo().is_some());
        let error = of_windows.find_map(|channel| channel.check().err())?;
        Some(blame(error, &group.members))
    }

    /// Whether every write that a window has started has ended.
    pub(crate) fn are_flushed(&self) -> bool {
        self.0.values().filter_map(|channel| channel.proxy_fifo()).all(|fifo| fifo.is_flushed())
    }
}

/// Turns an RMA channel's error, which blames group ranks, into one that blames world ranks.
pub(crate) fn blame(error: Error, members: &[usize]) -> Error {
    let ranks: Vec<_> = error.ranks().iter().filter_map(|&r| members.get(r).copied()).collect();
    let message = match ranks.first() {
        Some(rank) => format!("a put to rank {rank} failed: {error}"),
        None => error.to_string(),
    };
    Error::new(error.kind(), message).blaming(ranks)
}
