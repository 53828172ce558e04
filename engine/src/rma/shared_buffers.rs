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

/// Where the user of a mesh may start to lay out its own data.
pub(crate) const PREAMBLE: usize = CACHE_LINE_PAIR;

pub(crate) struct SharedBuffers {
    group: GroupId,
    number: u64,
    len: usize,
    rank: usize,
    /// `None` if nobody is left to map it.
    buffer: Option<Box<dyn Buffer>>,
    own: Mapping,
    /// By rank in the group, this rank included.
    mappings: Vec<Option<Mapping>>,
    /// The members, as (group's rank, world's rank), that have not been offered the buffer.
    unoffered: Vec<(usize, usize)>,
    /// Those whose own offer has not come.
    unmapped: Vec<(usize, usize)>,
    settled: bool,
}

impl SharedBuffers {
    /// Allocates `len` bytes, and begins to swap them. All members give the same `number` and `len`.
    pub(crate) fn new(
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
        let (own, unoffered) = (Mapping::new(memory, len)?, unmapped.clone());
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
            unoffered,
            unmapped,
            settled: false,
        })
    }

    pub(crate) fn own(&self) -> &Mapping {
        &self.own
    }

    /// Carries the swap on, and returns whether it is complete.
    #[inline]
    pub(crate) fn settle(
        &mut self,
        connections: &mut Connections,
        activity: &mut Activity,
    ) -> Result<bool> {
        if self.settled { Ok(true) } else { self.swap(connections, activity) }
    }

    #[cold]
    fn swap(&mut self, connections: &mut Connections, activity: &mut Activity) -> Result<bool> {
        connections.poll_soon = true;
        for index in (0..self.unoffered.len()).rev() {
            if let Some(buffer) = &self.buffer
                && connections.offer(self.unoffered[index].1, self.group, self.number, &**buffer)?
            {
                self.unoffered.swap_remove(index);
            }
        }
        for index in (0..self.unmapped.len()).rev() {
            let (rank, peer) = self.unmapped[index];
            if let Some(memory) = connections.take_offered(peer, self.group, self.number) {
                self.mappings[rank] = Some(Mapping::new(memory, self.len)?);
                self.unmapped.swap_remove(index);
            }
        }
        if let Some(&(_, peer)) = self.unmapped.first().or(self.unoffered.first()) {
            return activity.wait_for(peer, connections);
        }
        // Every sharer has its mapping, so the descriptor behind the key is no longer needed.
        self.buffer.take().map(|mut buffer| buffer.revoke()).transpose()?;
        self.settled = true;
        activity.worked = true;
        Ok(true)
    }

    #[inline]
    pub(crate) fn mapping(&self, rank: usize) -> Option<&Mapping> {
        self.mappings.get(rank)?.as_ref()
    }

    /// Asks to be woken. The caller must look once more at what it waits for before it sleeps.
    pub(crate) fn request_wakeup(&self) {
        self.own.word(0).store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Wakes those of `ranks` that may have slept through this rank's stores.
    pub(crate) fn wake_sleepers(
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
