//! The frames on their way to one peer.
//!
//! Queued frames leave in order. Large messages that have had their CTS share the queue round
//! robin, and it holds at most one frame of theirs at a time. Puts likewise add only one frame's
//! worth of bytes at a time. So a small message never waits behind more than that.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use tenon_transport_core::{Buffer, Error, Result};

use super::zero_copy::{Completion, Cts, InFlight, RemoteAccess, RemoteRegion, ZeroCopy};
use super::{CREDIT_BYTES, CREDIT_UNIT, INITIAL_CAPACITY, Limits, Owner, Put, Puts, UpperLayer};
use crate::memory::heap;
use crate::wire::{GroupId, HEADER, Header, Kind};

/// The most frames gathered into one write.
const BATCH: usize = 8;
/// The most slices in one write, since each frame has a header and a payload.
pub(crate) const MAX_SLICES: usize = 2 * BATCH;
/// A piece of a put that is shorter than this is copied, even if its memory is registered.
const SHORTEST_ZERO_COPY: usize = 2048;
/// Credit goes back in the header of any frame. Once this much is owed, a `Nop` is sent for it.
const CREDIT_WORTH_A_FRAME: usize = CREDIT_BYTES / CREDIT_UNIT / 4;

/// One write, of which the pair may take any part from the start.
pub(crate) enum Transmit<'a> {
    /// Copy these bytes into the stream.
    Copy(&'a [IoSlice<'a>]),
    /// Append this range of a registered buffer to the stream, with no copy.
    Send { source: &'a dyn Buffer, range: Range<usize> },
    /// Write this range of a registered buffer at `offset` of the peer's buffer.
    Put { source: &'a dyn Buffer, range: Range<usize>, remote_key: &'a [u8], offset: usize },
}

/// A frame in the queue.
struct Frame {
    header: Header,
    payload: Payload,
    quota: Quota,
}

/// Which limit on the queue a frame counts against.
#[derive(Clone, Copy, PartialEq)]
enum Quota {
    /// None: it is an eager message or one of the protocol's own frames.
    Unlimited,
    /// It is the one piece of a large message.
    Message,
    /// It belongs to the current batch of puts and signals.
    Put,
}

/// Where the bytes of a queued frame are.
enum Payload {
    Owned(Vec<u8>),
    /// The bytes of a task's message from `offset` on.
    Borrowed {
        owner: Owner,
        offset: usize,
    },
    /// A piece of a put, and whether it is the last.
    Put(Put, bool),
    /// Registered memory, which the device reads for itself.
    ZeroCopy(ZeroCopy, Completion),
}

impl Frame {
    /// The frame for a piece of a put.
    fn of_put(mut piece: Put, is_last: bool, limits: Limits, access: &RemoteAccess) -> Self {
        let zero_copy = if piece.is_on_device() {
            // Only a card can read a GPU's memory. A peer that has revoked its remote key has
            // dropped the window, so the bytes are left out.
            let placed = access.for_put(&piece).filter(|zero_copy| zero_copy.target.is_some());
            if placed.is_none() {
                piece = Put::bare(piece.header);
            }
            placed
        } else if piece.range.len() >= SHORTEST_ZERO_COPY.min(limits.frame) {
            access.for_put(&piece)
        } else {
            // A short piece is quicker to copy, since it then shares one write with its header.
            None
        };
        let mut header = piece.header;
        header.payload = piece.range.len() as u32;
        Self { header, payload: Payload::Put(piece, is_last), quota: Quota::Put }
            .zero_copy(zero_copy)
    }

    /// What is copied into the stream after the header.
    fn payload<'a>(&'a self, tasks: &'a impl UpperLayer) -> &'a [u8] {
        match &self.payload {
            Payload::Owned(bytes) => bytes,
            Payload::Put(piece, _) => piece.bytes(),
            Payload::ZeroCopy(..) => &[],
            Payload::Borrowed { owner, offset } => {
                &tasks.source(*owner)[*offset..][..self.header.payload as usize]
            }
        }
    }

