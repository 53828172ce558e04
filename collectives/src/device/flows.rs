//! The two ends of one message between accelerators.
//!
//! The sender *offers* the message, under the call's own tag, with the ways in which its port can be
//! reached. The receiver *answers* with the path, so the two always agree, and need no set-up. Then
//! the sender copies each parcel into a slot and says that it is *ready*. By IPC the receiver reads
//! that slot and says that it is *taken*; otherwise the *payload* travels into a slot of its own.
//!
//! A slot joins its flow before work is queued on it, so that an error does not drop it, and wait for
//! that work, under the engine's lock. The `unsafe` blocks rest on "the rules" of the host's executor.

use std::collections::VecDeque;

use tenon_engine::Io;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::DevicePath;
use super::mail::{Body, Note, Ticket};
use super::port::{Direction, Port, Reach, Slot};
use super::task::Shop;
use crate::executor::Span;

/// The most parcels that one flow has under way.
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
    fn tag(&self, kind: Kind, parcel: usize) -> u64 {
        1 << 62 | u64::from(self.serial) << 30 | (parcel as u64 % (1 << 28)) << 2 | kind as u64
    }

    fn parcels(&self, port: &Port) -> usize {
        self.span.len().div_ceil(port.parcel)
    }

    fn parcel(&self, port: &Port, index: usize) -> Span {
        let offset = index * port.parcel;
        self.span.part(offset, port.parcel.min(self.span.len() - offset))
    }

    /// How a parcel crosses from one slot to another.
    fn payload(&self, port: &Port, parcel: &Parcel, path: DevicePath) -> Body {
        let len = self.parcel(port, parcel.index).len();
        match path {
            DevicePath::Staged => Body::Pinned(port.pinned(&parcel.slot, len)),
            _ => Body::Placed(Span::at(port.address(&parcel.slot, path), len)),
        }
    }
}

struct Parcel {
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
    parcels: VecDeque<Parcel>,
}

impl Sending {
    pub(super) fn start(
        shop: &mut Shop,
        io: &mut Io<'_>,
        peer: usize,
        tag: u64,
        span: Span,
    ) -> Result<Self> {
        let message = Message { peer, serial: shop.port.serial(), span };
        let Reach { handle, registered } = shop.port.reach;
        let offer = Note {
            len: span.len() as u64,
            serial: message.serial,
            code: handle.map_or(0, |_| SHARED) | if registered { REGISTERED } else { 0 },
            handle: handle.unwrap_or([0; _]),
        };
        shop.mail.tell(io, peer, tag, offer)?;
        let route = match span.len() {
            0 => Route::Needless,
            _ => Route::Asked(shop.listen(io, Some(peer), message.tag(Kind::Answer, 0))?),
        };
        Ok(Self { message, route, started: 0, parcels: VecDeque::new() })
    }

    /// Returns whether the message has been sent.
    pub(super) fn advance(&mut self, shop: &mut Shop, io: &mut Io<'_>) -> Result<bool> {
        let (message, peer) = (self.message, self.message.peer);
        let path = match self.route {
            Route::Needless => return Ok(true),
            Route::Agreed(path) => path,
            Route::Asked(ticket) => {
                let Some((_, answer)) = shop.mail.collect(ticket) else { return Ok(false) };
                let path = DevicePath::ALL.get(answer.code as usize).copied();
                let path =
                    path.filter(|&path| path != DevicePath::GpuDirect || shop.port.can_put(peer));
                let path =
                    path.ok_or_else(|| violation(shop, peer, "a path that was not offered"))?;
                shop.port.note_path(peer, path);
                self.route = Route::Agreed(path);
                path
            }
        };
        for parcel in self.parcels.iter_mut().filter(|parcel| parcel.ticket.is_none()) {
            if !shop.is_idle(&mut parcel.slot)? {
                break;
            }
            let tag = |kind| message.tag(kind, parcel.index);
            shop.mail.tell(io, peer, tag(Kind::Ready), Note::of(parcel.slot.index))?;
            parcel.ticket = Some(match path {
                DevicePath::Ipc => shop.listen(io, Some(peer), tag(Kind::Taken))?,
                _ => shop.mail.send(
                    io,
                    peer,
                    tag(Kind::Payload),
                    message.payload(&shop.port, parcel, path),
                )?,
            });
        }
        while let Some(ticket) = self.parcels.front().and_then(|parcel| parcel.ticket)
            && shop.mail.collect(ticket).is_some()
            && let Some(parcel) = self.parcels.pop_front()
        {
            shop.give_back(parcel.slot);
        }
        let all = message.parcels(&shop.port);
        while self.started < all
            && self.parcels.len() < DEPTH
            && shop.may_begin()?
            && let Some(slot) = shop.take(Direction::Out)
        {
            let (into, from) =
                (shop.port.address(&slot, path), message.parcel(&shop.port, self.started));
            self.parcels.push_back(Parcel { index: self.started, slot, ticket: None });
            self.started += 1;
            let newest = self.parcels.len() - 1;
            // SAFETY: the rules, and the slot is this parcel's.
            unsafe { self.parcels[newest].slot.queue.copy(into, from.address(), from.len()) }?;
        }
        Ok(self.started == all && self.parcels.is_empty())
    }
}

