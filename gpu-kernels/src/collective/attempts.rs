//! Carries out a call that was run or started, by launching its kernel until it is complete.
//!
//! Such a kernel never waits long for a peer: it gives up, keeps its place, and is launched again.
//! So a request that is in flight holds up no stream, no hardware queue and no free, and its deadline
//! and its cancellation are the engine's, as on the host.

use tenon_engine::Io;
use tenon_transport_core::Result;

use super::connection::{Purpose, Scope};
use super::kernels::Job;
use super::state::State;
use crate::runtime::Event;
use crate::{Gpu, Stream};

/// Where the caller's streams were at a call, until they have got there.
pub(super) struct Marks(Vec<Event>);

impl Marks {
    pub(super) fn new<'a>(streams: impl IntoIterator<Item = &'a Stream>) -> Result<Self> {
        let mark = |stream: &Stream| {
            let event = Event::new(stream.gpu())?;
            event.record(stream).map(|()| event)
        };
        streams.into_iter().map(mark).collect::<Result<_>>().map(Self)
    }

    /// Whether the caller's memory may be touched yet.
    pub(super) fn are_reached(&mut self) -> Result<bool> {
        while let Some(mark) = self.0.last() {
            if !mark.is_done()? {
                return Ok(false);
            }
            self.0.pop();
        }
        Ok(true)
    }

    /// What to tell a caller who has timed out, if its own stream is the cause.
    pub(super) fn cause(&self) -> Option<&'static str> {
        let is_behind = self.0.iter().any(|mark| matches!(mark.is_done(), Ok(false)));
        is_behind.then_some("its own GPU has not run what was queued on the stream before the call")
    }
}

/// One call's launches. Dropping it waits for the last.
pub(super) struct Attempts {
    place: (Scope, Purpose),
    /// How many calls of its sequence that were run or started come before it.
    turn: u64,
    job: Job,
    multiprocessors: u32,
    /// The call's id in its sequence, from the first launch on.
    id: Option<u64>,
    end: Event,
    is_running: bool,
    /// The member that the last launch waited for.
    awaited: Option<usize>,
    /// A member that had left the job before the last launch began.
    absent: Option<usize>,
}

impl Attempts {
    pub(super) fn new(
        place: (Scope, Purpose),
        turn: u64,
        job: Job,
        (gpu, multiprocessors): (&Gpu, u32),
    ) -> Result<Self> {
        let (id, is_running, awaited, absent) = Default::default();
        let end = Event::new(gpu)?;
        Ok(Self { place, turn, job, multiprocessors, id, end, is_running, awaited, absent })
    }

    /// Whether its kernel has been launched yet.
    pub(super) fn has_begun(&self) -> bool {
        self.id.is_some()
    }

    /// Returns whether the call is complete. It never blocks.
    ///
    /// # Safety
    /// The job's buffers must outlive `self`.
    pub(super) unsafe fn advance(&mut self, state: &mut State, io: &mut Io<'_>) -> Result<bool> {
        let (scope, purpose) = self.place;
        let connection = state.connection(scope)?;
        if connection.poll()?.is_none() || connection.turns[purpose.index()].ended != self.turn {
            return Ok(false);
        }
        let Some(established) = &mut connection.established else { return Ok(false) };
        let sequence = &mut established.sequences[purpose.index()];
        if self.is_running && !self.end.is_done()? {
            self.awaited.into_iter().for_each(|peer| drop(io.wait_for(peer)));
            return Ok(false);
        }
        if let (true, Some(id)) = (std::mem::take(&mut self.is_running), self.id) {
            let Some(rank) = sequence.awaited_by(id) else {
                connection.turns[purpose.index()].ended += 1;
                return Ok(true);
            };
            self.awaited = connection.members.get(rank).copied();
            if sequence.has_moved() {
                // The peers are at work, so the thread must not sleep for long between launches.
                io.yield_now();
            }
        }
        // After a fault, the channel's watchdog fails the group, which ends the task.
        if established.channel.fault().is_some() {
            return Ok(false);
        }
        if let Some(peer) = self.awaited
            && let Err(error) = io.wait_for(peer)
            // The peer may have done its part just before it left, so look once more.
            && self.absent.replace(peer) == Some(peer)
        {
            return Err(error);
        }
        let id = match self.id {
            Some(id) => id,
            None if sequence.is_idle()? => *self.id.insert(sequence.next_id()),
            None => return Ok(false),
        };
        let (stream, fill) = (&sequence.stream, |attempt| sequence.yielding(attempt, id));
        // SAFETY: dropping `self` waits for the kernel, as does dropping the connection.
        unsafe { established.kernels.launch(stream, self.multiprocessors, &self.job, fill) }?;
        self.is_running = true;
        self.end.record(stream).map(|()| false)
    }
}

impl Drop for Attempts {
    fn drop(&mut self) {
        if self.is_running {
            // After an error the context is dead, and nothing is running either.
            let _ = self.end.synchronize();
        }
    }
}
