//! The two ends of one message between accelerators.
//!
//! The sender *offers* the message, under the call's own tag, with the ways in which its staging
//! buffers can be reached.
//! The receiver *answers* with the path, so the two always agree, and need no set-up. Then
//! the sender copies each chunk into a slot and says that it is *ready*. By IPC the receiver reads
//! that slot and says that it is *taken*; otherwise the *payload* travels into a slot of its own.
//!
//! A slot joins its flow before work is queued on it, so that an error does not drop it, and wait for
//! that work, under the engine's lock. The `unsafe` blocks rest on the invariants of the host's
//! executor.

use std::collections::VecDeque;

use tenon_engine::Io;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::DevicePath;
use super::staging::{Direction, Reach, Slot, StagingBuffers};
use super::task::TaskState;
use super::transfers::{Body, Note, Ticket};
use crate::executor::Span;

/// The most chunks that one flow has under way.
const DEPTH: usize = 4;
/// The bits of an offer's code.
const SHARED: u32 = 1;
const REGISTERED: u32 = 2;

#[derive(Clone, Copy)]
enum Kind {
    Answer,
    Ready,
    Payload,
    Taken,
}

/// What both ends know of a message once it is offered.
#[derive(Clone, Copy)]
struct Message {
    peer: usize,
    serial: u32,
    /// This end's bytes.
    span: Span,
}

impl Message {
    /// A tag that is no caller's and no plan's.
    fn tag(&self, kind: Kind, chunk: usize) -> u64 {
        1 << 62 | u64::from(self.serial) << 30 | (chunk as u64 % (1 << 28)) << 2 | kind as u64
    }

    fn chunks(&self, staging: &StagingBuffers) -> usize {
        self.span.len().div_ceil(staging.chunk)
    }

    fn chunk(&self, staging: &StagingBuffers, index: usize) -> Span {
        let offset = index * staging.chunk;
        self.span.part(offset, staging.chunk.min(self.span.len() - offset))
    }

    /// How a chunk crosses from one slot to another.
    fn payload(&self, staging: &StagingBuffers, chunk: &Chunk, path: DevicePath) -> Body {
        let len = self.chunk(staging, chunk.index).len();
        match path {
            DevicePath::Staged => Body::Pinned(staging.pinned(&chunk.slot, len)),
            _ => Body::Placed(Span::at(staging.address(&chunk.slot, path), len)),
        }
    }
}

struct Chunk {
    index: usize,
    slot: Slot,
    /// The transfer that it waits for, or `None` while it waits for its queue.
    ticket: Option<Ticket>,
}

#[derive(Clone, Copy)]
enum Route {
    Asked(Ticket),
    Agreed(DevicePath),
    /// The message is empty, so its offer says everything.
    Needless,
}

pub(super) struct Sending {
    message: Message,
    route: Route,
    started: usize,
    chunks: VecDeque<Chunk>,
}

impl Sending {
    pub(super) fn start(
        state: &mut TaskState,
        io: &mut Io<'_>,
        peer: usize,
        tag: u64,
        span: Span,
    ) -> Result<Self> {
        let message = Message { peer, serial: state.staging.serial(), span };
        let Reach { handle, registered } = state.staging.reach;
        let offer = Note {
            len: span.len() as u64,
            serial: message.serial,
            code: handle.map_or(0, |_| SHARED) | if registered { REGISTERED } else { 0 },
            handle: handle.unwrap_or([0; _]),
        };
        state.transfers.tell(io, peer, tag, offer)?;
        let route = match span.len() {
            0 => Route::Needless,
            _ => Route::Asked(state.listen(io, Some(peer), message.tag(Kind::Answer, 0))?),
        };
        Ok(Self { message, route, started: 0, chunks: VecDeque::new() })
    }

