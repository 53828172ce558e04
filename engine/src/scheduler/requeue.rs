//! Puts the message of a dropped receive back, so that the next receive gets it.
//!
//! The message moves to memory of the engine's own, where the rest of it arrives if it is not yet
//! whole. It is older than any unexpected message, so new receives look here first. A receive that
//! finds it incomplete waits for it without being committed, and can be dropped in turn.
//!
//! A failed group may still deliver what has arrived. So a message whose receive fails is put back
//! too. If it is incomplete, a marker takes its place, so that the next receive fails and does not
//! silently skip to a later message.

use std::any::Any;

use tenon_transport_core::{Error, ErrorKind, Result};

use super::{Scheduler, Tasks};
use crate::memory::heap;
use crate::protocol::{Receivable, Receive, UpperLayer};
use crate::task::{Io, Task};
use crate::wire::{Envelope, GroupId, Header, Kind};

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

/// A message that has been put back.
struct Message {
    peer: usize,
    header: Header,
    order: u64,
    payload: Payload,
    /// The receive that waits for it to be whole.
    receive: Option<Receive>,
}

impl Message {
    /// Whether a new receive with `envelope`, from `from` or from any rank, can have it.
    fn is_free_for(&self, from: Option<usize>, envelope: Envelope) -> bool {
        self.receive.is_none()
            && self.header.envelope() == envelope
            && from.is_none_or(|peer| peer == self.peer)
    }
}

/// The bytes of such a message.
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

    /// The sender and the header of the message that a new receive would get here, if any. The inner
    /// `None` means that this message was lost, and so keeps later ones from being received.
    pub(super) fn next(
        &self,
        from: Option<usize>,
        envelope: Envelope,
    ) -> Option<Option<(usize, Header)>> {
        let message = self.0.iter().find(|message| message.is_free_for(from, envelope))?;
        Some((!matches!(message.payload, Payload::Lost)).then_some((message.peer, message.header)))
    }

    /// How many of the messages from `peer` the task waits for.
    pub(super) fn awaited_by(&self, task: usize, peer: usize) -> usize {
        let receives = self.0.iter().filter(|m| m.peer == peer).filter_map(|m| m.receive);
        receives.filter(|receive| receive.owner.task == task).count()
    }

    /// Forgets what `task` waits for, and gives up what it was still receiving.
    pub(super) fn detach(&mut self, task: usize) {
        self.withdraw(task);
        for Message { payload, .. } in &mut self.0 {
            if matches!(*payload, Payload::Arriving(by) if by == task) {
                *payload = Payload::Lost;
            }
        }
    }

    /// Takes the receives of `task` off the messages that they wait for.
    fn withdraw(&mut self, task: usize) {
        for message in &mut self.0 {
            message.receive.take_if(|receive| receive.owner.task == task);
        }
    }

    /// Drops the messages of a group on which nothing can be received any longer.
    pub(super) fn forget(&mut self, group: GroupId) {
        self.0.retain(|message| message.header.group != group);
    }
}

/// Wraps a task whose request was dropped, so that the rest of its message goes to `bytes`. The
/// caller may be using the original buffer again.
struct Diverted {
    task: Box<dyn Task>,
    transfer: usize,
    bytes: Vec<u8>,
    /// Whether the peer has the original buffer's remote key. The message must then finish arriving
    /// there, and is copied afterwards. That is safe because only memory that the request owns is
    /// ever registered.
    has_remote_key: bool,
}