    /// What completes once this frame has been sent.
    fn completion(&self) -> Completion {
        match self.payload {
            Payload::Borrowed { owner, offset } => Completion::piece(owner, offset, &self.header),
            Payload::Put(_, true) => Completion::Put,
            Payload::ZeroCopy(_, completion) => completion,
            Payload::Owned(_) | Payload::Put(_, false) => Completion::Nothing,
        }
    }

    /// The same frame, sent from registered memory if `zero_copy` is given. With a remote key it
    /// becomes a `Placed` frame.
    fn zero_copy(mut self, zero_copy: Option<ZeroCopy>) -> Self {
        let Some(zero_copy) = zero_copy else { return self };
        let completion = self.completion();
        if zero_copy.target.is_some() {
            self.header = self.header.as_kind(Kind::Placed);
            if self.quota == Quota::Put {
                self.header.tag = 0;
            }
        }
        Self { payload: Payload::ZeroCopy(zero_copy, completion), ..self }
    }
}

/// A large message whose CTS has arrived.
pub(super) struct ClearedSend {
    header: Header,
    owner: Owner,
    /// How many of its bytes have been cut into frames.
    offset: usize,
    /// The receiver's buffer, if the CTS carried a remote key.
    target: Option<RemoteRegion>,
}

impl ClearedSend {
    pub(super) fn new(mut header: Header, owner: Owner, cts: Cts) -> Self {
        header.tag = cts.serial;
        let target = cts.target_for(&header);
        Self { header: header.as_kind(Kind::Data), owner, offset: 0, target }
    }

    /// Cuts off the next frame.
    fn next(&mut self, frame_size: usize, access: &RemoteAccess, tasks: &impl UpperLayer) -> Frame {
        let Self { mut header, owner, offset, .. } = *self;
        let len = frame_size.min(header.len as usize - offset);
        header.payload = len as u32;
        self.offset += len;
        let frame =
            Frame { header, payload: Payload::Borrowed { owner, offset }, quota: Quota::Message };
        let Some(regions) = access.regions.as_ref().filter(|_| len > 0) else { return frame };
        let target = self.target.as_ref().and_then(|target| target.part(offset, len));
        let source = regions.find(frame.payload(tasks));
        frame.zero_copy(source.map(|source| ZeroCopy { source, target }))
    }
}

/// The sending half of a link.
pub(super) struct Outbound {
    queue: VecDeque<Frame>,
    /// How much of the first frame has been written.
    written: usize,
    /// The large messages that have bytes left to queue, in the order in which they take turns.
    cleared: VecDeque<ClearedSend>,
    /// Whether the queue holds a frame of one of them.
    has_cleared_frame: bool,
    pub(super) puts: Puts,
    /// How many frames of puts the queue holds.
    put_frames: usize,
    in_flight: InFlight,
    /// Credit that is due to the peer.
    owed: usize,
    /// Set if there was no memory to copy the payload of a detached task's frame. The byte stream
    /// cannot go on without that payload.
    lost_payload: Option<Error>,
}

impl Outbound {
    pub(super) fn new() -> Self {
        let (queue, cleared) =
            (VecDeque::with_capacity(INITIAL_CAPACITY), VecDeque::with_capacity(INITIAL_CAPACITY));
        Self {
            queue,
            written: 0,
            cleared,
            has_cleared_frame: false,
            puts: Puts::default(),
            put_frames: 0,
            in_flight: InFlight::default(),
            owed: 0,
            lost_payload: None,
        }
    }

