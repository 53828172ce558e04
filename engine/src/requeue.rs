//! Puts the message of a dropped receive back, so that the next receive gets it.
//!
//! The message moves to memory of the engine's own, where the rest of it arrives if it is not yet
//! whole. It is older than any message that is still unmatched, so receives look here first. One
//! that finds it incomplete waits for it without being committed, and can be dropped in turn.
//!
//! A failed group may still deliver what has arrived. So a message whose receive fails is put back
//! too, or else leaves a marker, lest the next receive take a later message for it.

use std::any::Any;

use tenon_transport_core::{Error, ErrorKind, Result};

use super::context::{GroupId, Remains};
use super::frame::{Header, Kind};
use super::heap;
use super::ledger::{Ledger, Receive};
use super::progress::Engine;
use super::task::{Io, Task};

/// The point-to-point message that a task's receive has matched.
#[derive(Clone, Copy)]
pub(super) struct Match {
    pub(super) peer: usize,
    pub(super) transfer: usize,
    pub(super) tag: u64,
    pub(super) len: usize,
    /// Grows with each message's first match, and so keeps the order in which they were sent.
    pub(super) order: u64,
}

struct Message {
    peer: usize,
    header: Header,
    order: u64,
    payload: Payload,
    /// The receive that waits for it to be whole.
    receive: Option<Receive>,
}

enum Payload {
    /// This task, which is [`Diverted`], is still receiving it.
    Arriving(usize),
    Whole(Vec<u8>),
    /// Its group failed before it was whole. A receive that gets it waits, and so fails too.
    Lost,
}

/// The messages that have been put back, oldest first.
#[derive(Default)]
pub(super) struct Requeued(Vec<Message>);

impl Requeued {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many of the messages from `peer` the task waits for.
    pub(super) fn awaited_by(&self, task: usize, peer: usize) -> usize {
        let receives = self.0.iter().filter(|m| m.peer == peer).filter_map(|m| m.receive);
        receives.filter(|receive| receive.owner.task == task).count()
    }

    /// Forgets what `task` waits for, and gives up what it was still receiving.
    pub(super) fn strike(&mut self, task: usize) {
        self.withdraw(task);
        for Message { payload, .. } in &mut self.0 {
            if matches!(*payload, Payload::Arriving(by) if by == task) {
                *payload = Payload::Lost;
            }
        }
    }

    fn withdraw(&mut self, task: usize) {
        for message in &mut self.0 {
            message.receive.take_if(|receive| receive.owner.task == task);
        }
    }

    pub(super) fn forget(&mut self, group: GroupId) {
        self.0.retain(|message| message.header.group != group);
    }
}

/// A task whose receive no longer fills its caller's buffer, which the caller may be using again.
struct Diverted {
    task: Box<dyn Task>,
    transfer: usize,
    bytes: Vec<u8>,
    /// Whether the peer puts into the caller's buffer, which must then serve until the end. Only
    /// memory that the request owns is ever registered, so nobody else can be using it.
    is_exposed: bool,
}

// SAFETY: only the engine writes to a target that is not exposed, and it asks for the target anew
// each time. `bytes` begins as a copy of it. Every other transfer is the wrapped task's own.
unsafe impl Task for Diverted {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        self.task.advance(io)
    }

    fn source(&self, transfer: usize) -> &[u8] {
        self.task.source(transfer)
    }

    fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        if self.is_exposed { self.task.target(transfer) } else { Some(&mut self.bytes) }
    }

    fn completed(&mut self, transfer: usize, _: usize, len: usize) {
        if self.is_exposed
            && transfer == self.transfer
            && let Some(target) = self.task.target(transfer)
        {
            self.bytes.copy_from_slice(&target[..len]);
        }
    }
}

/// Holds a task's place while it is being wrapped.
struct Vacant;

// SAFETY: it makes no transfers.
unsafe impl Task for Vacant {
    fn advance(&mut self, _: &mut Io<'_>) -> Result<bool> {
        Ok(true)
    }
}

impl Ledger {
    /// Gives `receive` the oldest fitting message that was put back. Returns whether there was one.
    #[cold]
    pub(super) fn receive_requeued(&mut self, receive: Receive, from: Option<usize>) -> bool {
        let fits = |message: &&mut Message| {
            message.receive.is_none()
                && message.header.label() == receive.label
                && from.is_none_or(|peer| peer == message.peer)
        };
        let Some(message) = self.requeued.0.iter_mut().find(fits) else { return false };
        message.receive = Some(receive);
        self.deliver_requeued();
        true
    }

    /// Takes over the message that `task` has just received, if it was put back on its way.
    #[cold]
    pub(super) fn complete_requeued(&mut self, task: usize) {
        let is_its = |m: &&mut Message| matches!(m.payload, Payload::Arriving(by) if by == task);
        let receiver: &mut dyn Any = &mut *self.tasks[task].task;
        if let Some(message) = self.requeued.0.iter_mut().find(is_its)
            && let Some(diverted) = receiver.downcast_mut::<Diverted>()
        {
            message.payload = Payload::Whole(std::mem::take(&mut diverted.bytes));
            self.deliver_requeued();
        }
    }

