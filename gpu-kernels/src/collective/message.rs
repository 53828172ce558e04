//! The engine's task for a send or a receive on a GPU that is run or started.
//!
//! The engine matches such messages, so they have its tags and wildcards. The sender sends a *request
//! to send* (RTS) under the call's own tag, and the receiver answers with a *clear to send* (CTS) once
//! its stream has reached the call. When the sender's has too, it tells the receiver the message's
//! *turn* on the rings between the two, and both launch their kernels. So a message whose stream is
//! held up keeps no other waiting.

use tenon_collectives::device::Extent;
use tenon_engine::{Call, Io, Task};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::attempts::{Attempts, Marks};
use super::connection::{Purpose, Scope};
use super::faults::MESSAGE_FORMS;
use super::kernels::{Job, half};
use super::state::{Shared, State};
use crate::Gpu;

// The tags of the notes after an RTS are no caller's. Their low bits are the RTS's serial number.
const CTS: u64 = 2 << 61;
const TURN: u64 = 3 << 61;

/// The engine's transfers of a message task.
#[derive(Clone, Copy)]
enum Note {
    OwnRts,
    TheirCts,
    TheirRts,
    OwnCts,
    OwnTurn,
    TheirTurn,
}

/// An RTS holds the message's size and a serial number, a CTS nothing, and a turn its number.
type Words = [u64; 2];

/// How far a send or a receive has come.
enum Stage {
    /// It waits for the peer's note.
    Unmatched(Extent),
    /// It has the note of this member, and waits for its own stream.
    Matched(usize, Extent),
    /// A receive that waits for its turn.
    Cleared(Extent),
    Moving(Box<Attempts>),
    Done,
}

/// Dropping it waits until the GPU has stopped using its buffers.
pub(super) struct MessageTask {
    send: Stage,
    receive: Stage,
    /// The receiver and the sender, until the first notes have been posted.
    unposted: Option<(Option<usize>, Option<Option<usize>>)>,
    /// The sender and the number of elements, once a message has been matched.
    received: Option<(usize, usize)>,
    sends: bool,
    receives: bool,
    notes: [Words; 6],
    /// For each note that is complete, the world rank at its other end and its size.
    delivered: [Option<(usize, usize)>; 6],
    /// The call, with its tag as the root.
    call: Call,
    gpu: (Gpu, u32),
    marks: Marks,
    shared: Shared,
}

impl MessageTask {
    /// `serial` must differ from that of any other send of this rank that is in flight.
    pub(super) fn new(
        (call, serial): (Call, u64),
        send: Option<(usize, Extent)>,
        receive: Option<(Option<usize>, Extent)>,
        (gpu, marks): ((Gpu, u32), Marks),
        shared: Shared,
    ) -> Self {
        let mut notes = [Words::default(); 6];
        notes[Note::OwnRts as usize] = [send.map_or(0, |(_, it)| it.bytes as u64), serial];
        Self {
            send: send.map_or(Stage::Done, |(_, bytes)| Stage::Unmatched(bytes)),
            receive: receive.map_or(Stage::Done, |(_, room)| Stage::Unmatched(room)),
            unposted: Some((send.map(|(to, _)| to), receive.map(|(from, _)| from))),
            received: None,
            sends: send.is_some(),
            receives: receive.is_some(),
            notes,
            delivered: [None; 6],
            call,
            gpu,
            marks,
            shared,
        }
    }

    /// Posts the first notes. That does not wait for the stream, so that messages match in the order
    /// of the calls.
    fn post(&mut self, io: &mut Io<'_>) -> Result<()> {
        let Some((to, from)) = self.unposted.take() else { return Ok(()) };
        let (tag, len) = (self.call.root.into(), size_of::<Words>());
        if let Some(to) = to {
            io.send(Note::OwnRts as usize, to, tag, len)?;
            match self.notes[Note::OwnRts as usize] {
                // The RTS of an empty message says everything.
                [0, _] => self.send = Stage::Done,
                [_, serial] => io.recv(Note::TheirCts as usize, Some(to), CTS | serial, len)?,
            }
        }
        from.map_or(Ok(()), |from| io.recv(Note::TheirRts as usize, from, tag, len))
    }

    /// The sender of a note from a peer, as a member of the group, and the note, once it has come.
    fn take(&mut self, io: &Io<'_>, note: Note) -> Result<Option<(usize, Words)>> {
        let Some((peer, len)) = self.delivered[note as usize].take() else { return Ok(None) };
        match io.member(peer).filter(|_| len == size_of::<Words>()) {
            Some(member) => Ok(Some((member, self.notes[note as usize]))),
            None => {
                let message = format!("rank {peer} sent a malformed note; run one build of Tenon");
                Err(Error::new(ErrorKind::Protocol, message).blaming([peer]))
            }
        }
    }

