//! The frames on their way to one peer.
//!
//! Queued frames leave in order. Granted messages take turns to add one frame to the queue, and
//! only when it holds none of theirs, and puts add a frame's worth likewise. So a small message
//! never waits behind more than that.

use std::collections::VecDeque;
use std::io::IoSlice;

use super::{CREDIT_BYTES, CREDIT_UNIT, Put, Puts, ROOM};
use crate::engine::frame::{HEADER, Header, Kind};
use crate::engine::ledger::{Ledger, Owner};
use crate::{Error, ErrorKind, Pair, Result};

/// The most frames gathered into one write.
const BATCH: usize = 8;
/// Credit goes back with any frame; this much is worth a frame of its own.
const REFUND_ALONE: usize = CREDIT_BYTES / CREDIT_UNIT / 4;

struct Frame {
    header: Header,
    payload: Payload,
    from_stream: bool,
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
}

impl Frame {
    fn payload<'a>(&'a self, ledger: &'a Ledger) -> &'a [u8] {
        match &self.payload {
            Payload::Owned(bytes) => bytes,
            Payload::Put(piece) => piece.0.bytes(),
            Payload::Lent { owner, offset } => {
                &ledger.source(*owner)[*offset..][..self.header.payload as usize]
            }
        }
    }

    fn owner(&self) -> Option<Owner> {
        match self.payload {
            Payload::Owned(_) | Payload::Put(_) => None,
            Payload::Lent { owner, .. } => Some(owner),
        }
    }
}

/// A granted message.
pub(super) struct Stream {
    header: Header,
    owner: Owner,
    offset: usize,
}

impl Stream {
    pub(super) fn new(mut header: Header, owner: Owner, ticket: u64) -> Self {
        header.tag = ticket;
        Self { header: header.as_kind(Kind::Data), owner, offset: 0 }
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
    /// Credit that is due to the peer.
    owed: usize,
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
            owed: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
            && self.streams.is_empty()
            && self.puts.is_empty()
            && self.owed < REFUND_ALONE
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
        self.queue.push_back(Frame {
            header,
            payload: Payload::Owned(payload),
            from_stream: false,
        });
    }

    pub(super) fn push_message(&mut self, mut header: Header, owner: Owner) {
        header.payload = header.len as u32;
        let payload = Payload::Lent { owner, offset: 0 };
        self.queue.push_back(Frame { header, payload, from_stream: false });
    }

    pub(super) fn push_stream(&mut self, stream: Stream) {
        self.streams.push_back(stream);
    }

    /// Tops the queue up before a write. Returns the credit that it thereby gave back.
    pub(super) fn prepare(&mut self, frame_size: usize) -> usize {
        if !self.streaming
            && let Some(mut stream) = self.streams.pop_front()
        {
            let Stream { mut header, owner, offset } = stream;
            let len = frame_size.min(header.len as usize - offset);
            header.payload = len as u32;
            let payload = Payload::Lent { owner, offset };
            self.queue.push_back(Frame { header, payload, from_stream: true });
            self.streaming = true;
            stream.offset += len;
            if stream.offset < header.len as usize {
                self.streams.push_back(stream);
            }
        }
        if self.putting == 0 && !self.puts.is_empty() {
            self.admit_puts(frame_size);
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

    fn admit_puts(&mut self, frame_size: usize) {
        let mut bytes = 0;
        while bytes < frame_size
            && self.putting < BATCH
            && let Some(piece) = self.puts.next(frame_size)
        {
            let mut header = piece.0.header;
            header.payload = piece.0.range.len() as u32;
            bytes += piece.0.range.len();
            self.putting += 1;
            self.queue.push_back(Frame {
                header,
                payload: Payload::Put(Box::new(piece)),
                from_stream: false,
            });
        }
    }

    /// Makes one write, completes the sends that it finished, and returns its length.
    pub(super) fn write(
        &mut self,
        pair: &mut dyn Pair,
        peer: usize,
        ledger: &mut Ledger,
    ) -> Result<usize> {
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
        }
        if count == 0 {
            return Ok(0);
        }
        let sent = pair.try_send(&slices[..count])?;
        if sent > offered {
            let message = format!("the transport claims to have sent {sent} of {offered} bytes");
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        self.written += sent;
        self.retire(peer, ledger);
        Ok(sent)
    }

    fn retire(&mut self, peer: usize, ledger: &mut Ledger) {
        while let Some(frame) = self.queue.front() {
            let payload = frame.header.payload as usize;
            let Some(rest) = self.written.checked_sub(HEADER + payload) else { break };
            self.written = rest;
            self.streaming &= !frame.from_stream;
            match frame.payload {
                Payload::Lent { owner, offset }
                    if (offset + payload) as u64 == frame.header.len =>
                {
                    ledger.complete(owner, peer, offset + payload);
                }
                Payload::Put(ref piece) => {
                    self.putting -= 1;
                    self.puts.written += u64::from(piece.1);
                }
                _ => {}
            }
            self.queue.pop_front();
        }
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = Owner> {
        self.queue.iter().filter_map(Frame::owner).chain(self.streams.iter().map(|s| s.owner))
    }

    /// Detaches `task`. Its queued frames still leave, from copies: one may be half written, and
    /// the others have spent credit that only the peer can give back.
    pub(super) fn strike(&mut self, task: usize, ledger: &Ledger) {
        self.streams.retain(|stream| stream.owner.task != task);
        for frame in &mut self.queue {
            if frame.owner().is_some_and(|owner| owner.task == task) {
                frame.payload = Payload::Owned(frame.payload(ledger).to_vec());
            }
        }
    }
}