pub(super) struct Receiving {
    /// Until the offer comes, its span is all the room that there is.
    message: Message,
    /// What the message is reduced with, if anything.
    with: Option<Span>,
    stage: Stage,
    started: usize,
    parcels: VecDeque<Parcel>,
}

enum Stage {
    Posted(Ticket),
    Offered(Box<Reach>),
    /// For word that the next parcel is ready.
    Listening(DevicePath, Ticket),
    /// The next parcel is in that slot of the sender's, and needs one here.
    Ready(DevicePath, usize),
    /// Every parcel has a slot.
    Draining(DevicePath),
    Empty,
}

impl Receiving {
    pub(super) fn start(
        shop: &mut Shop,
        io: &mut Io<'_>,
        (from, tag): (Option<usize>, u64),
        with: Option<Span>,
        into: Span,
    ) -> Result<Self> {
        let (message, stage) = (
            Message { peer: 0, serial: 0, span: into },
            Stage::Posted(shop.listen(io, from, tag)?),
        );
        Ok(Self { message, with, stage, started: 0, parcels: VecDeque::new() })
    }

    /// The sender, and how many bytes it sent.
    pub(super) fn outcome(&self) -> (usize, usize) {
        (self.message.peer, self.message.span.len())
    }

    /// Returns whether the message has been received.
    pub(super) fn advance(&mut self, shop: &mut Shop, io: &mut Io<'_>) -> Result<bool> {
        if let Stage::Listening(path, _) | Stage::Ready(path, _) | Stage::Draining(path) =
            self.stage
        {
            self.carry_on(shop, io, path)?;
        }
        while let Some(stage) = self.next_stage(shop, io)? {
            self.stage = stage;
        }
        Ok(matches!(self.stage, Stage::Draining(_) | Stage::Empty) && self.parcels.is_empty())
    }

    fn next_stage(&mut self, shop: &mut Shop, io: &mut Io<'_>) -> Result<Option<Stage>> {
        let (message, peer) = (self.message, self.message.peer);
        let path = match self.stage {
            Stage::Posted(ticket) => {
                let offered = shop.mail.collect(ticket);
                return offered
                    .map(|(sender, offer)| self.accept(shop, io, sender, &offer))
                    .transpose();
            }
            Stage::Offered(ref reach) => {
                let Some(path) = shop.choose(peer, reach)? else { return Ok(None) };
                shop.mail.tell(io, peer, message.tag(Kind::Answer, 0), Note::of(path as usize))?;
                path
            }
            Stage::Listening(path, ticket) => {
                let ready = shop.mail.collect(ticket);
                return Ok(ready.map(|(_, note)| Stage::Ready(path, note.code as usize)));
            }
            Stage::Ready(path, theirs) if self.parcels.len() < DEPTH => {
                let Some(slot) = shop.take(Direction::In) else { return Ok(None) };
                self.fetch(shop, io, path, (theirs, slot))?;
                path
            }
            Stage::Ready(..) | Stage::Draining(_) | Stage::Empty => return Ok(None),
        };
        if self.started == message.parcels(&shop.port) {
            return Ok(Some(Stage::Draining(path)));
        }
        let ready = shop.listen(io, Some(peer), message.tag(Kind::Ready, self.started))?;
        Ok(Some(Stage::Listening(path, ready)))
    }