    fn deliver_requeued(&mut self) {
        let is_due =
            |m: &mut Message| m.receive.is_some() && matches!(m.payload, Payload::Whole(_));
        for message in self.requeued.0.extract_if(.., is_due).collect::<Vec<_>>() {
            if let Message { peer, header, order, payload: Payload::Whole(bytes), receive } =
                message
                && let Some(mut receive) = receive.and_then(|r| self.accept(peer, r, &header))
            {
                let matched = self.tasks[receive.owner.task].matched.as_mut();
                matched.into_iter().for_each(|matched| matched.order = order);
                self.deliver(&mut receive, &bytes);
                self.received(receive, peer);
            }
        }
    }
}

impl Engine {
    /// Gives up the receive of a task that nobody will collect. Any send of its own goes on.
    pub(super) fn requeue(&mut self, id: usize) {
        let entry = &mut self.ledger.tasks[id];
        if !entry.task.receives_message() {
            return;
        }
        let (group, is_running) = (entry.context, entry.outcome.is_none());
        let requeued = match entry.matched.take() {
            Some(_) if entry.task.is_on_accelerator() => Err(Error::new(
                ErrorKind::Aborted,
                "a message was lost, since its receive into a GPU's memory was dropped; wait for \
                 such a request, or withdraw it with `reclaim`",
            )),
            Some(matched) if entry.received || is_running => self.put_back(id, matched),
            None if is_running && !entry.task.is_on_accelerator() => {
                self.withdraw_receive(id);
                Ok(())
            }
            _ => Ok(()),
        };
        if let Err(error) = requeued {
            let me = self.links.me;
            let error = error.during(self.links.names.name(me)).blaming([me]);
            self.ledger.faults.push((group, error));
        }
        self.guarded(|engine| {
            engine.offer_requeued();
            true
        });
    }

    /// Keeps the place of any message that a task of a failed group has matched, before it fails.
    pub(super) fn hold_place(&mut self, id: usize) {
        let entry = &mut self.ledger.tasks[id];
        if self.ledger.contexts.open[entry.context].remains != Remains::Nothing
            && !entry.task.is_on_accelerator()
            && let Some(matched) = entry.matched.take()
            && !(entry.received && self.put_back(id, matched).is_ok())
        {
            self.enqueue(id, matched, Payload::Lost);
        }
    }

    fn put_back(&mut self, id: usize, matched: Match) -> Result<()> {
        let Match { peer, transfer, len, .. } = matched;
        let entry = &mut self.ledger.tasks[id];
        let is_exposed = self.links.get(peer).is_some_and(|link| link.is_exposed(id));
        let bytes = match is_exposed {
            true => heap::zeroed(len)?,
            false => heap::copy_of(entry.task.target(transfer).map_or(&[], |bytes| &bytes[..len]))?,
        };
        let payload = if entry.received {
            Payload::Whole(bytes)
        } else {
            let task = std::mem::replace(&mut entry.task, Box::new(Vacant));
            entry.task = Box::new(Diverted { task, transfer, bytes, is_exposed });
            Payload::Arriving(id)
        };
        self.enqueue(id, matched, payload);
        Ok(())
    }

    fn enqueue(&mut self, id: usize, matched: Match, payload: Payload) {
        let (entry, Match { peer, tag, len, order, .. }) = (&self.ledger.tasks[id], matched);
        let mut header = Header::new(Kind::Eager);
        header.group = self.ledger.contexts.open[entry.context].id;
        (header.tag, header.len, header.stamp) = (tag, len as u64, entry.stamp);
        let messages = &mut self.ledger.requeued.0;
        let place = messages.partition_point(|message| message.order < order);
        messages.insert(place, Message { peer, header, order, payload, receive: None });
    }

    /// Withdraws the unmatched receive of a task that also sends.
    fn withdraw_receive(&mut self, id: usize) {
        self.ledger.requeued.withdraw(id);
        self.ledger.from_any.retain(|receive| receive.owner.task != id);
        for peer in self.links.talked_to.clone() {
            self.links.get_mut(peer).into_iter().for_each(|link| link.withdraw_receives(id));
        }
        self.ledger.tasks[id].transfers -= 1;
        self.ledger.transfers -= 1;
        self.ledger.schedule(id);
    }

    /// Matches the messages that were put back with receives that were already posted.
    pub(super) fn offer_requeued(&mut self) {
        for index in 0..self.ledger.requeued.0.len() {
            if let Message { peer, header, receive: None, .. } = self.ledger.requeued.0[index]
                && let Some(link) = self.links.get_mut(peer)
            {
                self.ledger.requeued.0[index].receive = link.take_posted(&header, &mut self.ledger);
            }
        }
        self.ledger.deliver_requeued();
    }
}
