//! One group's buffers on one accelerator, and what it knows of the way to each peer.
//!
//! The staging buffers have slots for chunks going out and for chunks coming in. Each slot is a
//! stretch of the accelerator's memory, one of pinned memory, and a queue. All calls share them,
//! and cannot deadlock over them: an inbound slot is taken only for work that waits for nothing
//! else, and an outbound one only for a receiver that waits for nothing but an inbound slot.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rustc_hash::FxHashMap;
use tenon_cpu_kernels::DType;
use tenon_engine::{Communicator, Registration};
use tenon_transport_core::{Memory, Result};

use super::{Compute, HANDLE, Queue, Routine};
use crate::executor::Span;

/// The slots in each direction, and the size of each.
const SLOTS: usize = 8;
const SLOT_BYTES: usize = 1 << 20;
const BYTES: usize = 2 * SLOTS * SLOT_BYTES;
/// Chunks are cut at multiples of this, which keeps elements whole and accesses wide.
const GRAIN: usize = 16;

/// How a GPU's memory travels between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum DevicePath {
    /// The receiver's GPU reads the sender's memory, which it has mapped by CUDA IPC.
    Ipc,
    /// The sender's card writes from one GPU's memory into the other's.
    GpuDirect,
    /// Through pinned memory on both hosts, and the pair's transport.
    Staged,
}

impl DevicePath {
    pub(super) const ALL: [Self; 3] = [Self::Ipc, Self::GpuDirect, Self::Staged];
}

impl fmt::Display for DevicePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ipc => "ipc",
            Self::GpuDirect => "gpudirect",
            Self::Staged => "staged",
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Out,
    In,
}

/// The right to one stretch of the staging buffers. One that is not given back belongs to a call that
/// failed, and so to a group that makes no more.
pub(super) struct Slot {
    pub(super) index: usize,
    pub(super) queue: Box<dyn Queue>,
}

/// What a sender can offer, and a receiver picks from.
#[derive(Clone, Copy)]
pub(super) struct Reach {
    pub(super) handle: Option<[u8; HANDLE]>,
    pub(super) registered: bool,
}

pub(crate) struct StagingBuffers {
    state: Mutex<State>,
    _registrations: Vec<Registration>,
    pub(crate) compute: Arc<dyn Compute>,
    pub(super) members: Arc<[usize]>,
    pub(super) reach: Reach,
    /// The most bytes of a message that go through a slot at once. The same on all ranks.
    pub(super) chunk: usize,
    rank: usize,
    memory: Memory,
    pinned: (Memory, u64),
    /// For each member, whether it is on this node, and whether its transport can put.
    near: Vec<bool>,
    puts: Vec<bool>,
}

#[derive(Default)]
struct State {
    free: [Vec<Slot>; 2],
    /// Peers' staging buffers, once the threads that map them are done.
    mapped: FxHashMap<usize, Arc<OnceLock<Option<Memory>>>>,
    paths: FxHashMap<usize, DevicePath>,
    routines: FxHashMap<DType, Routine>,
    serial: u32,
    scratch: Option<Memory>,
    /// The calls that need scratch memory, oldest first. Only that one has it.
    turns: VecDeque<u32>,
}

