//! Reads one peer's frames and matches its messages. Nothing in a frame is trusted.

use subtle::ConstantTimeEq;
use tenon_transport_core::Result;

use super::outbound::ClearedSend;
use super::unexpected::Arrival;
use super::zero_copy::{Cts, RemoteRegion};
use super::{CREDIT_BYTES, CREDIT_UNIT, Link, MAX_WAITING, Receive, UpperLayer, cost};
use crate::memory::Mapping;
use crate::wire::{GRAIN, GroupId, HEADER, Header, Kind, violation};

/// The frame whose payload is being read.
pub(super) struct Body {
    header: Header,
    kind: Kind,
    /// How many bytes of the payload are still to come.
    left: usize,
    sink: Sink,
}

/// Where a frame's payload goes.
enum Sink {
    /// To the receive that it has matched.
    Task(Receive),
    /// To this offset of the buffer for unexpected messages.
    Unexpected {
        offset: usize,
    },
    /// To this offset of a window's memory.
    Window(Mapping, usize),
    /// To the link itself: it is a proof or a remote key.
    Metadata(Vec<u8>),
    Discard,
}

impl Body {
    /// The receive that the payload goes to, if any.
    pub(super) fn receive(&self) -> Option<&Receive> {
        match &self.sink {
            Sink::Task(receive) => Some(receive),
            _ => None,
        }
    }

    /// Discards the rest of the payload if it is for `task`.
    pub(super) fn detach(&mut self, task: usize) {
        if self.receive().is_some_and(|receive| receive.owner.task == task) {
            self.sink = Sink::Discard;
        }
    }
}

/// What a link wants of the stream next, and the call that reports it.
pub(crate) enum Expects<'a> {
    /// A whole header, for [`Link::on_header`].
    Header,
    /// Payload to be read into this buffer. Pass the count to [`Link::on_payload`].
    Into(&'a mut [u8]),
    /// Payload that has no buffer of its own, of which `left` bytes remain. Once at least `least`
    /// are at hand, show them to [`Link::absorb`], and pass its count to [`Link::on_payload`].
    Pieces { least: usize, left: usize },
    /// Payload that the peer puts, and that is not in the stream. Tell [`Link::on_landed`] how much
    /// has landed, and pass its count to [`Link::on_payload`].
    Placed,
}

/// The remote key of a buffer that the peer invites this rank to map.
pub(crate) struct SharedKey {
    pub(crate) group: GroupId,
    /// Which of the group's buffers it is.
    pub(crate) number: u64,
    pub(crate) remote_key: Vec<u8>,
}

impl Link {
    /// Where the next bytes from the peer go.
    #[inline]
    pub(crate) fn expects<'a>(&'a mut self, tasks: &'a mut impl UpperLayer) -> Expects<'a> {
        let Some(body) = &mut self.body else { return Expects::Header };
        let (left, done) = (body.left, body.header.payload as usize - body.left);
        Expects::Into(match &mut body.sink {
            _ if body.kind == Kind::Placed => return Expects::Placed,
            Sink::Task(receive) => match tasks.target(receive.owner) {
                Some(target) => &mut target[receive.filled..][..left],
                None => return Expects::Pieces { least: left.min(GRAIN), left },
            },
            Sink::Unexpected { offset } => self.unexpected.bytes(*offset + done, left),
            // SAFETY: the slice lives for one read, under the engine's lock, and `body` keeps the
            // memory alive. Outside the lock, this process touches only ranges of a window that no
            // put names.
            Sink::Window(mapping, offset) => unsafe {
                &mut *mapping.slice(*offset + done..*offset + done + left)
            },
            Sink::Metadata(metadata) => &mut metadata[done..],
            Sink::Discard => return Expects::Pieces { least: 1, left },
        })
    }

    /// Begins the frame that `header` heads. Fails if the peer has broken the protocol.
    pub(crate) fn on_header(&mut self, header: Header, tasks: &mut impl UpperLayer) -> Result<()> {
        let kind = header.kind()?;
        let sink = self.begin_frame(kind, &header, tasks)?;
        self.body = Some(Body { header, kind, left: header.payload as usize, sink });
        self.counters.bytes_received += HEADER as u64;
        Ok(())
    }

    /// Consumes payload from the start of `bytes`, which may run past the frame, and returns how
    /// much. A reduction is given only whole elements.
    pub(crate) fn absorb(&self, bytes: &[u8], tasks: &mut impl UpperLayer) -> usize {
        let Some(Body { left, sink, .. }) = &self.body else { return 0 };
        let Sink::Task(receive) = sink else { return bytes.len().min(*left) };
        let count = if bytes.len() < *left { bytes.len() / GRAIN * GRAIN } else { *left };
        tasks.absorb(receive.owner, receive.filled, &bytes[..count]);
        count
    }

