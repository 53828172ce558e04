//! The frames on their way to one peer.
//!
//! Queued frames leave in order. Granted messages take turns to add one frame to the queue, and
//! only when it holds none of theirs, and puts add a frame's worth likewise. So a small message
//! never waits behind more than that.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ptr::slice_from_raw_parts;

use tenon_transport_core::{Error, ErrorKind, Pair, Result};

use super::direct::{Access, Direct, Ends, Grant, Loans, Target};
use super::{CREDIT_BYTES, CREDIT_UNIT, Limits, Put, Puts, ROOM};
use crate::context::GroupId;
use crate::frame::{HEADER, Header, Kind};
use crate::heap;
use crate::ledger::{Ledger, Owner};

/// The most frames gathered into one write.
const BATCH: usize = 8;
const SHORTEST_DIRECT: usize = 2048;
/// Credit goes back with any frame; this much is worth a frame of its own.
const REFUND_ALONE: usize = CREDIT_BYTES / CREDIT_UNIT / 4;

struct Frame {
    header: Header,
    payload: Payload,
    turn: Turn,
}

/// Which of the queue's sources a frame counts against.
#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Free,
    Stream,
    Put,
}

enum Payload {
    Owned(Vec<u8>),
    /// The bytes of a task's message from `offset` on.
    Lent {
        owner: Owner,
        offset: usize,
    },
    /// A piece of a put, and whether it is the last.
    Put(Box<(Put, bool)>),
    /// Registered memory, which the device reads for itself.
    Direct(Box<(Direct, Ends)>),
}

impl Frame {
    /// What is copied into the stream after the header.
    fn payload<'a>(&'a self, ledger: &'a Ledger) -> &'a [u8] {
        match &self.payload {
            Payload::Owned(bytes) => bytes,
            Payload::Put(piece) => piece.0.bytes(),
            Payload::Direct(_) => &[],
            Payload::Lent { owner, offset } => {
                &ledger.source(*owner)[*offset..][..self.header.payload as usize]
            }
        }
    }

    fn ends(&self) -> Ends {
        match self.payload {
            Payload::Lent { owner, offset } => Ends::piece(owner, offset, &self.header),
            Payload::Put(ref piece) if piece.1 => Ends::Put,
            Payload::Direct(ref direct) => direct.1,
            Payload::Owned(_) | Payload::Put(_) => Ends::Nothing,
        }
    }

    /// The same frame, with a payload that is not copied.
    fn direct(mut self, direct: Option<Direct>) -> Self {
        let Some(direct) = direct else { return self };
        let ends = self.ends();
        if direct.target.is_some() {
            self.header = self.header.as_kind(Kind::Placed);
            if self.turn == Turn::Put {
                self.header.tag = 0;
            }
        }
        Self { payload: Payload::Direct(Box::new((direct, ends))), ..self }
    }
}

/// A granted message.
pub(super) struct Stream {
    header: Header,
    owner: Owner,
    offset: usize,
    target: Option<Target>,
}

impl Stream {
    pub(super) fn new(mut header: Header, owner: Owner, grant: Grant) -> Self {
        header.tag = grant.ticket;
        let target = grant.target_for(&header);
        Self { header: header.as_kind(Kind::Data), owner, offset: 0, target }
    }

    /// Cuts off the next frame. An accelerator's memory has none without leave to put, which a
    /// receiver withholds or recalls only when the group is failing.
    fn next(&mut self, frame_size: usize, access: &Access, ledger: &Ledger) -> Option<Frame> {
        let Self { mut header, owner, offset, .. } = *self;
        let len = frame_size.min(header.len as usize - offset);
        header.payload = len as u32;
        self.offset += len;
        let frame = Frame { header, payload: Payload::Lent { owner, offset }, turn: Turn::Stream };
        let Some(regions) = access.regions.as_ref().filter(|_| len > 0) else { return Some(frame) };
        let target = self.target.as_ref().and_then(|target| target.part(offset, len));
        let direct = match ledger.placed(owner) {
            Some(bytes) => {
                let piece = slice_from_raw_parts(bytes.cast::<u8>().wrapping_add(offset), len);
                Some(Direct { source: regions.find(piece)?, target: Some(target?) })
            }
            None => regions.find(frame.payload(ledger)).map(|source| Direct { source, target }),
        };
        Some(frame.direct(direct))
    }
}

