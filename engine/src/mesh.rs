//! One buffer on each member of a group, mapped by all the members that share memory with it.
//!
//! Each buffer begins with a flag that its owner raises before sleeping. Whoever then stores
//! something that the owner may be waiting for lowers the flag and sends it a frame.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use tenon_transport_core::{Buffer, Memory, Result};

use super::context::{Context, GroupId};
use super::frame::{Header, Kind, violation};
use super::links::Links;
use super::task::Activity;

/// Two cache lines, since CPUs fetch them in pairs.
pub(super) const LINE: usize = 128;
/// Where the user of a mesh may start to lay out its own data.
pub(super) const PREAMBLE: usize = LINE;

/// The memory of one member, at least as long as the mesh asked for.
#[derive(Clone)]
pub(super) struct Mapping(Memory);

impl Mapping {
    fn new(memory: Memory, len: usize) -> Result<Self> {
        if memory.len() < len || !memory.as_ptr().addr().is_multiple_of(LINE) {
            return Err(violation(format!("a buffer of {} bytes, not {len}", memory.len())));
        }
        Ok(Self(memory))
    }

    pub(super) fn memory(&self) -> &Memory {
        &self.0
    }

    /// The address of `len` bytes at `offset`. Callers lay out within the size that they chose.
    #[inline]
    pub(super) fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        self.0.as_ptr().wrapping_add(offset)
    }

    pub(super) fn slice(&self, range: Range<usize>) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.bytes(range.start, range.len()), range.len())
    }

    /// The words at `offset`, which must never be accessed in any other way.
    #[inline]
    pub(super) fn words<const N: usize>(&self, offset: usize) -> &[AtomicU64; N] {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the words are in bounds and aligned, `self` keeps them alive, and `Memory`
        // promises that they are initialised and that no plain reference to them exists.
        unsafe { &*self.bytes(offset, 8 * N).cast() }
    }

    #[inline]
    pub(super) fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words::<1>(offset)[0]
    }
}

pub(super) struct Mesh {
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

impl Mesh {
    /// Allocates `len` bytes, and begins to swap them. All members give the same `number` and `len`.
    pub(super) fn new(
        context: &Context,
        links: &mut Links,
        number: u64,
        len: usize,
    ) -> Result<Self> {
        let Context { id: group, rank, ref members, .. } = *context;
        let others = members.iter().copied().enumerate().filter(|&(other, _)| other != rank);
        let unmapped: Vec<_> = others.filter(|&(_, peer)| links.shares_memory(peer)).collect();
        let buffer = if unmapped.is_empty() { None } else { links.allocate(len).transpose()? };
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

    pub(super) fn own(&self) -> &Mapping {
        &self.own
    }

    /// Carries the swap on, and returns whether it is complete.
    #[inline]
    pub(super) fn settle(&mut self, links: &mut Links, activity: &mut Activity) -> Result<bool> {
        if self.settled { Ok(true) } else { self.swap(links, activity) }
    }

    #[cold]
    fn swap(&mut self, links: &mut Links, activity: &mut Activity) -> Result<bool> {
        links.poll_soon = true;
        for index in (0..self.unoffered.len()).rev() {
            if let Some(buffer) = &self.buffer
                && links.offer(self.unoffered[index].1, self.group, self.number, &**buffer)?
            {
                self.unoffered.swap_remove(index);
            }
        }
        for index in (0..self.unmapped.len()).rev() {
            let (rank, peer) = self.unmapped[index];
            let Some(offers) = links.get_mut(peer).map(|link| &mut link.offers) else { continue };
            let wanted = (self.group, self.number);
            if let Some(at) = offers.iter().position(|offer| (offer.group, offer.number) == wanted)
            {
                self.mappings[rank] = Some(Mapping::new(offers.swap_remove(at).memory, self.len)?);
                self.unmapped.swap_remove(index);
            }
        }
        if let Some(&(_, peer)) = self.unmapped.first().or(self.unoffered.first()) {
            return activity.wait_for(peer, links);
        }
        // Every sharer has its mapping, so the descriptor behind the key is no longer needed.
        self.buffer.take().map(|mut buffer| buffer.revoke()).transpose()?;
        self.settled = true;
        activity.worked = true;
        Ok(true)
    }

    #[inline]
    pub(super) fn mapping(&self, rank: usize) -> Option<&Mapping> {
        self.mappings.get(rank)?.as_ref()
    }

    /// Asks to be woken. The caller must look once more at what it waits for before it sleeps.
    pub(super) fn doze(&self) {
        self.own.word(0).store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Wakes those of `ranks` that may have slept through this rank's stores.
    pub(super) fn rouse(&self, ranks: Range<usize>, members: &[usize], links: &mut Links) {
        fence(Ordering::SeqCst);
        for rank in ranks.filter(|&rank| rank != self.rank) {
            if let Some(asleep) = self.mapping(rank).map(|mapping| mapping.word(0))
                && asleep.load(Ordering::Relaxed) != 0
                && asleep.swap(0, Ordering::Relaxed) != 0
                && let Ok(link) = links.open(members[rank])
            {
                link.say(Header::new(Kind::Nudge), Vec::new());
            }
        }
    }
}