    /// `landed` is the total of bytes that the peer's puts have ever written to this rank's memory.
    /// Returns how many more bytes of the current frame have thereby arrived.
    pub(crate) fn on_landed(&mut self, landed: u64) -> usize {
        let left = self.body.as_ref().map_or(0, |body| body.left);
        let count = landed.saturating_sub(self.access.landed).min(left as u64);
        self.access.landed += count;
        count as usize
    }

    /// Notes that `count` more bytes of the payload are where [`expects`](Self::expects) said.
    #[inline]
    pub(crate) fn on_payload(&mut self, count: usize) {
        let Some(body) = &mut self.body else { return };
        body.left -= count;
        if let Sink::Task(receive) = &mut body.sink {
            receive.filled += count;
        }
        self.counters.bytes_received += count as u64;
    }

    /// Acts on a header, and decides where its payload goes.
    fn begin_frame(
        &mut self,
        kind: Kind,
        header: &Header,
        tasks: &mut impl UpperLayer,
    ) -> Result<Sink> {
        if self.expected_proof.is_some() != (kind == Kind::Hello) {
            return Err(violation(format!("{kind:?} out of turn")));
        }
        self.credit += usize::from(header.credit);
        if self.credit > CREDIT_BYTES / CREDIT_UNIT {
            return Err(violation("back more credit than it was paid"));
        }
        self.last_arrived += u64::from(matches!(kind, Kind::Eager | Kind::Rts));
        match kind {
            Kind::Hello | Kind::Share | Kind::Cts | Kind::WindowKey => {
                return Ok(Sink::Metadata(vec![0; header.payload as usize]));
            }
            Kind::Eager => return self.begin_eager(header, tasks),
            Kind::Data | Kind::Placed => return self.begin_data(kind, header, tasks),
            Kind::Rts if self.unexpected.rts_count == MAX_WAITING => {
                return Err(violation(format!("over {MAX_WAITING} unmatched requests to send")));
            }
            Kind::Rts => self.arrive(header, None, tasks),
            Kind::Put => {
                if let Some((mapping, offset)) = tasks.window_target(header)? {
                    return Ok(Sink::Window(mapping, offset));
                }
            }
            Kind::Signal => tasks.raise_signal(self.peer, header)?,
            Kind::Revoke => self.on_revoke(header),
            Kind::Revoked => self.on_revoked()?,
            Kind::Withdraw => self.on_withdraw(header),
            Kind::Withdrawn => self.on_withdrawn(header, tasks),
            Kind::Nop => {}
            Kind::Closing => self.is_closing = true,
            Kind::Goodbye => self.ended = true,
        }
        Ok(Sink::Discard)
    }

    /// Charges an eager message to the peer's credit, and matches it or finds room for it.
    fn begin_eager(&mut self, header: &Header, tasks: &mut impl UpperLayer) -> Result<Sink> {
        let len = header.payload as usize;
        self.spent += cost(len);
        if self.spent > CREDIT_BYTES / CREDIT_UNIT {
            return Err(violation("an eager message without credit"));
        }
        let Some(receive) = self.take_posted(header, tasks) else {
            return Ok(Sink::Unexpected { offset: self.unexpected.reserve(len) });
        };
        self.outbound.return_credit(cost(len));
        Ok(tasks.accept(self.peer, receive, header).map_or(Sink::Discard, Sink::Task))
    }

    /// Finds the receive that a `Data` or `Placed` frame names, and checks that the piece fits it.
    fn begin_data(
        &mut self,
        kind: Kind,
        header: &Header,
        tasks: &mut impl UpperLayer,
    ) -> Result<Sink> {
        let receive = self
            .filling
            .take(header.tag)
            .or_else(|| tasks.accept(self.peer, self.posted.take_cleared(header.tag)?, header));
        // Data that nothing awaits belongs to a receive that was refused or detached.
        let Some(receive) = receive else { return Ok(Sink::Discard) };
        let (payload, left) = (header.payload as usize, receive.len - receive.filled);
        if payload != left && (payload > left || payload == 0 || payload % GRAIN != 0) {
            return Err(violation(format!("{payload} bytes of a message that lacked {left}")));
        }
        if kind == Kind::Placed && !receive.has_remote_key {
            return Err(violation("a put for which it had no remote key"));
        }
        Ok(Sink::Task(receive))
    }