    /// Whether nothing is left to write, and the device has released all that was written.
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
            && self.cleared.is_empty()
            && self.puts.is_empty()
            && self.in_flight.is_empty()
            && self.owed < CREDIT_WORTH_A_FRAME
    }

    pub(super) fn has_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Adds to the credit that goes back to the peer with the next frame.
    pub(super) fn return_credit(&mut self, credit: usize) {
        self.owed += credit;
    }

    /// Queues a frame ahead of all others. Nothing may have been written yet.
    pub(super) fn push_first(&mut self, header: Header, payload: Vec<u8>) {
        self.push_owned(header, payload);
        self.queue.rotate_right(1);
    }

    /// Queues a frame that owns its payload.
    pub(super) fn push_owned(&mut self, mut header: Header, payload: Vec<u8>) {
        header.payload = payload.len() as u32;
        header.credit = 0;
        self.queue.push_back(Frame {
            header,
            payload: Payload::Owned(payload),
            quota: Quota::Unlimited,
        });
    }

    /// Queues an eager message.
    pub(super) fn push_message(&mut self, mut header: Header, owner: Owner) {
        header.payload = header.len as u32;
        let payload = Payload::Borrowed { owner, offset: 0 };
        self.queue.push_back(Frame { header, payload, quota: Quota::Unlimited });
    }

    pub(super) fn push_cleared(&mut self, send: ClearedSend) {
        self.cleared.push_back(send);
    }

    /// Refills the queue before a write, and writes the credit that is owed into the first frame
    /// that has not begun to leave. Returns that credit.
    pub(super) fn prepare(
        &mut self,
        limits: Limits,
        access: &RemoteAccess,
        tasks: &impl UpperLayer,
    ) -> usize {
        while !self.has_cleared_frame
            && let Some(mut send) = self.cleared.pop_front()
        {
            self.queue.push_back(send.next(limits.frame, access, tasks));
            self.has_cleared_frame = true;
            if send.offset < send.header.len as usize {
                self.cleared.push_back(send);
            }
        }
        if self.put_frames == 0 && !self.puts.is_empty() {
            self.admit_puts(limits, access);
        }
        let begun = usize::from(self.written > 0);
        if self.owed >= CREDIT_WORTH_A_FRAME && self.queue.len() == begun {
            self.push_owned(Header::new(Kind::Nop), Vec::new());
        }
        self.queue.get_mut(begun).map_or(0, |frame| {
            // A peer that keeps to the protocol is never owed more than `CREDIT_BYTES`, which in
            // units fits the field.
            frame.header.credit = frame.header.credit.saturating_add(self.owed as u16);
            std::mem::take(&mut self.owed)
        })
    }

    /// Queues the next batch of puts and signals.
    fn admit_puts(&mut self, limits: Limits, access: &RemoteAccess) {
        let mut bytes = 0;
        while bytes < limits.frame
            && self.put_frames < BATCH
            && let Some((piece, is_last)) = self.puts.next(limits.frame)
        {
            bytes += piece.range.len();
            self.put_frames += 1;
            self.queue.push_back(Frame::of_put(piece, is_last, limits, access));
        }
    }

    /// The payload of the first frame and the range of it that is unsent, if it is zero-copy and
    /// its header has been written.
    fn next_zero_copy(&self) -> Option<(&ZeroCopy, Range<usize>)> {
        let Frame { payload: Payload::ZeroCopy(payload, _), header, .. } = self.queue.front()?
        else {
            return None;
        };
        Some((payload, self.written.checked_sub(HEADER)?..header.payload as usize))
    }

    /// The next write and its length: the rest of a zero-copy payload, or else the first few frames
    /// up to such a payload.
    pub(super) fn transmit<'a: 'b, 'b>(
        &'a self,
        tasks: &'a impl UpperLayer,
        slices: &'b mut [IoSlice<'a>; MAX_SLICES],
    ) -> Result<Option<(Transmit<'b>, usize)>> {
        if let Some(error) = &self.lost_payload {
            return Err(error.clone());
        }
        if let Some((payload, unsent)) = self.next_zero_copy() {
            return Ok(Some((payload.transmit(unsent.clone()), unsent.len())));
        }
        let (mut count, mut offered, mut skip) = (0, 0, self.written);
        for frame in self.queue.iter().take(BATCH) {
            for part in [bytemuck::bytes_of(&frame.header), frame.payload(tasks)] {
                let unsent = part.get(skip..).unwrap_or_default();
                skip = skip.saturating_sub(part.len());
                if !unsent.is_empty() {
                    slices[count] = IoSlice::new(unsent);
                    count += 1;
                    offered += unsent.len();
                }
            }
            if matches!(frame.payload, Payload::ZeroCopy(..)) {
                break;
            }
        }
        Ok((count > 0).then_some((Transmit::Copy(&slices[..count]), offered)))
    }

    /// Notes that `count` more bytes are written, and removes the frames that are now whole.
    pub(super) fn on_sent(&mut self, count: usize, peer: usize, tasks: &mut impl UpperLayer) {
        if self.next_zero_copy().is_some() {
            self.in_flight.submitted += count as u64;
        }
        self.written += count;
        while let Some(frame) = self.queue.front() {
            let len = HEADER + frame.header.payload as usize;
            let Some(rest) = self.written.checked_sub(len) else { break };
            self.written = rest;
            self.has_cleared_frame &= frame.quota != Quota::Message;
            self.put_frames -= usize::from(frame.quota == Quota::Put);
            match (&frame.payload, frame.completion()) {
                (Payload::ZeroCopy(zero_copy, _), completion) => {
                    self.in_flight.push(completion, Some(zero_copy.source.buffer.clone()));
                }
                // Puts are counted, so they must end in order.
                (_, Completion::Put) if self.has_in_flight() => {
                    self.in_flight.push(Completion::Put, None)
                }
                (_, completion) => self.end(completion, peer, tasks),
            }
            self.queue.pop_front();
        }
    }

    /// Completes the frames whose payloads lie within the first `released` zero-copy bytes. Returns
    /// whether there were any.
    pub(super) fn release(
        &mut self,
        released: u64,
        peer: usize,
        tasks: &mut impl UpperLayer,
    ) -> bool {
        let mut any = false;
        while let Some(completion) = self.in_flight.pop(released) {
            self.end(completion, peer, tasks);
            any = true;
        }
        any
    }

    #[inline]
    fn end(&mut self, completion: Completion, peer: usize, tasks: &mut impl UpperLayer) {
        match completion {
            Completion::Piece(owner, Some(len)) => tasks.sent(owner, peer, len),
            Completion::Put => self.puts.written += 1,
            Completion::Piece(_, None) | Completion::Nothing => {}
        }
    }

    /// The transfers that have bytes still to send, some more than once.
    pub(super) fn owners(&self) -> impl Iterator<Item = Owner> {
        let frames = self.queue.iter().map(Frame::completion).chain(self.in_flight.completions());
        frames.filter_map(Completion::owner).chain(self.cleared.iter().map(|send| send.owner))
    }

    /// Stops using the remote keys of a group's messages. Their remaining bytes go through the
    /// stream.
    pub(super) fn forget_targets(&mut self, group: GroupId) {
        let cleared = self.cleared.iter_mut().filter(|send| send.header.group == group);
        cleared.for_each(|send| send.target = None);
    }

    /// Detaches `task`. Its queued frames still leave, since one may be half written and the others
    /// have spent credit that only the peer can give back. Their payloads are copied, except the
    /// zero-copy ones. Returns whether there are such payloads, which the device may still read.
    pub(super) fn detach(&mut self, task: usize, tasks: &impl UpperLayer) -> bool {
        let owned =
            |completion: Completion| completion.owner().is_some_and(|owner| owner.task == task);
        let mut submitted = false;
        self.cleared.retain(|send| send.owner.task != task);
        for frame in self.queue.iter_mut().filter(|frame| owned(frame.completion())) {
            match &mut frame.payload {
                Payload::ZeroCopy(_, completion) => {
                    (*completion, submitted) = (Completion::Nothing, true)
                }
                _ => {
                    let copy = heap::copy_of(frame.payload(tasks));
                    let copy = copy.map_err(|error| self.lost_payload = Some(error));
                    frame.payload = Payload::Owned(copy.unwrap_or_default());
                }
            }
        }
        for completion in self.in_flight.completions_mut().filter(|completion| owned(**completion))
        {
            (*completion, submitted) = (Completion::Nothing, true);
        }
        submitted
    }
}
