//! Scratch memory that every member of a group can read: collectives with no frames at all.
//!
//! Work on a board goes in numbered rounds, the same on every member. In round `r` a member writes
//! only its own slot `r % SLOTS`, and signals; the others read it after seeing the signal. A member
//! retires rounds in order, and takes a slot again only when all have retired its last round.
//! A signal carries the call's stamp, so nothing is read from a rank that made another call.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tenon_transport_core::{Error, ErrorKind, Result};

use super::call::Stamp;
use super::context::Context;
use super::links::Links;
use super::mesh::{LINE, Mapping, Mesh, PREAMBLE};
use super::task::Activity;

/// The most that a member can publish in one round.
pub const SLOT_BYTES: usize = 64 << 10;
/// How many rounds a member can be ahead of another.
pub const SLOTS: usize = 16;

/// How often a member may signal in one round.
pub const PHASES: u64 = 4;
/// A rank that runs ahead polls the others' counts, which makes every store to them a miss.
const RETIRE_EVERY: u64 = 4;
const RETIRED: usize = PREAMBLE;
const FIRST_SLOT: usize = RETIRED + LINE;
const STRIDE: usize = LINE + SLOT_BYTES;
const BOARD_BYTES: usize = FIRST_SLOT + SLOTS * STRIDE;
/// A slot begins with the signal and the stamp. A few bytes fit on the same cache line.
const INLINE: usize = 8 + size_of::<Stamp>();
const BODY: usize = 64;

#[derive(Default)]
pub(super) struct BoardState {
    /// Made when the group first needs it.
    pub(super) mesh: Option<Mesh>,
    claimed: u64,
    retired: u64,
    /// The last round in which this rank signalled.
    signalled: u64,
    /// Rounds below this are known to have a free slot.
    free: u64,
    /// Whether there have been stores since sleepers were last looked for.
    stored: bool,
}

impl BoardState {
    #[inline]
    pub(super) fn slot(&self, rank: usize, round: u64, len: usize) -> Option<*mut u8> {
        let start = slot(round) + if INLINE + len <= BODY { INLINE } else { BODY };
        self.host(rank, round).filter(|_| len <= SLOT_BYTES).map(|host| host.bytes(start, len))
    }

    /// The memory that holds the slot of `rank`. Neighbours trade slots on every other lap, so
    /// that a rank writes the cache lines that it last read, and already owns. Between distant
    /// cores that halves the time.
    #[inline]
    fn host(&self, rank: usize, round: u64) -> Option<&Mapping> {
        let (mesh, neighbour) = (self.mesh.as_ref()?, rank ^ (round / SLOTS as u64 % 2) as usize);
        mesh.mapping(rank).map(|own| mesh.mapping(neighbour).unwrap_or(own))
    }

    #[inline]
    pub(super) fn rouse(&mut self, members: &[usize], links: &mut Links) {
        if std::mem::take(&mut self.stored)
            && let Some(mesh) = &self.mesh
        {
            mesh.rouse(0..members.len(), members, links);
        }
    }
}

/// A task's view of its group's board. A method that returns `false` has the task asked again.
pub struct SharedScratch<'a> {
    context: &'a mut Context,
    links: &'a mut Links,
    stamp: &'a Stamp,
    activity: &'a mut Activity,
}

fn slot(round: u64) -> usize {
    FIRST_SLOT + (round % SLOTS as u64) as usize * STRIDE
}

fn signal(round: u64, phase: u8) -> u64 {
    1 + round * PHASES + u64::from(phase) % PHASES
}

impl<'a> SharedScratch<'a> {
    #[inline]
    pub(super) fn new(
        context: &'a mut Context,
        links: &'a mut Links,
        stamp: &'a Stamp,
        activity: &'a mut Activity,
    ) -> Self {
        Self { context, links, stamp, activity }
    }

    /// Takes the next `rounds` rounds, and returns the first. Call it in the first advance.
    #[inline]
    pub fn claim(&mut self, rounds: u64) -> u64 {
        self.context.board.claimed += rounds;
        self.context.board.claimed - rounds
    }