    /// Starts the send that a CTS answers, or keeps the CTS until that send is posted.
    fn on_cts(
        &mut self,
        header: &Header,
        metadata: &[u8],
        tasks: &mut impl UpperLayer,
    ) -> Result<()> {
        let target = (!metadata.is_empty()).then(|| RemoteRegion::decode(metadata)).transpose()?;
        let target = target.map(|target| Box::new((target, header.stamp)));
        let (envelope, cts) = (header.envelope(), Cts { serial: header.len, target });
        if let Some((message, owner)) = self.awaiting_cts.take(envelope) {
            self.outbound.push_cleared(ClearedSend::new(message, owner, cts));
        } else if self.early_cts.len() == MAX_WAITING {
            return Err(violation(format!("over {MAX_WAITING} CTS frames for messages not sent")));
        } else if tasks.check_unmatched(self.peer, header) {
            self.early_cts.push(envelope, tasks.next_serial(), cts);
        }
        Ok(())
    }

    /// Acts on the current frame if all of it has arrived. If it invites this rank to map a buffer,
    /// that is left to the caller.
    pub(crate) fn end_frame(&mut self, tasks: &mut impl UpperLayer) -> Result<Option<SharedKey>> {
        let Some(body) = self.body.take_if(|body| body.left == 0) else { return Ok(None) };
        match body.sink {
            Sink::Task(receive) if receive.filled < receive.len => self.await_data(receive),
            Sink::Task(receive) => self.complete(receive, tasks),
            // A receive may have been posted while the payload was coming in.
            Sink::Unexpected { offset } => self.arrive(&body.header, Some(offset), tasks),
            Sink::Metadata(proof) if body.kind == Kind::Hello => {
                if !self.expected_proof.take().is_some_and(|due| due[..].ct_eq(&proof).into()) {
                    return Err(violation("no valid proof that it belongs to this job"));
                }
            }
            Sink::Metadata(metadata) if body.kind == Kind::Cts => {
                self.on_cts(&body.header, &metadata, tasks)?
            }
            Sink::Metadata(metadata) if body.kind == Kind::WindowKey => {
                if !tasks.is_over(body.header.group) {
                    self.on_window_key(&body.header, &metadata)?;
                }
            }
            Sink::Metadata(remote_key) => {
                let Header { group, tag: number, .. } = body.header;
                return Ok(Some(SharedKey { group, number, remote_key }));
            }
            Sink::Window(..) | Sink::Discard => {}
        }
        Ok(None)
    }

    /// Takes the oldest receive that the message matches, whether from this peer or from any.
    pub(crate) fn take_posted(
        &mut self,
        header: &Header,
        tasks: &mut impl UpperLayer,
    ) -> Option<Receive> {
        let (envelope, wildcards) = (header.envelope(), tasks.wildcards());
        let is_older = |any: &Receive| {
            self.posted.queue().first(envelope).is_none_or(|own| any.serial < own.serial)
        };
        if wildcards.first(envelope).is_some_and(is_older) {
            wildcards.take(envelope)
        } else {
            self.posted.take(envelope)
        }
    }

    /// Matches an RTS, or an eager message whose payload is buffered at `offset`. If no receive is
    /// posted for it, it becomes an unexpected message.
    fn arrive(&mut self, header: &Header, offset: Option<usize>, tasks: &mut impl UpperLayer) {
        let arrival = Arrival { header: *header, serial: tasks.next_serial(), offset };
        if let Some(receive) = self.take_posted(header, tasks) {
            self.claim(receive, arrival, tasks);
        } else if tasks.check_unmatched(self.peer, header) {
            self.unexpected.push(self.last_arrived, arrival);
        } else if offset.is_some() {
            self.outbound.return_credit(cost(header.payload as usize));
        } else if !header.is_collective() && tasks.declines(header.group) {
            self.send_about(Kind::Withdrawn, *header, self.last_arrived);
        }
    }

    /// Gives `receive` a message that has arrived: copies an eager payload, or answers an RTS.
    pub(super) fn claim(
        &mut self,
        receive: Receive,
        arrival: Arrival,
        tasks: &mut impl UpperLayer,
    ) {
        if arrival.offset.is_some() {
            self.outbound.return_credit(cost(arrival.header.payload as usize));
        }
        let Some(mut receive) = tasks.accept(self.peer, receive, &arrival.header) else { return };
        if let Some(offset) = arrival.offset {
            let payload = self.unexpected.bytes(offset, receive.len);
            tasks.deliver(&mut receive, payload);
            self.complete(receive, tasks);
        } else {
            self.send_cts(&mut receive, arrival.header, tasks);
            self.await_data(receive);
        }
    }

    fn await_data(&mut self, receive: Receive) {
        self.filling.push(receive.serial, receive.serial, receive);
    }

    fn complete(&mut self, receive: Receive, tasks: &mut impl UpperLayer) {
        self.counters.messages_received += 1;
        tasks.received(receive, self.peer);
    }
}
