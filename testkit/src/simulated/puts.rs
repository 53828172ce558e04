//! Registration and puts on the simulated network.
//!
//! A put reads its source and writes its target late, a random piece at a time, whenever its sender
//! calls `released`. So it may overtake the byte stream, or fall behind it. A put to a buffer that
//! has been dropped breaks the pair, as it would on a network card.

use std::any::Any;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::{Arc, Weak};

use tenon_transport_core::{Buffer, Error, ErrorKind, Memory, Put, Register, Result};

use super::device::{SimulatedDevice, SimulatedPair};
use super::random::log_uniform;
use super::state::State;

/// The most puts that a pair has under way.
const DEPTH: usize = 3;

/// The puts of one end of a connection.
#[derive(Default)]
pub(super) struct Puts {
    under_way: VecDeque<PendingPut>,
    /// The bytes that it has taken from buffers.
    taken: u64,
    /// The bytes that the other end's puts have written here.
    landed: u64,
}

struct PendingPut {
    source: Memory,
    range: Range<usize>,
    target: Weak<Memory>,
    offset: usize,
    /// How many bytes were taken before the first of `range`.
    position: u64,
}

struct SimulatedBuffer {
    memory: Memory,
    /// `None` once it is revoked.
    reachable: Option<Arc<Memory>>,
    key: usize,
}

fn refused(what: &str) -> Error {
    Error::new(ErrorKind::Transport, format!("the simulated card refused {what}"))
}

fn memory_of<'a>(source: &'a dyn Buffer, range: &Range<usize>) -> Result<&'a Memory> {
    let memory = (source as &dyn Any).downcast_ref::<SimulatedBuffer>().map(|b| &b.memory);
    let within = |memory: &&Memory| range.start <= range.end && range.end <= memory.len();
    memory.filter(within).ok_or_else(|| refused("a source that is not registered"))
}

impl State {
    /// Moves the next piece of the oldest put from the end `from`, of at most `most` bytes.
    fn land_put(&mut self, from: usize, most: usize) -> Result<()> {
        let Some(to) = self.ends[from].peer else { return Ok(()) };
        let closed = self.ends[to].closed;
        let under_way = &mut self.ends[from].puts.under_way;
        let Some(put) = under_way.front_mut() else { return Ok(()) };
        let len = most.min(put.range.len());
        let fits = |target: &Arc<Memory>| put.offset.saturating_add(len) <= target.len();
        let target = put.target.upgrade().filter(|target| !closed && fits(target));
        let target = target.ok_or_else(|| refused("a put that its target does not allow"))?;
        // SAFETY: both are in bounds, and they are registered for just this.
        unsafe {
            target.as_ptr().add(put.offset).copy_from(put.source.as_ptr().add(put.range.start), len)
        };
        (put.range.start, put.offset) = (put.range.start + len, put.offset + len);
        put.position += len as u64;
        if put.range.is_empty() {
            under_way.pop_front();
        }
        self.ends[to].puts.landed += len as u64;
        self.injected.bytes_put += len as u64;
        self.mark_ready(to);
        self.mark_ready(from);
        Ok(())
    }
}

// SAFETY: `memory` never changes, and only puts that bear the key reach it.
unsafe impl Buffer for SimulatedBuffer {
    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn remote_key(&self) -> Vec<u8> {
        self.key.to_le_bytes().into()
    }

    fn revoke(&mut self) -> Result<()> {
        self.reachable = None;
        Ok(())
    }
}

// SAFETY: a put holds on to both memories while it copies, and finds its target by key.
unsafe impl Register for SimulatedDevice {
    fn register(&mut self, memory: &Memory) -> Result<Box<dyn Buffer>> {
        if !memory.is_host() && !self.network.lock().reaches_devices {
            return Err(refused("memory that the CPU cannot reach"));
        }
        let (reachable, buffers) = (Arc::new(memory.clone()), &mut self.network.lock().buffers);
        buffers.push(Arc::downgrade(&reachable));
        let (memory, key) = (memory.clone(), buffers.len() - 1);
        Ok(Box::new(SimulatedBuffer { memory, reachable: Some(reachable), key }))
    }
}

// SAFETY: bytes are counted once they have been copied, and only under the network's lock, while
// both ends are open.
unsafe impl Put for SimulatedPair {
    fn try_send_from(&mut self, source: &dyn Buffer, range: Range<usize>) -> Result<usize> {
        let memory = memory_of(source, &range)?;
        if !memory.is_host() {
            return Err(refused("an accelerator's memory in the stream"));
        }
        let start = memory.as_ptr().wrapping_add(range.start);
        // SAFETY: the bytes are in bounds, and the caller lends them to be read.
        let bytes = unsafe { std::slice::from_raw_parts(start, range.len()) };
        let mut state = self.network.lock();
        let count = state.send(self.end, &[IoSlice::new(bytes)]);
        state.ends[self.end].puts.taken += count as u64;
        Ok(count)
    }

    fn try_put(
        &mut self,
        source: &dyn Buffer,
        range: Range<usize>,
        remote_key: &[u8],
        offset: usize,
    ) -> Result<usize> {
        let (source, mut state) = (memory_of(source, &range)?.clone(), self.network.lock());
        if state.ends[self.end].puts.under_way.len() == DEPTH {
            return state.land_put(self.end, usize::MAX).map(|()| 0);
        }
        let key = remote_key.try_into().map(usize::from_le_bytes);
        let target = key.ok().and_then(|key| state.buffers.get(key)).cloned().unwrap_or_default();
        let len = range.len().min(log_uniform(&mut self.rng, 6, 22));
        let (puts, range) = (&mut state.ends[self.end].puts, range.start..range.start + len);
        puts.under_way.push_back(PendingPut {
            source,
            range,
            target,
            offset,
            position: puts.taken,
        });
        puts.taken += len as u64;
        state.mark_ready(self.end);
        Ok(len)
    }

    fn released(&mut self) -> Result<u64> {
        let mut state = self.network.lock();
        state.land_put(self.end, log_uniform(&mut self.rng, 0, 20))?;
        let puts = &state.ends[self.end].puts;
        Ok(puts.under_way.front().map_or(puts.taken, |put| put.position))
    }

    fn landed(&mut self) -> Result<u64> {
        Ok(self.network.lock().ends[self.end].puts.landed)
    }
}