    /// Returns whether the message has been sent.
    pub(super) fn advance(&mut self, state: &mut TaskState, io: &mut Io<'_>) -> Result<bool> {
        let (message, peer) = (self.message, self.message.peer);
        let path = match self.route {
            Route::Needless => return Ok(true),
            Route::Agreed(path) => path,
            Route::Asked(ticket) => {
                let Some((_, answer)) = state.transfers.collect(ticket) else { return Ok(false) };
                let path = DevicePath::ALL.get(answer.code as usize).copied();
                let path = path
                    .filter(|&path| path != DevicePath::GpuDirect || state.staging.can_put(peer));
                let path =
                    path.ok_or_else(|| violation(state, peer, "a path that was not offered"))?;
                state.staging.note_path(peer, path);
                self.route = Route::Agreed(path);
                path
            }
        };
        for chunk in self.chunks.iter_mut().filter(|chunk| chunk.ticket.is_none()) {
            if !state.is_idle(&mut chunk.slot)? {
                break;
            }
            let tag = |kind| message.tag(kind, chunk.index);
            state.transfers.tell(io, peer, tag(Kind::Ready), Note::of(chunk.slot.index))?;
            chunk.ticket = Some(match path {
                DevicePath::Ipc => state.listen(io, Some(peer), tag(Kind::Taken))?,
                _ => state.transfers.send(
                    io,
                    peer,
                    tag(Kind::Payload),
                    message.payload(&state.staging, chunk, path),
                )?,
            });
        }
        while let Some(ticket) = self.chunks.front().and_then(|chunk| chunk.ticket)
            && state.transfers.collect(ticket).is_some()
            && let Some(chunk) = self.chunks.pop_front()
        {
            state.give_back(chunk.slot);
        }
        let all = message.chunks(&state.staging);
        while self.started < all
            && self.chunks.len() < DEPTH
            && state.may_begin()?
            && let Some(slot) = state.take(Direction::Out)
        {
            let (into, from) =
                (state.staging.address(&slot, path), message.chunk(&state.staging, self.started));
            self.chunks.push_back(Chunk { index: self.started, slot, ticket: None });
            self.started += 1;
            let newest = self.chunks.len() - 1;
            // SAFETY: the executor's invariants, and the slot is this chunk's.
            unsafe { self.chunks[newest].slot.queue.copy(into, from.address(), from.len()) }?;
        }
        Ok(self.started == all && self.chunks.is_empty())
    }
}

pub(super) struct Receiving {
    /// Until the offer comes, its span is all the room that there is.
    message: Message,
    /// What the message is reduced with, if anything.
    with: Option<Span>,
    stage: Stage,
    started: usize,
    chunks: VecDeque<Chunk>,
}

enum Stage {
    Posted(Ticket),
    Offered(Box<Reach>),
    /// For word that the next chunk is ready.
    Listening(DevicePath, Ticket),
    /// The next chunk is in that slot of the sender's, and needs one here.
    Ready(DevicePath, usize),
    /// Every chunk has a slot.
    Draining(DevicePath),
    Empty,
}

impl Receiving {
    pub(super) fn start(
        state: &mut TaskState,
        io: &mut Io<'_>,
        (from, tag): (Option<usize>, u64),
        with: Option<Span>,
        into: Span,
    ) -> Result<Self> {
        let (message, stage) = (
            Message { peer: 0, serial: 0, span: into },
            Stage::Posted(state.listen(io, from, tag)?),
        );
        Ok(Self { message, with, stage, started: 0, chunks: VecDeque::new() })
    }

    /// The sender, and how many bytes it sent.
    pub(super) fn outcome(&self) -> (usize, usize) {
        (self.message.peer, self.message.span.len())
    }

    /// Returns whether the message has been received.
    pub(super) fn advance(&mut self, state: &mut TaskState, io: &mut Io<'_>) -> Result<bool> {
        if let Stage::Listening(path, _) | Stage::Ready(path, _) | Stage::Draining(path) =
            self.stage
        {
            self.carry_on(state, io, path)?;
        }
        while let Some(stage) = self.next_stage(state, io)? {
            self.stage = stage;
        }
        Ok(matches!(self.stage, Stage::Draining(_) | Stage::Empty) && self.chunks.is_empty())
    }

    fn next_stage(&mut self, state: &mut TaskState, io: &mut Io<'_>) -> Result<Option<Stage>> {
        let (message, peer) = (self.message, self.message.peer);
        let path = match self.stage {
            Stage::Posted(ticket) => {
                let offered = state.transfers.collect(ticket);
                return offered
                    .map(|(sender, offer)| self.accept(state, io, sender, &offer))
                    .transpose();
            }
            Stage::Offered(ref reach) => {
                let Some(path) = state.choose(peer, reach)? else { return Ok(None) };
                state.transfers.tell(
                    io,
                    peer,
                    message.tag(Kind::Answer, 0),
                    Note::of(path as usize),
                )?;
                path
            }
            Stage::Listening(path, ticket) => {
                let ready = state.transfers.collect(ticket);
                return Ok(ready.map(|(_, note)| Stage::Ready(path, note.code as usize)));
            }
            Stage::Ready(path, theirs) if self.chunks.len() < DEPTH => {
                let Some(slot) = state.take(Direction::In) else { return Ok(None) };
                self.fetch(state, io, path, (theirs, slot))?;
                path
            }
            Stage::Ready(..) | Stage::Draining(_) | Stage::Empty => return Ok(None),
        };
        if self.started == message.chunks(&state.staging) {
            return Ok(Some(Stage::Draining(path)));
        }
        let ready = state.listen(io, Some(peer), message.tag(Kind::Ready, self.started))?;
        Ok(Some(Stage::Listening(path, ready)))
    }