    /// Whether the board is mapped, and earlier calls have retired the rounds before `first`.
    #[inline]
    pub fn enter(&mut self, first: u64) -> Result<bool> {
        if self.context.board.retired < first {
            self.activity.polls = true;
            return Ok(false);
        }
        match &mut self.context.board.mesh {
            Some(mesh) => mesh.settle(self.links, self.activity),
            None => self.set_up(),
        }
    }

    #[cold]
    fn set_up(&mut self) -> Result<bool> {
        self.context.failure.clone().map_or(Ok(()), Err)?;
        let mesh = Mesh::new(self.context, self.links, 0, BOARD_BYTES)?;
        self.context.board.mesh.insert(mesh).settle(self.links, self.activity)
    }

    #[inline]
    fn mapping(&self, rank: usize) -> Result<&Mapping> {
        self.context.board.mesh.as_ref().and_then(|mesh| mesh.mapping(rank)).ok_or_else(unmapped)
    }

    /// The signal and the stamp of a slot.
    #[inline]
    fn header(&self, rank: usize, round: u64) -> Result<&[AtomicU64; 5]> {
        Ok(self.context.board.host(rank, round).ok_or_else(unmapped)?.words(slot(round)))
    }

    /// Whether this rank may write its slot for `round`.
    #[inline]
    pub fn acquire(&mut self, round: u64) -> Result<bool> {
        if round < self.context.board.free {
            return Ok(true);
        }
        let mut slowest = (u64::MAX, self.context.rank);
        for rank in 0..self.context.members.len() {
            slowest = slowest.min((self.mapping(rank)?.word(RETIRED).load(Acquire), rank));
        }
        self.context.board.free = slowest.0.saturating_add(SLOTS as u64);
        if round < self.context.board.free {
            return Ok(true);
        }
        self.activity.wait_for(self.context.members[slowest.1], self.links)
    }

    /// Publishes what this rank has written to its slot. Phases of a round ascend from zero.
    #[inline]
    pub fn signal(&mut self, round: u64, phase: u8) -> Result<()> {
        let [flag, stamp @ ..] = self.header(self.context.rank, round)?;
        for (word, value) in stamp.iter().zip(bytemuck::cast::<_, [u64; 4]>(*self.stamp)) {
            word.store(value, Relaxed);
        }
        flag.store(signal(round, phase), Release);
        prefetch::<true>(self.header(self.context.rank, round + 1)?);
        self.context.board.signalled = round;
        self.activity.signalled_first |= !self.activity.received;
        self.context.board.stored = true;
        self.activity.worked = true;
        Ok(())
    }

    /// Whether `rank` has signalled `phase` of `round`, in the same call as this rank's.
    #[inline]
    pub fn arrived(&mut self, rank: usize, round: u64, phase: u8) -> Result<bool> {
        let [flag, stamp @ ..] = self.header(rank, round)?;
        let peer = self.context.members[rank];
        if flag.load(Acquire) >= signal(round, phase) {
            let theirs: Stamp = bytemuck::cast(stamp.each_ref().map(|word| word.load(Relaxed)));
            if theirs == *self.stamp {
                // A peer that does not wait for this rank has probably gone on already.
                if self.context.board.signalled != round {
                    prefetch::<false>(self.header(rank, round + 1)?);
                }
                (self.activity.worked, self.activity.received) = (true, true);
                return Ok(true);
            }
            // If it is an earlier call that differed, the watchdog finds out which.
            self.context.compare(peer, &theirs)?;
            (self.activity.awaits, self.activity.disputed) = (Some(peer), true);
            return Ok(false);
        }
        self.activity.wait_for(peer, self.links)
    }

    /// Counts `len` bytes as read from the slot of `rank`.
    #[inline]
    pub fn count(&mut self, rank: usize, len: usize) {
        if let Some(&peer) = self.context.members.get(rank) {
            self.links.count_mapped(peer, len);
        }
    }

    /// Ends this rank's reading of the oldest round that it has not retired.
    #[inline]
    pub fn retire(&mut self) -> Result<()> {
        self.context.board.retired += 1;
        let retired = self.context.board.retired;
        if retired.is_multiple_of(RETIRE_EVERY) {
            self.mapping(self.context.rank)?.word(RETIRED).store(retired, Release);
            self.context.board.stored = true;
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
            .field("retired", &self.context.board.retired)
            .finish_non_exhaustive()
    }
}
