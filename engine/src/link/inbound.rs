//! Reads one peer's frames and matches its messages. Nothing in a frame is trusted.

use subtle::ConstantTimeEq;
use tenon_transport_core::{Pair, Result};

use super::direct::{Grant, Target, putter};
use super::outbound::Stream;
use super::stash::Arrival;
use super::{CREDIT_BYTES, CREDIT_UNIT, Link, MAX_WAITING, Offer, cost, take};
use crate::frame::{GRAIN, HEADER, Header, Kind, violation};
use crate::ledger::{Ledger, Receive};
use crate::mesh::Mapping;

/// The most reads in one turn, so that one busy peer cannot starve the others.
const TURN: usize = 16;

/// The frame whose payload is being read.
pub(super) struct Body {
    header: Header,
    kind: Kind,
    left: usize,
    sink: Sink,
}

enum Sink {
    Task(Receive),
    Stash { offset: usize },
    Window(Mapping, usize),
    Note(Vec<u8>),
    Discard,
}

impl Body {
    pub(super) fn receive(&self) -> Option<&Receive> {
        match &self.sink {
            Sink::Task(receive) => Some(receive),
            _ => None,
        }
    }

    pub(super) fn strike(&mut self, task: usize) {
        if self.receive().is_some_and(|receive| receive.owner.task == task) {
            self.sink = Sink::Discard;
        }
    }
}

/// How a turn of reading ended.
pub(crate) struct Turn {
    pub(crate) progressed: bool,
    /// The pair had nothing more, so its device will report when it has.
    pub(crate) drained: bool,
}

impl Link {
    /// Reads until a receive completes, so that its task can post the next before that arrives.
    pub(crate) fn read(&mut self, pair: &mut dyn Pair, ledger: &mut Ledger) -> Result<Turn> {
        let transfers = ledger.transfers;
        for reads in 0..TURN {
            let count = match self.body {
                None => self.read_header(pair, ledger)?,
                Some(_) => self.read_payload(pair, ledger)?,
            };
            if count == 0 {
                return Ok(Turn { progressed: reads > 0, drained: true });
            }
            self.counters.bytes_received += count as u64;
            if let Some(body) = self.body.take_if(|body| body.left == 0) {
                self.end_frame(body, pair, ledger)?;
            }
            if ledger.transfers != transfers || self.ended {
                break;
            }
        }
        Ok(Turn { progressed: true, drained: false })
    }

    fn read_header(&mut self, pair: &mut dyn Pair, ledger: &mut Ledger) -> Result<usize> {
        let mut header = None;
        let count = self.reader.show(pair, HEADER, 0, |bytes| {
            header = Some(bytemuck::pod_read_unaligned::<Header>(&bytes[..HEADER]));
            HEADER
        })?;
        if let Some(header) = header {
            let kind = header.kind()?;
            let sink = self.begin_frame(kind, &header, ledger)?;
            self.body = Some(Body { header, kind, left: header.payload as usize, sink });
        }
        Ok(count)
    }

    fn read_payload(&mut self, pair: &mut dyn Pair, ledger: &mut Ledger) -> Result<usize> {
        let Some(body) = &mut self.body else { return Ok(0) };
        let (left, done) = (body.left, body.header.payload as usize - body.left);
        let count = match &mut body.sink {
            sink if body.kind == Kind::Placed => {
                let landed = putter(pair)?.landed()?.saturating_sub(self.access.landed);
                let count = landed.min(left as u64) as usize;
                self.access.landed += count as u64;
                if let Sink::Task(receive) = sink {
                    receive.filled += count;
                }
                count
            }
            Sink::Task(receive) => {
                let task = &mut ledger.tasks[receive.owner.task].task;
                let (transfer, offset) = (receive.owner.transfer, receive.filled);
                let count = match task.target(transfer) {
                    Some(target) => self.reader.read(pair, &mut target[offset..][..left])?,
                    None => self.reader.show(pair, left.min(GRAIN), left, |bytes| {
                        let whole = bytes.len() / GRAIN * GRAIN;
                        let piece = &bytes[..if bytes.len() < left { whole } else { left }];
                        task.absorb(transfer, offset, piece);
                        piece.len()
                    })?,
                };
                receive.filled += count;
                count
            }
            Sink::Stash { offset } => {
                self.reader.read(pair, self.stash.bytes(*offset + done, left))?
            }
            Sink::Window(mapping, offset) => {
                let target = mapping.slice(*offset + done..*offset + done + left);
                // SAFETY: the slice lives for one read, under the engine's lock. Outside it,
                // this process touches only ranges of a window that no put names.
                self.reader.read(pair, unsafe { &mut *target })?
            }
            Sink::Note(note) => self.reader.read(pair, &mut note[done..])?,
            Sink::Discard => self.reader.show(pair, 1, left, |bytes| bytes.len().min(left))?,
        };
        body.left -= count;
        Ok(count)
    }