// SAFETY: unless the peer has a remote key, only the engine writes to a target, and it asks for the
// target anew each time. `bytes` begins as a copy of it. With a remote key the target does not
// change. Every other transfer is the wrapped task's own.
unsafe impl Task for Diverted {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        self.task.advance(io)
    }

    fn source(&self, transfer: usize) -> &[u8] {
        self.task.source(transfer)
    }

    fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        if self.has_remote_key { self.task.target(transfer) } else { Some(&mut self.bytes) }
    }

    fn completed(&mut self, transfer: usize, _: usize, len: usize) {
        if self.has_remote_key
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

impl Tasks {
    /// Gives `receive` the oldest fitting message that was put back. Returns whether there was one.
    #[cold]
    pub(super) fn receive_requeued(&mut self, receive: Receive, from: Option<usize>) -> bool {
        let fits = |message: &&mut Message| message.is_free_for(from, receive.envelope);
        let Some(message) = self.requeued.0.iter_mut().find(fits) else { return false };
        message.receive = Some(receive);
        self.deliver_requeued();
        true
    }

    /// Called when `task` has received a whole message. If that message had been put back while it
    /// was arriving, this takes over its bytes.
    #[cold]
    pub(super) fn complete_requeued(&mut self, task: usize) {
        let is_its = |m: &&mut Message| matches!(m.payload, Payload::Arriving(by) if by == task);
        let receiver: &mut dyn Any = &mut *self.entries[task].task;
        if let Some(message) = self.requeued.0.iter_mut().find(is_its)
            && let Some(diverted) = receiver.downcast_mut::<Diverted>()
        {
            message.payload = Payload::Whole(std::mem::take(&mut diverted.bytes));
            self.deliver_requeued();
        }
    }

    /// Completes every receive that waits for a requeued message which is whole.
    fn deliver_requeued(&mut self) {
        let is_due =
            |m: &mut Message| m.receive.is_some() && matches!(m.payload, Payload::Whole(_));
        for message in self.requeued.0.extract_if(.., is_due).collect::<Vec<_>>() {
            if let Message { peer, header, order, payload: Payload::Whole(bytes), receive } =
                message
                && let Some(mut receive) = receive.and_then(|r| self.accept(peer, r, &header))
            {
                let matched = self.entries[receive.owner.task].matched.as_mut();
                matched.into_iter().for_each(|matched| matched.order = order);
                self.deliver(&mut receive, &bytes);
                self.received(receive, peer);
            }
        }
    }
}

impl Scheduler {
    /// Gives up the receive of a task that nobody will collect. Any send of its own goes on.
    /// Returns whether it had a receive, in which case [`match_requeued`](Self::match_requeued) is
    /// due.
    pub(crate) fn requeue(&mut self, id: usize) -> bool {
        let entry = &mut self.tasks.entries[id];
        if !entry.task.receives_message() {
            return false;
        }
        let (group, is_running) = (entry.group, entry.outcome.is_none());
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
            let me = self.connections.me;
            let error = error.during(self.connections.names.name(me)).blaming([me]);
            self.tasks.faults.push((group, error));
        }
        true
    }

    /// Before a task of a failed group is ended, puts back the message that it has matched, or a
    /// [`Payload::Lost`] marker, so that no later receive skips that message.
    pub(super) fn hold_place(&mut self, id: usize) {
        let entry = &mut self.tasks.entries[id];
        if self.tasks.groups.open[entry.group].health.receivable != Receivable::Nothing
            && !entry.task.is_on_accelerator()
            && let Some(matched) = entry.matched.take()
            && !(entry.received && self.put_back(id, matched).is_ok())
        {
            self.enqueue(id, matched, Payload::Lost);
        }
    }

    /// Requeues a matched message, and diverts the task if more of the message is to come.
    fn put_back(&mut self, id: usize, matched: Match) -> Result<()> {
        let Match { peer, transfer, len, .. } = matched;
        let entry = &mut self.tasks.entries[id];
        let has_remote_key = self.connections.get(peer).is_some_and(|link| link.has_remote_key(id));
        let bytes = match has_remote_key {
            true => heap::zeroed(len)?,
            false => heap::copy_of(entry.task.target(transfer).map_or(&[], |bytes| &bytes[..len]))?,
        };
        let payload = if entry.received {
            Payload::Whole(bytes)
        } else {
            let task = std::mem::replace(&mut entry.task, Box::new(Vacant));
            entry.task = Box::new(Diverted { task, transfer, bytes, has_remote_key });
            Payload::Arriving(id)
        };
        self.enqueue(id, matched, payload);
        Ok(())
    }

    /// Inserts a message among the requeued ones, in the order of their first matches.
    fn enqueue(&mut self, id: usize, matched: Match, payload: Payload) {
        let (entry, Match { peer, tag, len, order, .. }) = (&self.tasks.entries[id], matched);
        let mut header = Header::new(Kind::Eager);
        header.group = self.tasks.groups.open[entry.group].id;
        (header.tag, header.len, header.stamp) = (tag, len as u64, entry.stamp);
        let messages = &mut self.tasks.requeued.0;
        let place = messages.partition_point(|message| message.order < order);
        messages.insert(place, Message { peer, header, order, payload, receive: None });
    }

    /// Withdraws the unmatched receive of a task that also sends.
    fn withdraw_receive(&mut self, id: usize) {
        self.tasks.requeued.withdraw(id);
        self.unpost_receive(id);
        self.tasks.entries[id].transfers -= 1;
        self.tasks.transfers -= 1;
        self.tasks.schedule(id);
    }

    /// Matches the messages that were put back with receives that were already posted.
    pub(crate) fn match_requeued(&mut self) {
        for index in 0..self.tasks.requeued.0.len() {
            if let Message { peer, header, receive: None, .. } = self.tasks.requeued.0[index]
                && let Some(link) = self.connections.get_mut(peer)
            {
                self.tasks.requeued.0[index].receive = link.take_posted(&header, &mut self.tasks);
            }
        }
        self.tasks.deliver_requeued();
    }
}