impl StagingBuffers {
    pub(crate) fn open(compute: Arc<dyn Compute>, communicator: &Communicator) -> Result<Self> {
        let (members, rank, puts) =
            (communicator.members().clone(), communicator.rank(), communicator.put_peers()?);
        let node = |member| communicator.topology().node(member);
        let near = members.iter().map(|&member| node(member) == node(members[rank])).collect();
        let has_card = puts.contains(&true);
        let (exported, pinned) = (compute.export(BYTES, has_card)?, compute.pin(BYTES)?);

        let instead = |what: &str, error| tracing::info!("{what}, so it may be staged: {error}");
        let direct = has_card
            .then(|| compute.flush().and_then(|()| communicator.register(&exported.memory)));
        let direct = direct.and_then(|direct| {
            direct.map_err(|error| instead("no card can reach GPU memory", error)).ok()
        });
        let handle = exported.handle.map_err(|error| instead("GPU memory cannot be shared", error));
        let reach = Reach { handle: handle.ok(), registered: direct.is_some() };
        // Unless pinned memory is registered too, staging merely costs another copy.
        let mut registrations = communicator.register(&pinned.0).unwrap_or_default();
        registrations.extend(direct.into_iter().flatten());

        let slots = |first: usize| -> Result<Vec<Slot>> {
            let queues = (first..).zip(compute.queues(SLOTS)?);
            Ok(queues.map(|(index, queue)| Slot { index, queue }).collect())
        };
        let state = State { free: [slots(0)?, slots(SLOTS)?], ..State::default() };
        let segment = communicator.settings().segment_size().unwrap_or(SLOT_BYTES);
        Ok(Self {
            state: Mutex::new(state),
            _registrations: registrations,
            chunk: segment.next_multiple_of(GRAIN).min(SLOT_BYTES),
            memory: exported.memory,
            compute,
            members,
            reach,
            rank,
            pinned,
            near,
            puts,
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The reductions of `dtype`, which block the first time.
    pub(crate) fn routine(&self, dtype: DType) -> Result<Routine> {
        if let Some(routine) = self.state().routines.get(&dtype) {
            return Ok(routine.clone());
        }
        let routine = self.compute.routine(dtype)?;
        self.state().routines.insert(dtype, routine.clone());
        Ok(routine)
    }

    /// A number that no other message or call in flight has.
    pub(super) fn serial(&self) -> u32 {
        let mut state = self.state();
        state.serial = state.serial.wrapping_add(1);
        state.serial
    }

    pub(super) fn take(&self, direction: Direction) -> Option<Slot> {
        self.state().free[direction as usize].pop()
    }

    pub(super) fn give_back(&self, slot: Slot) {
        self.state().free[slot.index / SLOTS].push(slot);
    }

    /// The accelerator's address of the part of a slot that `path` uses.
    pub(super) fn address(&self, slot: &Slot, path: DevicePath) -> u64 {
        let start =
            if path == DevicePath::Staged { self.pinned.1 } else { whole(&self.memory).address() };
        start + (slot.index * SLOT_BYTES) as u64
    }

    /// The host's view of the first `len` bytes of a slot's pinned part.
    pub(super) fn pinned(&self, slot: &Slot, len: usize) -> Span {
        whole(&self.pinned.0).part(slot.index * SLOT_BYTES, len)
    }

    /// The address of an outbound slot of `peer`, if it has such a slot and is mapped.
    pub(super) fn mapped(&self, peer: usize, index: usize) -> Option<u64> {
        let staging = match peer == self.rank {
            true => whole(&self.memory),
            false => whole(self.state().mapped.get(&peer)?.get()?.as_ref()?),
        };
        (index < SLOTS).then(|| staging.address() + (index * SLOT_BYTES) as u64)
    }

    /// The best path from `peer`, or `None` while its memory is being mapped.
    pub(super) fn choose(&self, peer: usize, theirs: &Reach) -> Result<Option<DevicePath>> {
        let is_mapped = match theirs.handle {
            _ if peer == self.rank => Some(true),
            Some(handle) if self.near[peer] => self.map(peer, handle)?,
            _ => Some(false),
        };
        Ok(is_mapped.map(|is_mapped| match is_mapped {
            true => DevicePath::Ipc,
            false if theirs.registered && self.can_put(peer) => DevicePath::GpuDirect,
            false => DevicePath::Staged,
        }))
    }

    pub(super) fn can_put(&self, peer: usize) -> bool {
        self.reach.registered && self.puts[peer]
    }

    /// Whether the staging buffers of `peer` could be mapped, once that is known.
    fn map(&self, peer: usize, handle: [u8; HANDLE]) -> Result<Option<bool>> {
        let mut state = self.state();
        if let Some(mapped) = state.mapped.get(&peer) {
            return Ok(mapped.get().map(Option::is_some));
        }
        let (mapped, compute, member) =
            (Arc::new(OnceLock::new()), self.compute.clone(), self.members[peer]);
        state.mapped.insert(peer, mapped.clone());
        std::thread::Builder::new().name("tenon-map".into()).spawn(move || {
            let memory = compute.import(&handle).inspect_err(|error| {
                tracing::info!("the GPU memory of rank {member} cannot be mapped: {error}");
            });
            drop(mapped.set(memory.ok().filter(|memory| memory.len() >= BYTES)));
        })?;
        Ok(None)
    }

    pub(super) fn note_path(&self, peer: usize, path: DevicePath) {
        if self.state().paths.insert(peer, path).is_none() {
            tracing::info!(
                "GPU memory and rank {} are joined by the {path} path",
                self.members[peer]
            );
        }
    }

    pub(crate) fn path(&self, peer: usize) -> Option<DevicePath> {
        self.state().paths.get(&peer).copied()
    }

    /// Scratch memory of at least `len` bytes, and a place in the line for it. Ranks make their
    /// collectives in one order, so the oldest that is incomplete never waits in any line.
    pub(super) fn reserve(self: &Arc<Self>, len: usize) -> Result<(Memory, Turn)> {
        let kept = self.state().scratch.clone().filter(|scratch| scratch.len() >= len);
        let scratch = match kept {
            Some(scratch) => scratch,
            None => self.compute.allocate(len.next_power_of_two().max(SLOT_BYTES))?,
        };
        let turn = self.serial();
        // Freeing blocks, so what was outgrown goes after the lock.
        let _outgrown = self.state().scratch.replace(scratch.clone());
        self.state().turns.push_back(turn);
        Ok((scratch, Turn(self.clone(), turn)))
    }
}

/// A place in the line for scratch memory.
pub(super) struct Turn(Arc<StagingBuffers>, u32);

impl Turn {
    pub(super) fn has_come(&self) -> bool {
        self.0.state().turns.front() == Some(&self.1)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.state().turns.retain(|&other| other != self.1);
    }
}

pub(super) fn whole(memory: &Memory) -> Span {
    Span::new(memory.as_ptr(), memory.len())
}
