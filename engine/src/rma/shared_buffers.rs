//! One buffer on each member of a group, mapped by all the members that share memory with it.
//!
//! Each buffer begins with a flag that its owner raises before sleeping. Whoever then stores
//! something that the owner may be waiting for lowers the flag and sends it a frame.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use tenon_transport_core::{Buffer, Memory, Result};

use crate::activity::Activity;
use crate::connections::Connections;
use crate::groups::GroupState;
use crate::memory::{CACHE_LINE_PAIR, Mapping};
use crate::wire::{GroupId, Header, Kind};

/// The bytes at the start of each buffer that are kept for that flag. Other data follows them.
pub(super) const PREAMBLE: usize = CACHE_LINE_PAIR;

/// This rank's buffer, and its mappings of the other members'.
pub(crate) struct SharedBuffers {
    group: GroupId,
    /// Names these buffers within the group: zero for the shared scratch, or a window's number.
    number: u64,
    len: usize,
    rank: usize,
    /// The shareable form of this rank's buffer; `None` once no member is left to map it.
    buffer: Option<Box<dyn Buffer>>,
    own: Mapping,
    /// By rank in the group, this rank included.
    mappings: Vec<Option<Mapping>>,
    /// The members, as (group rank, world rank), that have not been sent this buffer's key.
    unshared: Vec<(usize, usize)>,
    /// The members whose own keys have not arrived.
    unmapped: Vec<(usize, usize)>,
    /// Whether both of those lists are empty.
    is_exchanged: bool,
}

impl SharedBuffers {
    /// Allocates `len` bytes. All members give the same `number` and `len`, and then call
    /// [`poll_exchange`](Self::poll_exchange) until it succeeds.
    pub(super) fn new(
        state: &GroupState,
        connections: &mut Connections,
        number: u64,
        len: usize,
    ) -> Result<Self> {
        let GroupState { id: group, rank, ref members, .. } = *state;
        let others = members.iter().copied().enumerate().filter(|&(other, _)| other != rank);
        let unmapped: Vec<_> =
            others.filter(|&(_, peer)| connections.shares_memory(peer)).collect();
        let buffer =
            if unmapped.is_empty() { None } else { connections.allocate(len).transpose()? };
        let memory = buffer
            .as_ref()
            .map_or_else(|| Memory::zeroed(len), |buffer| Ok(buffer.memory().clone()))?;
        let (own, unshared) = (Mapping::new(memory, len)?, unmapped.clone());
        let mut mappings = vec![None; members.len()];
        mappings[rank] = Some(own.clone());
        Ok(Self {
            group,
            number,
            len,
            rank,
            buffer,
            own,
            mappings,
            unshared,
            unmapped,
            is_exchanged: false,
        })
    }

    pub(crate) fn own(&self) -> &Mapping {
        &self.own
    }

    /// Goes on exchanging keys and mapping the members' buffers. Returns whether that is complete.
    #[inline]
    pub(super) fn poll_exchange(
        &mut self,
        connections: &mut Connections,
        activity: &mut Activity,
    ) -> Result<bool> {
        if self.is_exchanged { Ok(true) } else { self.exchange(connections, activity) }
    }

    #[cold]
    fn exchange(&mut self, connections: &mut Connections, activity: &mut Activity) -> Result<bool> {
        connections.poll_soon = true;
        for index in (0..self.unshared.len()).rev() {
            if let Some(buffer) = &self.buffer
                && connections.share_buffer(
                    self.unshared[index].1,
                    self.group,
                    self.number,
                    &**buffer,
                )?
            {
                self.unshared.swap_remove(index);
            }
        }
        for index in (0..self.unmapped.len()).rev() {
            let (rank, peer) = self.unmapped[index];
            if let Some(memory) = connections.take_shared(peer, self.group, self.number) {
                self.mappings[rank] = Some(Mapping::new(memory, self.len)?);
                self.unmapped.swap_remove(index);
            }
        }
        if let Some(&(_, peer)) = self.unmapped.first().or(self.unshared.first()) {
            return activity.wait_for(peer, connections);
        }
        // Every member has been sent the buffer, so the descriptor behind its key is no longer
        // needed.
        self.buffer.take().map(|mut buffer| buffer.revoke()).transpose()?;
        self.is_exchanged = true;
        activity.worked = true;
        Ok(true)
    }

    /// The buffer of the member `rank`, if it is mapped here.
    #[inline]
    pub(crate) fn mapping(&self, rank: usize) -> Option<&Mapping> {
        self.mappings.get(rank)?.as_ref()
    }

    /// Asks to be woken by the next store. The caller must check once more what it waits for before
    /// it sleeps.
    pub(super) fn request_wakeup(&self) {
        self.own.word(0).store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Wakes those of `ranks` that may have slept through this rank's stores.
    pub(super) fn wake_sleepers(
        &self,
        ranks: Range<usize>,
        members: &[usize],
        connections: &mut Connections,
    ) {
        fence(Ordering::SeqCst);
        for rank in ranks.filter(|&rank| rank != self.rank) {
            if let Some(asleep) = self.mapping(rank).map(|mapping| mapping.word(0))
                && asleep.load(Ordering::Relaxed) != 0
                && asleep.swap(0, Ordering::Relaxed) != 0
                && let Ok(link) = connections.open(members[rank])
            {
                link.send_frame(Header::new(Kind::Nop), Vec::new());
            }
        }
    }
}