    /// Takes up the offer of the world's rank `sender`.
    fn accept(
        &mut self,
        state: &TaskState,
        io: &Io<'_>,
        sender: usize,
        offer: &Note,
    ) -> Result<Stage> {
        let peer = state.staging.members.iter().position(|&member| member == sender);
        let peer = peer.ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "a rank outside the group sent to it")
        })?;
        let room = self.message.span.len() as u64;
        if offer.len > room || (state.is_collective && offer.len < room) {
            let elements = |bytes: u64| bytes / state.element_size.max(1) as u64;
            let sent = format!("sent {} elements", elements(offer.len));
            let wanted = format!("passed a buffer for {}", elements(room));
            return Err(io.mismatch(peer, &sent, &wanted, "make the counts agree"));
        }
        let span = self.message.span.part(0, offer.len as usize);
        self.message = Message { peer, serial: offer.serial, span };
        let handle = (offer.code & SHARED != 0).then_some(offer.handle);
        let reach = Reach { handle, registered: offer.code & REGISTERED != 0 };
        Ok(if offer.len == 0 { Stage::Empty } else { Stage::Offered(Box::new(reach)) })
    }

    /// Starts to bring the next chunk out of the sender's slot numbered `theirs`.
    fn fetch(
        &mut self,
        state: &mut TaskState,
        io: &mut Io<'_>,
        path: DevicePath,
        (theirs, slot): (usize, Slot),
    ) -> Result<()> {
        let (message, newest) = (self.message, self.chunks.len());
        self.chunks.push_back(Chunk { index: self.started, slot, ticket: None });
        self.started += 1;
        if path == DevicePath::Ipc {
            let from = state.staging.mapped(message.peer, theirs);
            let from =
                from.ok_or_else(|| violation(state, message.peer, "a slot that it lacks"))?;
            return self.unpack(state, newest, from);
        }
        let chunk = &mut self.chunks[newest];
        let (tag, body) =
            (message.tag(Kind::Payload, chunk.index), message.payload(&state.staging, chunk, path));
        chunk.ticket = Some(state.transfers.recv(io, Some(message.peer), tag, body)?);
        Ok(())
    }

    /// Unpacks the chunks that have arrived, and lets go of those that are unpacked.
    fn carry_on(&mut self, state: &mut TaskState, io: &mut Io<'_>, path: DevicePath) -> Result<()> {
        for at in 0..self.chunks.len() {
            let chunk = &mut self.chunks[at];
            if chunk.ticket.take_if(|ticket| state.transfers.collect(*ticket).is_some()).is_some() {
                if path == DevicePath::GpuDirect {
                    state.staging.compute.flush()?;
                }
                let from = state.staging.address(&chunk.slot, path);
                self.unpack(state, at, from)?;
            }
        }
        while let Some(Chunk { slot, ticket: None, .. }) = self.chunks.front_mut()
            && state.is_idle(slot)?
            && let Some(Chunk { index, slot, .. }) = self.chunks.pop_front()
        {
            state.give_back(slot);
            if path == DevicePath::Ipc {
                state.transfers.tell(
                    io,
                    self.message.peer,
                    self.message.tag(Kind::Taken, index),
                    Note::of(0),
                )?;
            }
        }
        Ok(())
    }

    /// Queues the copy or the reduction of the chunk `at` in the line, whose bytes are at `from`.
    fn unpack(&mut self, state: &mut TaskState, at: usize, from: u64) -> Result<()> {
        let Chunk { index, slot, .. } = &mut self.chunks[at];
        let into = self.message.chunk(&state.staging, *index);
        state.polls = true;
        // SAFETY: the executor's invariants, and the slot at `from` is this chunk's until its queue
        // is idle.
        unsafe {
            match self.with {
                None => slot.queue.copy(into.address(), from, into.len()),
                Some(with) => {
                    let with = with.part(*index * state.staging.chunk, into.len());
                    state.fold(slot, &[with.address(), from], into, false)
                }
            }
        }
    }
}

#[cold]
fn violation(state: &TaskState, peer: usize, what: &str) -> Error {
    let peer = state.staging.members[peer];
    let message = format!("rank {peer} named {what}; check that all ranks run the same Tenon");
    Error::new(ErrorKind::Protocol, message).blaming([peer])
}