    /// Acts on a header, and decides where its payload goes.
    fn begin_frame(&mut self, kind: Kind, header: &Header, ledger: &mut Ledger) -> Result<Sink> {
        if self.challenge.is_some() != (kind == Kind::Hello) {
            return Err(violation(format!("{kind:?} out of turn")));
        }
        self.credit += usize::from(header.credit);
        if self.credit > CREDIT_BYTES / CREDIT_UNIT {
            return Err(violation("back more credit than it was paid"));
        }
        match kind {
            Kind::Hello | Kind::Offer | Kind::Grant | Kind::Expose => {
                return Ok(Sink::Note(vec![0; header.payload as usize]));
            }
            Kind::Eager => return self.begin_eager(header, ledger),
            Kind::Data | Kind::Placed => return self.begin_data(kind, header, ledger),
            Kind::Announce if self.stash.announcements == MAX_WAITING => {
                return Err(violation(format!("over {MAX_WAITING} unmatched announcements")));
            }
            Kind::Announce => self.arrive(header, None, ledger),
            Kind::Put | Kind::Signal => return self.begin_put(kind, header, ledger),
            Kind::Recall => self.obey_recall(header),
            Kind::Recalled => self.recalled()?,
            Kind::Nudge => {}
            Kind::Closing => self.is_closing = true,
            Kind::Bye => self.ended = true,
        }
        Ok(Sink::Discard)
    }

    fn begin_eager(&mut self, header: &Header, ledger: &mut Ledger) -> Result<Sink> {
        let len = header.payload as usize;
        self.spent += cost(len);
        if self.spent > CREDIT_BYTES / CREDIT_UNIT {
            return Err(violation("an eager message without credit"));
        }
        let Some(receive) = self.take_posted(header, ledger) else {
            return Ok(Sink::Stash { offset: self.stash.reserve(len) });
        };
        self.outbound.refund(cost(len));
        Ok(ledger.accept(self.peer, receive, header).map_or(Sink::Discard, Sink::Task))
    }

    fn begin_data(&mut self, kind: Kind, header: &Header, ledger: &mut Ledger) -> Result<Sink> {
        let named = |receive: &Receive| receive.granted && receive.ticket == header.tag;
        let receive = take(&mut self.filling, named)
            .or_else(|| ledger.accept(self.peer, take(&mut self.posted, named)?, header));
        // Data that nothing awaits belongs to a receive that was refused or struck out.
        let Some(receive) = receive else { return Ok(Sink::Discard) };
        let (payload, left) = (header.payload as usize, receive.len - receive.filled);
        if payload != left && (payload > left || payload == 0 || payload % GRAIN != 0) {
            return Err(violation(format!("{payload} bytes of a message that lacked {left}")));
        }
        if kind == Kind::Placed && !receive.exposed {
            return Err(violation("word of a put that it had no leave to make"));
        }
        if kind == Kind::Data && receive.exposed && ledger.placed(receive.owner).is_some() {
            return Err(violation("bytes that it should have put"));
        }
        Ok(Sink::Task(receive))
    }

    fn begin_put(&self, kind: Kind, header: &Header, ledger: &Ledger) -> Result<Sink> {
        let context = ledger.contexts.index(header.group).map(|index| &ledger.contexts.open[index]);
        // A window that is not here has been dropped.
        match context.and_then(|context| Some((context, context.windows.get(&header.tag)?))) {
            Some((_, window)) if kind == Kind::Put => {
                window.landing(header).map(|(mapping, offset)| Sink::Window(mapping, offset))
            }
            Some((context, window)) => {
                window.signalled(context, self.peer, header).map(|()| Sink::Discard)
            }
            None => Ok(Sink::Discard),
        }
    }

