//! The shared scratch: memory that every member of a group can read, for collectives that send no
//! frames at all.
//!
//! Work goes in numbered rounds, the same on every member. In round `r` a member writes only its
//! own slot `r % SLOTS`, and signals; the others read the slot after seeing the signal. A member
//! *retires* a round once it has finished reading it, and does so in order. It reuses a slot only
//! when all members have retired that slot's last round. A signal carries the call's stamp, so
//! nothing is read from a rank that made another call.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tenon_transport_core::{Error, ErrorKind, Result};

use super::shared_buffers::{PREAMBLE, SharedBuffers};
use crate::activity::Activity;
use crate::connections::Connections;
use crate::groups::GroupState;
use crate::memory::{CACHE_LINE_PAIR, Mapping};
use crate::wire::Stamp;

/// The most that a member can publish in one round.
pub const SLOT_BYTES: usize = 64 << 10;
/// How many rounds a member can be ahead of another.
pub const SLOTS: usize = 16;

/// How many times a member may signal in one round.
pub const PHASES: u64 = 4;
/// A rank publishes its count of retired rounds only once in so many. A rank that runs ahead polls
/// the others' counts, which makes every store to them a cache miss.
const RETIRE_EVERY: u64 = 4;
/// The offset of that count in each member's buffer. The slots follow it.
const RETIRED: usize = PREAMBLE;
const FIRST_SLOT: usize = RETIRED + CACHE_LINE_PAIR;
const STRIDE: usize = CACHE_LINE_PAIR + SLOT_BYTES;
const SCRATCH_BYTES: usize = FIRST_SLOT + SLOTS * STRIDE;
/// A slot begins with the signal and the stamp. Data that fits on the same cache line starts here.
const INLINE: usize = 8 + size_of::<Stamp>();
/// Longer data starts here, on the next cache line.
const BODY: usize = 64;

/// This rank's progress through the rounds of one group.
#[derive(Default)]
pub(crate) struct ScratchState {
    /// Made when the group first needs it.
    pub(super) buffers: Option<SharedBuffers>,
    /// How many rounds have been given to tasks.
    claimed: u64,
    /// How many rounds this rank has finished reading.
    retired: u64,
    /// The last round in which this rank signalled.
    signalled: u64,
    /// Rounds below this are known to have a free slot.
    free: u64,
    /// Whether this rank has stored anything since it last checked for peers that are asleep.
    stored: bool,
}

impl ScratchState {
    /// The address of the `len` bytes that `rank` publishes in `round`.
    #[inline]
    pub(crate) fn slot(&self, rank: usize, round: u64, len: usize) -> Option<*mut u8> {
        let start = slot(round) + if INLINE + len <= BODY { INLINE } else { BODY };
        self.slot_buffer(rank, round)
            .filter(|_| len <= SLOT_BYTES)
            .map(|buffer| buffer.bytes(start, len))
    }

    /// The buffer that holds the slot of `rank` in `round`. Neighbours trade slots on every other
    /// lap of the ring, so that a rank writes the cache lines that it last read, and already owns.
    /// Between distant cores that halves the time.
    #[inline]
    fn slot_buffer(&self, rank: usize, round: u64) -> Option<&Mapping> {
        let (buffers, neighbour) =
            (self.buffers.as_ref()?, rank ^ (round / SLOTS as u64 % 2) as usize);
        buffers.mapping(rank).map(|own| buffers.mapping(neighbour).unwrap_or(own))
    }

    /// Wakes the members that are asleep, if this rank has stored anything that they may wait for.
    #[inline]
    pub(crate) fn wake_sleepers(&mut self, members: &[usize], connections: &mut Connections) {
        if std::mem::take(&mut self.stored)
            && let Some(buffers) = &self.buffers
        {
            buffers.wake_sleepers(0..members.len(), members, connections);
        }
    }
}

/// A task's view of its group's shared scratch. When a method returns `false`, the task should
/// return, and the engine advances it again later. Methods take group ranks.
pub struct SharedScratch<'a> {
    group: &'a GroupState,
    state: &'a mut ScratchState,
    connections: &'a mut Connections,
    stamp: &'a Stamp,
    activity: &'a mut Activity,
}

/// The offset of the slot for `round` in a member's buffer.
#[inline]
fn slot(round: u64) -> usize {
    FIRST_SLOT + (round % SLOTS as u64) as usize * STRIDE
}

/// The value of a slot's signal in `phase` of `round`. It only grows, and zero means no signal.
#[inline]
fn signal(round: u64, phase: u8) -> u64 {
    1 + round * PHASES + u64::from(phase) % PHASES
}

impl<'a> SharedScratch<'a> {
    #[inline]
    pub(crate) fn new(
        group: &'a GroupState,
        state: &'a mut ScratchState,
        connections: &'a mut Connections,
        stamp: &'a Stamp,
        activity: &'a mut Activity,
    ) -> Self {
        Self { group, state, connections, stamp, activity }
    }

    /// Takes the next `rounds` rounds, and returns the first. Call it in the first advance.
    #[inline]
    pub fn claim(&mut self, rounds: u64) -> u64 {
        self.state.claimed += rounds;
        self.state.claimed - rounds
    }

    /// Whether the scratch is mapped, and earlier calls have retired the rounds before `first`.
    ///
    /// # Errors
    /// If the memory cannot be allocated or mapped, or a member is gone before it has shared its
    /// own.
    #[inline]
    pub fn enter(&mut self, first: u64) -> Result<bool> {
        if self.state.retired < first {
            self.activity.polls = true;
            return Ok(false);
        }
        match &mut self.state.buffers {
            Some(buffers) => buffers.poll_exchange(self.connections, self.activity),
            None => self.set_up(),
        }
    }