    /// Takes up the offer of the world's rank `sender`.
    fn accept(&mut self, shop: &Shop, io: &Io<'_>, sender: usize, offer: &Note) -> Result<Stage> {
        let peer = shop.port.members.iter().position(|&member| member == sender);
        let peer = peer.ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "a rank outside the group sent to it")
        })?;
        let room = self.message.span.len() as u64;
        if offer.len > room || (shop.is_collective && offer.len < room) {
            let elements = |bytes: u64| bytes / shop.element_size.max(1) as u64;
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

    /// Starts to bring the next parcel out of the sender's slot numbered `theirs`.
    fn fetch(
        &mut self,
        shop: &mut Shop,
        io: &mut Io<'_>,
        path: DevicePath,
        (theirs, slot): (usize, Slot),
    ) -> Result<()> {
        let (message, newest) = (self.message, self.parcels.len());
        self.parcels.push_back(Parcel { index: self.started, slot, ticket: None });
        self.started += 1;
        if path == DevicePath::Ipc {
            let from = shop.port.mapped(message.peer, theirs);
            let from = from.ok_or_else(|| violation(shop, message.peer, "a slot that it lacks"))?;
            return self.unpack(shop, newest, from);
        }
        let parcel = &mut self.parcels[newest];
        let (tag, body) =
            (message.tag(Kind::Payload, parcel.index), message.payload(&shop.port, parcel, path));
        parcel.ticket = Some(shop.mail.recv(io, Some(message.peer), tag, body)?);
        Ok(())
    }

    /// Unpacks the parcels that have arrived, and lets go of those that are unpacked.
    fn carry_on(&mut self, shop: &mut Shop, io: &mut Io<'_>, path: DevicePath) -> Result<()> {
        for at in 0..self.parcels.len() {
            let parcel = &mut self.parcels[at];
            if parcel.ticket.take_if(|ticket| shop.mail.collect(*ticket).is_some()).is_some() {
                if path == DevicePath::GpuDirect {
                    shop.port.compute.flush()?;
                }
                let from = shop.port.address(&parcel.slot, path);
                self.unpack(shop, at, from)?;
            }
        }
        while let Some(Parcel { slot, ticket: None, .. }) = self.parcels.front_mut()
            && shop.is_idle(slot)?
            && let Some(Parcel { index, slot, .. }) = self.parcels.pop_front()
        {
            shop.give_back(slot);
            if path == DevicePath::Ipc {
                shop.mail.tell(
                    io,
                    self.message.peer,
                    self.message.tag(Kind::Taken, index),
                    Note::of(0),
                )?;
            }
        }
        Ok(())
    }

    /// Queues the copy or the reduction of the parcel `at` in the line, whose bytes are at `from`.
    fn unpack(&mut self, shop: &mut Shop, at: usize, from: u64) -> Result<()> {
        let Parcel { index, slot, .. } = &mut self.parcels[at];
        let into = self.message.parcel(&shop.port, *index);
        shop.polls = true;
        // SAFETY: the rules, and the slot at `from` is this parcel's until its queue is idle.
        unsafe {
            match self.with {
                None => slot.queue.copy(into.address(), from, into.len()),
                Some(with) => {
                    let with = with.part(*index * shop.port.parcel, into.len());
                    shop.fold(slot, &[with.address(), from], into, false)
                }
            }
        }
    }
}

#[cold]
fn violation(shop: &Shop, peer: usize, what: &str) -> Error {
    let peer = shop.port.members[peer];
    let message = format!("rank {peer} named {what}; check that all ranks run the same Tenon");
    Error::new(ErrorKind::Protocol, message).blaming([peer])
}
