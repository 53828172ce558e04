//! The RMA channels of one group. An RMA channel is a transport's own path for the one-sided writes
//! of a window or of GPU kernels.
//!
//! Those writes bypass the engine. It only checks whether a window's writes have failed or
//! finished, and tells the channels when a peer has gone.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenon_transport_core::Error;
use tenon_transport_core::rma::RmaChannel;

use crate::groups::GroupState;

/// The channels, by the number that all members give each one ([`GroupState::next_number`]).
///
/// The window or GPU channel that opened one holds a reference to it too. So removing it here never
/// runs the transport's destructor under the engine's lock.
#[derive(Default)]
pub(crate) struct RmaChannels(FxHashMap<u64, Arc<dyn RmaChannel>>);

impl RmaChannels {
    pub(crate) fn insert(&mut self, number: u64, channel: Arc<dyn RmaChannel>) {
        self.0.insert(number, channel);
    }

    pub(crate) fn remove(&mut self, number: u64) {
        self.0.remove(&number);
    }

    /// Has all writes to the world rank `peer`, past and future, count as done. `number` is the one
    /// channel whose end the peer has dropped, or `None` if the peer is gone from all of them.
    pub(crate) fn abandon(&self, group: &GroupState, peer: usize, number: Option<u64>) {
        let Some(rank) = group.members.iter().position(|&member| member == peer) else { return };
        let wanted = self.0.iter().filter(|&(&own, _)| number.is_none_or(|n| n == own));
        wanted.for_each(|(_, channel)| channel.abandon(rank));
    }

    /// The error of a window's write that has failed, if one has. Only a window's channel has a
    /// `proxy_fifo`. Those of GPU kernels are left out, since each has a thread that watches it.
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