    fn granted(&mut self, header: &Header, note: &[u8], ledger: &mut Ledger) -> Result<()> {
        let target = (!note.is_empty()).then(|| Target::decode(note)).transpose()?;
        let target = target.map(|target| Box::new((target, header.stamp)));
        let (label, grant) = (header.label(), Grant { ticket: header.len, target });
        if let Some((message, owner)) = take(&mut self.announced, |send| send.0.label() == label) {
            self.outbound.push_stream(Stream::new(message, owner, grant));
        } else if self.early_grants.len() == MAX_WAITING {
            return Err(violation(format!("over {MAX_WAITING} grants for messages not sent")));
        } else if ledger.admit(self.peer, header) {
            self.early_grants.push_back((label, grant));
        }
        Ok(())
    }

    fn end_frame(&mut self, body: Body, pair: &mut dyn Pair, ledger: &mut Ledger) -> Result<()> {
        match body.sink {
            Sink::Task(receive) if receive.filled < receive.len => self.filling.push_back(receive),
            Sink::Task(receive) => self.complete(receive, ledger),
            // A receive may have been posted while the payload was coming in.
            Sink::Stash { offset } => self.arrive(&body.header, Some(offset), ledger),
            Sink::Note(proof) if body.kind == Kind::Hello => {
                if !self.challenge.take().is_some_and(|due| due[..].ct_eq(&proof).into()) {
                    return Err(violation("no valid proof that it belongs to this job"));
                }
            }
            Sink::Note(note) if body.kind == Kind::Grant => {
                self.granted(&body.header, &note, ledger)?
            }
            Sink::Note(note) if body.kind == Kind::Expose => {
                if !ledger.contexts.is_over(body.header.group) {
                    self.exposed(&body.header, &note)?;
                }
            }
            Sink::Note(key) => {
                let sharer = pair.sharer().filter(|_| self.offers.len() < MAX_WAITING);
                let memory = sharer.ok_or_else(|| violation("an unwanted buffer"))?.import(&key)?;
                if !ledger.contexts.is_over(body.header.group) {
                    let Header { group, tag: number, .. } = body.header;
                    self.offers.push(Offer { group, number, memory });
                }
            }
            Sink::Window(..) | Sink::Discard => {}
        }
        Ok(())
    }

    /// Takes the oldest receive that the message matches, whether from this peer or from any.
    pub(crate) fn take_posted(&mut self, header: &Header, ledger: &mut Ledger) -> Option<Receive> {
        let matches = |receive: &Receive| receive.label == header.label();
        let own = self.posted.iter().position(matches);
        match ledger.from_any.iter().position(matches) {
            Some(any)
                if own.is_none_or(|own| ledger.from_any[any].ticket < self.posted[own].ticket) =>
            {
                ledger.from_any.remove(any)
            }
            _ => self.posted.remove(own?),
        }
    }

    /// Matches an announcement or a stashed payload, or keeps it for a later receive.
    fn arrive(&mut self, header: &Header, offset: Option<usize>, ledger: &mut Ledger) {
        let arrival = Arrival { header: *header, ticket: ledger.ticket(), offset };
        if let Some(receive) = self.take_posted(header, ledger) {
            self.claim(receive, arrival, ledger);
        } else if ledger.admit(self.peer, header) {
            self.stash.push(arrival);
        } else if offset.is_some() {
            self.outbound.refund(cost(header.payload as usize));
        }
    }

    pub(super) fn claim(&mut self, receive: Receive, arrival: Arrival, ledger: &mut Ledger) {
        if arrival.offset.is_some() {
            self.outbound.refund(cost(arrival.header.payload as usize));
        }
        let Some(mut receive) = ledger.accept(self.peer, receive, &arrival.header) else { return };
        if let Some(offset) = arrival.offset {
            let payload = self.stash.bytes(offset, receive.len);
            ledger.deliver(&mut receive, payload);
            self.complete(receive, ledger);
        } else {
            self.grant(&mut receive, arrival.header, ledger);
            self.filling.push_back(receive);
        }
    }

    fn complete(&mut self, receive: Receive, ledger: &mut Ledger) {
        self.counters.messages_received += 1;
        ledger.received(receive, self.peer);
    }
}