    /// Allocates this rank's buffer on first use, and starts to exchange it with the other members.
    #[cold]
    fn set_up(&mut self) -> Result<bool> {
        self.group.health.failure().cloned().map_or(Ok(()), Err)?;
        let buffers = SharedBuffers::new(self.group, self.connections, 0, SCRATCH_BYTES)?;
        self.state.buffers.insert(buffers).poll_exchange(self.connections, self.activity)
    }

    #[inline]
    fn mapping(&self, rank: usize) -> Result<&Mapping> {
        self.state.buffers.as_ref().and_then(|buffers| buffers.mapping(rank)).ok_or_else(unmapped)
    }

    /// The signal and the stamp of a slot.
    #[inline]
    fn header(&self, rank: usize, round: u64) -> Result<&[AtomicU64; 5]> {
        Ok(self.state.slot_buffer(rank, round).ok_or_else(unmapped)?.words(slot(round)))
    }

    /// Whether this rank may write its slot for `round`.
    ///
    /// # Errors
    /// `Unavailable` if a member's scratch is not mapped, or the failure of the member that still
    /// holds the slot.
    #[inline]
    pub fn acquire(&mut self, round: u64) -> Result<bool> {
        if round < self.state.free {
            return Ok(true);
        }
        let mut slowest = (u64::MAX, self.group.rank);
        for rank in 0..self.group.members.len() {
            slowest = slowest.min((self.mapping(rank)?.word(RETIRED).load(Acquire), rank));
        }
        self.state.free = slowest.0.saturating_add(SLOTS as u64);
        if round < self.state.free {
            return Ok(true);
        }
        self.activity.wait_for(self.group.members[slowest.1], self.connections)
    }

    /// Publishes what this rank has written to its slot. Phases of a round ascend from zero.
    ///
    /// # Errors
    /// `Unavailable` before [`enter`](Self::enter) has succeeded.
    #[inline]
    pub fn signal(&mut self, round: u64, phase: u8) -> Result<()> {
        let [flag, stamp @ ..] = self.header(self.group.rank, round)?;
        for (word, value) in stamp.iter().zip(bytemuck::cast::<_, [u64; 4]>(*self.stamp)) {
            word.store(value, Relaxed);
        }
        flag.store(signal(round, phase), Release);
        prefetch::<true>(self.header(self.group.rank, round + 1)?);
        self.state.signalled = round;
        self.activity.signalled_first |= !self.activity.received;
        self.state.stored = true;
        self.activity.worked = true;
        Ok(())
    }

    /// Whether `rank` has signalled `phase` of `round`, in the same call as this rank's.
    ///
    /// # Errors
    /// `Mismatch` if `rank` made another call, its failure if it is gone, and `Unavailable` if its
    /// scratch is not mapped.
    #[inline]
    pub fn arrived(&mut self, rank: usize, round: u64, phase: u8) -> Result<bool> {
        let [flag, stamp @ ..] = self.header(rank, round)?;
        let peer = self.group.members[rank];
        if flag.load(Acquire) >= signal(round, phase) {
            let theirs: Stamp = bytemuck::cast(stamp.each_ref().map(|word| word.load(Relaxed)));
            if theirs == *self.stamp {
                // A peer that does not wait for this rank has probably gone on already.
                if self.state.signalled != round {
                    prefetch::<false>(self.header(rank, round + 1)?);
                }
                (self.activity.worked, self.activity.received) = (true, true);
                return Ok(true);
            }
            // If it is an earlier call that differed, the watchdog finds out which.
            self.group.compare(peer, &theirs)?;
            (self.activity.awaits, self.activity.history_differs) = (Some(peer), true);
            return Ok(false);
        }
        self.activity.wait_for(peer, self.connections)
    }

    /// Counts `len` bytes as read from the slot of `rank`.
    #[inline]
    pub fn count(&mut self, rank: usize, len: usize) {
        if let Some(&peer) = self.group.members.get(rank) {
            self.connections.count_mapped(peer, len);
        }
    }

    /// Ends this rank's reading of the oldest round that it has not retired.
    ///
    /// # Errors
    /// `Unavailable` before [`enter`](Self::enter) has succeeded.
    #[inline]
    pub fn retire(&mut self) -> Result<()> {
        self.state.retired += 1;
        let retired = self.state.retired;
        if retired.is_multiple_of(RETIRE_EVERY) {
            self.mapping(self.group.rank)?.word(RETIRED).store(retired, Release);
            self.state.stored = true;
        }
        self.activity.worked = true;
        Ok(())
    }
}

/// Starts to fetch a header, to be written or only read, so that the next call finds it in cache.
#[inline]
fn prefetch<const WRITE: bool>(header: &[AtomicU64; 5]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that a program can see, and cannot fault.
    unsafe {
        if WRITE {
            std::arch::asm!("prefetchw [{}]", in(reg) header, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prefetcht0 [{}]", in(reg) header, options(nostack, readonly, preserves_flags));
        }
    }
    let _ = header;
}

#[cold]
fn unmapped() -> Error {
    Error::new(ErrorKind::Unavailable, "the ranks of this group do not share memory")
}

impl std::fmt::Debug for SharedScratch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SharedScratch")
            .field("retired", &self.state.retired)
            .finish_non_exhaustive()
    }
}
