//! A real link, with just enough of an engine around it to send and receive.

use std::any::Any;

use tenon_transport_core::Result;

use super::script::Script;
use crate::connections::io::{self, Receiver};
use crate::groups::GroupState;
use crate::protocol::{Limits, Link, MAX_WAITING, Owner, Receive, UpperLayer};
use crate::scheduler::{Entry, Tasks, Withdrawal};
use crate::task::{Io, Task, Work};
use crate::wire::{GRAIN, GroupId, HEADER, Header, Kind, POINT_TO_POINT, Stamp};

pub(super) const PROOF: [u8; 32] = [7; 32];
pub(super) const EAGER_LIMIT: usize = 100;
const FRAME_SIZE: usize = 128;
/// The most bytes of one peer's unexpected eager messages that a receiver is documented to keep.
pub(super) const UNEXPECTED_LIMIT: usize = 1 << 20;

/// A message whose bytes follow from its tag and length.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub(super) tag: u64,
    pub(super) collective: bool,
    pub(super) len: usize,
}

impl Message {
    pub(super) fn header(self, kind: Kind) -> Header {
        let mut header = Header::new(kind);
        header.group = GroupId::WORLD;
        header.tag = if self.collective { self.tag } else { self.tag | POINT_TO_POINT };
        header.len = self.len as u64;
        header
    }

    pub(super) fn bytes(self) -> Vec<u8> {
        (0..self.len as u64).map(|index| ((index + 31 * self.tag) % 251) as u8).collect()
    }
}

/// The one task of a side. Odd transfers are absorbed, as a reduction's are.
#[derive(Default)]
struct Transfers {
    buffers: Vec<Vec<u8>>,
    complete: Vec<bool>,
}

// SAFETY: each transfer has a buffer of its own, and no device is involved.
unsafe impl Task for Transfers {
    fn advance(&mut self, _: &mut Io<'_>) -> Result<bool> {
        Ok(true)
    }

    fn source(&self, transfer: usize) -> &[u8] {
        &self.buffers[transfer]
    }

    fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        transfer.is_multiple_of(2).then_some(&mut self.buffers[transfer][..])
    }

    fn absorb(&mut self, transfer: usize, offset: usize, piece: &[u8]) {
        assert!(offset.is_multiple_of(GRAIN), "a piece splits an element");
        self.buffers[transfer][offset..][..piece.len()].copy_from_slice(piece);
    }

    fn completed(&mut self, transfer: usize, _: usize, len: usize) {
        assert!(!std::mem::replace(&mut self.complete[transfer], true), "it completed twice");
        assert!(len <= self.buffers[transfer].len(), "it outgrew its buffer");
    }
}

/// One end of a connection, as rank 0 of two.
pub(super) struct Side {
    link: Link,
    receiver: Receiver,
    tasks: Tasks,
    task: usize,
    pub(super) pair: Script,
}

impl Side {
    pub(super) fn new(seed: u64) -> Self {
        let mut tasks = Tasks::default();
        let (describe, names) = (|call: &_| format!("{call:?}"), Default::default());
        let world = GroupState::new(GroupId::WORLD, [0, 1].into(), 0, describe, names);
        let (call, task) = (Default::default(), Box::<Transfers>::default());
        let (work, world) =
            (Work { call, collective: false, task }, tasks.groups.insert(world, None));
        tasks.rma.reset(world);
        let task = tasks.entries.insert(Entry::new(work, world, Stamp::default(), false));
        let mut link = Link::new(1, Limits::new(EAGER_LIMIT, FRAME_SIZE), None).expect("memory");
        link.send_hello(PROOF, PROOF);
        Self {
            link,
            receiver: Receiver::new().expect("memory"),
            tasks,
            task,
            pair: Script::new(seed),
        }
    }

    /// A side whose peer has proved that it belongs to the job.
    pub(super) fn authenticated(seed: u64) -> Self {
        let mut side = Self::new(seed);
        side.feed(&frame(Header::new(Kind::Hello), &PROOF)).expect("the hello is valid");
        side
    }

    /// Returns the ordinal of the message's RTS, if it has one.
    pub(super) fn send(&mut self, message: Message) -> Option<u64> {
        let owner = self.add_transfer(message.bytes());
        self.link.send(message.header(Kind::Eager), owner).expect("few sends are waiting")
    }

    /// Asks the peer to give back the send of `message` whose RTS has `ordinal`.
    pub(super) fn withdraw(&mut self, message: Message, ordinal: u64) {
        self.tasks.entries[self.task].withdrawal = Withdrawal::Asked;
        self.link.withdraw_send(message.header(Kind::Rts).envelope(), ordinal);
    }

    /// How many sends and receives have neither completed nor been withdrawn.
    #[cfg(test)]
    pub(super) fn open_transfers(&self) -> usize {
        self.tasks.open_transfers()
    }

    pub(super) fn receive(&mut self, message: Message) {
        let (header, len) = (message.header(Kind::Eager), message.len);
        let (owner, envelope, serial) =
            (self.add_transfer(vec![0; len]), header.envelope(), self.tasks.next_serial());
        let receive = Receive::new(owner, envelope, serial, len);
        self.link.receive(receive, header, &mut self.tasks);
    }

    /// Serves the link until it has read `stream`, or its last frame, and has nothing to write.
    pub(super) fn feed(&mut self, stream: &[u8]) -> Result<()> {
        self.pair.incoming.extend(stream);
        let mut outcome = Ok(true);
        while let Ok(true) = outcome {
            outcome = self.serve();
        }
        let (eager, rts): (Vec<&Header>, _) =
            self.link.unmatched().partition(|header| matches!(header.kind(), Ok(Kind::Eager)));
        let kept: usize = eager.iter().map(|header| HEADER + header.payload as usize).sum();
        assert!(kept <= UNEXPECTED_LIMIT && rts.len() <= MAX_WAITING, "it keeps too much");
        assert!(outcome.is_err() || self.link.ended || self.pair.incoming.is_empty(), "it stalls");
        outcome.map(drop)
    }

    /// The buffer of each transfer that is complete, in the order of posting.
    #[cfg(test)]
    pub(super) fn completed(&mut self) -> Vec<Vec<u8>> {
        let Transfers { buffers, complete, .. } = self.transfers();
        buffers.iter().zip(complete).filter(|(_, done)| **done).map(|(b, _)| b.clone()).collect()
    }

    fn serve(&mut self) -> Result<bool> {
        let read = !self.link.ended
            && self.receiver.read(&mut self.pair, &mut self.link, &mut self.tasks)?.progressed;
        Ok(io::write(&mut self.pair, &mut self.link, &mut self.tasks)? || read)
    }

    /// Adds a transfer of `buffer` to the side's task.
    fn add_transfer(&mut self, buffer: Vec<u8>) -> Owner {
        self.tasks.transfers += 1;
        self.tasks.entries[self.task].transfers += 1;
        let Transfers { buffers, complete, .. } = self.transfers();
        buffers.push(buffer);
        complete.push(false);
        Owner { transfer: buffers.len() - 1, task: self.task }
    }

    fn transfers(&mut self) -> &mut Transfers {
        let task: &mut dyn Any = &mut *self.tasks.entries[self.task].task;
        task.downcast_mut().expect("a side has no other task")
    }
}

/// The bytes of a frame on the wire.
pub(super) fn frame(mut header: Header, payload: &[u8]) -> Vec<u8> {
    header.payload = payload.len() as u32;
    [bytemuck::bytes_of(&header), payload].concat()
}