    fn moving(
        &self,
        state: &mut State,
        (peer, sends): (usize, bool),
        turn: u64,
        bytes: Extent,
    ) -> Result<Stage> {
        let rank = state.connection(Scope::Pair(peer))?.rank_of(peer).unwrap_or(0);
        let job = Job::Message(half(self.call, &state.message_rings, (rank, sends), bytes));
        let place = (Scope::Pair(peer), Purpose::Requests { sends });
        Ok(Stage::Moving(Box::new(Attempts::new(place, turn, job, (&self.gpu.0, self.gpu.1))?)))
    }

    /// Takes up the RTS of the member `sender`, for a message of `bytes`.
    fn accept(&mut self, io: &Io<'_>, sender: usize, bytes: u64, room: Extent) -> Result<Stage> {
        let elements = |bytes: u64| bytes / u64::from(self.call.element_size.max(1));
        if bytes > room.bytes as u64 {
            let sent = format!("sent {} elements", elements(bytes));
            let wanted = format!("passed a buffer for {}", elements(room.bytes as u64));
            return Err(io.mismatch(sender, &sent, &wanted, "make the counts agree"));
        }
        self.received = Some((sender, elements(bytes) as usize));
        let message = Extent { bytes: bytes as usize, ..room };
        Ok(if bytes == 0 { Stage::Done } else { Stage::Matched(sender, message) })
    }

    fn work(&mut self, state: &mut State, io: &mut Io<'_>) -> Result<()> {
        if let Stage::Unmatched(bytes) = self.send
            && let Some((receiver, _)) = self.take(io, Note::TheirCts)?
        {
            self.send = Stage::Matched(receiver, bytes);
        }
        if let Stage::Unmatched(room) = self.receive
            && let Some((sender, [bytes, _])) = self.take(io, Note::TheirRts)?
        {
            self.receive = self.accept(io, sender, bytes, room)?;
        }
        if let Stage::Cleared(bytes) = self.receive
            && let Some((sender, [turn, _])) = self.take(io, Note::TheirTurn)?
        {
            self.receive = self.moving(state, (sender, false), turn, bytes)?;
        }
        if !self.is_busy() || !self.marks.are_reached()? {
            return Ok(());
        }
        let len = size_of::<Words>();
        if let Stage::Matched(sender, bytes) = self.receive {
            let [_, serial] = self.notes[Note::TheirRts as usize];
            io.send(Note::OwnCts as usize, sender, CTS | serial, len)?;
            io.recv(Note::TheirTurn as usize, Some(sender), TURN | serial, len)?;
            self.receive = Stage::Cleared(bytes);
        }
        if let Stage::Matched(receiver, bytes) = self.send {
            let purpose = Purpose::Requests { sends: true };
            let turn = state.connection(Scope::Pair(receiver))?.turns[purpose.index()].issue();
            self.notes[Note::OwnTurn as usize] = [turn, 0];
            let [_, serial] = self.notes[Note::OwnRts as usize];
            io.send(Note::OwnTurn as usize, receiver, TURN | serial, len)?;
            self.send = self.moving(state, (receiver, true), turn, bytes)?;
        }
        for stage in [&mut self.send, &mut self.receive] {
            if let Stage::Moving(attempts) = stage
                // SAFETY: the promise made to `Executor::task`.
                && unsafe { attempts.advance(state, io) }?
            {
                *stage = Stage::Done;
            }
        }
        Ok(())
    }

    /// Whether it waits for something other than a note.
    fn is_busy(&self) -> bool {
        let is_busy = |stage| matches!(stage, &Stage::Matched(..) | &Stage::Moving(_));
        is_busy(&self.send) || is_busy(&self.receive)
    }
}

// SAFETY: each transfer has a note of its own, in the boxed task.
unsafe impl Task for MessageTask {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        self.post(io)?;
        let shared = self.shared.clone();
        let has_worked =
            shared.try_lock().map(|mut state| self.work(&mut state, io)).transpose()?;
        if has_worked.is_none() || self.is_busy() {
            io.poll_later();
        }
        Ok(matches!((&self.send, &self.receive), (Stage::Done, Stage::Done)))
    }

    fn receives_message(&self) -> bool {
        self.receives
    }

    fn only_receives(&self) -> bool {
        self.receives && !self.sends
    }

    fn is_on_accelerator(&self) -> bool {
        true
    }

    fn received_on_accelerator(&self) -> Option<(usize, usize)> {
        self.received
    }

    fn source(&self, transfer: usize) -> &[u8] {
        bytemuck::bytes_of(&self.notes[transfer])
    }

    fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        Some(bytemuck::bytes_of_mut(&mut self.notes[transfer]))
    }

    fn local_cause(&self) -> Option<&'static str> {
        let is_unmatched =
            [&self.send, &self.receive].iter().any(|it| matches!(it, Stage::Unmatched(_)));
        self.marks.cause().or(is_unmatched.then_some(MESSAGE_FORMS))
    }

    fn completed(&mut self, transfer: usize, peer: usize, len: usize) {
        self.delivered[transfer] = Some((peer, len));
    }
}