pub(super) struct Outbound {
    queue: VecDeque<Frame>,
    /// How much of the first frame has been written.
    written: usize,
    streams: VecDeque<Stream>,
    /// Whether the queue holds a stream's frame.
    streaming: bool,
    pub(super) puts: Puts,
    /// How many frames of puts the queue holds.
    putting: usize,
    loans: Loans,
    /// Credit that is due to the peer.
    owed: usize,
    /// Why a queued frame has lost its payload, after which the stream cannot go on.
    torn: Option<Error>,
}

impl Outbound {
    pub(super) fn new() -> Self {
        let (queue, streams) = (VecDeque::with_capacity(ROOM), VecDeque::with_capacity(ROOM));
        Self {
            queue,
            written: 0,
            streams,
            streaming: false,
            puts: Puts::default(),
            putting: 0,
            loans: Loans::default(),
            owed: 0,
            torn: None,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
            && self.streams.is_empty()
            && self.puts.is_empty()
            && self.loans.is_empty()
            && self.owed < REFUND_ALONE
    }

    pub(super) fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    pub(super) fn refund(&mut self, credit: usize) {
        self.owed += credit;
    }

    /// Queues a frame ahead of all others. Nothing may have been written yet.
    pub(super) fn push_first(&mut self, header: Header, payload: Vec<u8>) {
        self.push_note(header, payload);
        self.queue.rotate_right(1);
    }

    pub(super) fn push_note(&mut self, mut header: Header, payload: Vec<u8>) {
        header.payload = payload.len() as u32;
        header.credit = 0;
        self.queue.push_back(Frame { header, payload: Payload::Owned(payload), turn: Turn::Free });
    }

    pub(super) fn push_message(&mut self, mut header: Header, owner: Owner) {
        header.payload = header.len as u32;
        let payload = Payload::Lent { owner, offset: 0 };
        self.queue.push_back(Frame { header, payload, turn: Turn::Free });
    }

    pub(super) fn push_stream(&mut self, stream: Stream) {
        self.streams.push_back(stream);
    }

    /// Tops the queue up before a write. Returns the credit that it thereby gave back.
    pub(super) fn prepare(&mut self, limits: Limits, access: &Access, ledger: &Ledger) -> usize {
        while !self.streaming
            && let Some(mut stream) = self.streams.pop_front()
        {
            let Some(frame) = stream.next(limits.frame, access, ledger) else { continue };
            self.queue.push_back(frame);
            self.streaming = true;
            if stream.offset < stream.header.len as usize {
                self.streams.push_back(stream);
            }
        }
        if self.putting == 0 && !self.puts.is_empty() {
            self.admit_puts(limits, access);
        }
        let begun = usize::from(self.written > 0);
        if self.owed >= REFUND_ALONE && self.queue.len() == begun {
            self.push_note(Header::new(Kind::Nudge), Vec::new());
        }
        self.queue.get_mut(begun).map_or(0, |frame| {
            // An honest peer is never owed more than its window, which fits the field.
            frame.header.credit = frame.header.credit.saturating_add(self.owed as u16);
            std::mem::take(&mut self.owed)
        })
    }

    fn admit_puts(&mut self, limits: Limits, access: &Access) {
        let mut bytes = 0;
        while bytes < limits.frame
            && self.putting < BATCH
            && let Some(piece) = self.puts.next(limits.frame)
        {
            let (mut header, len) = (piece.0.header, piece.0.range.len());
            header.payload = len as u32;
            bytes += len;
            self.putting += 1;
            // A short piece is quicker to copy, since it then shares one write with its header.
            let direct = (len >= SHORTEST_DIRECT.min(limits.frame))
                .then(|| access.for_put(&header, piece.0.bytes()));
            let frame = Frame { header, payload: Payload::Put(Box::new(piece)), turn: Turn::Put };
            self.queue.push_back(frame.direct(direct.flatten()));
        }
    }

    /// Makes one write, completes the sends that it finished, and returns its length.
    pub(super) fn write(
        &mut self,
        pair: &mut dyn Pair,
        peer: usize,
        ledger: &mut Ledger,
    ) -> Result<usize> {
        if let Some(error) = &self.torn {
            return Err(error.clone());
        }
        let (sent, offered) = match self.queue.front() {
            Some(Frame { payload: Payload::Direct(direct), header, .. })
                if self.written >= HEADER =>
            {
                let (done, len) = (self.written - HEADER, header.payload as usize);
                (self.loans.lend(pair, &direct.0, (done, len))?, len - done)
            }
            Some(_) => self.gather(pair, ledger)?,
            None => return Ok(0),
        };
        if sent > offered {
            let message = format!("the transport claims to have sent {sent} of {offered} bytes");
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        self.written += sent;
        self.retire(peer, ledger);
        Ok(sent)
    }

    /// Offers the pair the first few frames, up to a direct payload. Returns the bytes taken, and
    /// those offered.
    fn gather(&self, pair: &mut dyn Pair, ledger: &Ledger) -> Result<(usize, usize)> {
        let mut slices = [IoSlice::new(&[]); 2 * BATCH];
        let (mut count, mut offered, mut skip) = (0, 0, self.written);
        for frame in self.queue.iter().take(BATCH) {
            for part in [bytemuck::bytes_of(&frame.header), frame.payload(ledger)] {
                let unsent = part.get(skip..).unwrap_or_default();
                skip = skip.saturating_sub(part.len());
                if !unsent.is_empty() {
                    slices[count] = IoSlice::new(unsent);
                    count += 1;
                    offered += unsent.len();
                }
            }
            if matches!(frame.payload, Payload::Direct(_)) {
                break;
            }
        }
        Ok((pair.try_send(&slices[..count])?, offered))
    }

    fn retire(&mut self, peer: usize, ledger: &mut Ledger) {
        while let Some(frame) = self.queue.front() {
            let len = HEADER + frame.header.payload as usize;
            let Some(rest) = self.written.checked_sub(len) else { break };
            self.written = rest;
            self.streaming &= frame.turn != Turn::Stream;
            self.putting -= usize::from(frame.turn == Turn::Put);
            match (&frame.payload, frame.ends()) {
                (Payload::Direct(direct), ends) => {
                    self.loans.push(ends, Some(direct.0.source.buffer.clone()));
                }
                // Puts are counted, so they must end in order.
                (_, Ends::Put) if self.has_loans() => self.loans.push(Ends::Put, None),
                (_, ends) => self.end(ends, peer, ledger),
            }
            self.queue.pop_front();
        }
    }

    /// Ends the frames whose payloads are among the first `released` bytes lent. Returns whether
    /// there were any.
    pub(super) fn release(&mut self, released: u64, peer: usize, ledger: &mut Ledger) -> bool {
        let mut any = false;
        while let Some(ends) = self.loans.pop(released) {
            self.end(ends, peer, ledger);
            any = true;
        }
        any
    }

    #[inline]
    fn end(&mut self, ends: Ends, peer: usize, ledger: &mut Ledger) {
        match ends {
            Ends::Piece(owner, Some(len)) => ledger.complete(owner, peer, len),
            Ends::Put => self.puts.written += 1,
            Ends::Piece(_, None) | Ends::Nothing => {}
        }
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = Owner> {
        let frames = self.queue.iter().map(Frame::ends).chain(self.loans.ends());
        frames.filter_map(Ends::owner).chain(self.streams.iter().map(|stream| stream.owner))
    }

    pub(super) fn forget_targets(&mut self, group: GroupId) {
        let streams = self.streams.iter_mut().filter(|stream| stream.header.group == group);
        streams.for_each(|stream| stream.target = None);
    }

    /// Detaches `task`. Its queued frames still leave: one may be half written, and the others have
    /// spent credit that only the peer can give back. They leave from copies, unless they are
    /// direct. Returns whether any is, or has been lent.
    pub(super) fn strike(&mut self, task: usize, ledger: &Ledger) -> bool {
        let owned = |ends: Ends| ends.owner().is_some_and(|owner| owner.task == task);
        let mut lent = false;
        self.streams.retain(|stream| stream.owner.task != task);
        for frame in self.queue.iter_mut().filter(|frame| owned(frame.ends())) {
            match &mut frame.payload {
                Payload::Direct(direct) => (direct.1, lent) = (Ends::Nothing, true),
                _ => {
                    let copy = heap::copy_of(frame.payload(ledger));
                    let copy = copy.map_err(|error| self.torn = Some(error));
                    frame.payload = Payload::Owned(copy.unwrap_or_default());
                }
            }
        }
        for ends in self.loans.ends_mut().filter(|ends| owned(**ends)) {
            (*ends, lent) = (Ends::Nothing, true);
        }
        lent
    }
}
