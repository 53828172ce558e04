//! A send, a receive, or both at once.

use std::sync::Arc;

use tenon_engine::{Io, Task, out_of_memory};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::{Resize, Span};

const SEND: usize = 0;
const RECEIVE: usize = 1;

/// What a receive got, or what a [probe](crate::Group::probe) found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender's rank in the group.
    pub source: usize,
    /// How many elements it sent. The rest of the buffer is unchanged.
    pub count: usize,
}

/// The engine's task for a point-to-point call. `receive` has no rank if any source will do.
pub(crate) struct Transfer {
    members: Arc<[usize]>,
    pub(crate) send: Option<(usize, Span)>,
    pub(crate) receive: Option<(Option<usize>, Span)>,
    /// Set while the receive's span is the address of a vector that awaits its message's length.
    pub(crate) resize: Option<Resize>,
    pub(crate) tag: u32,
    pub(crate) element_size: usize,
    pub(crate) posted: bool,
    pub(crate) received: Option<Received>,
}

impl Transfer {
    pub(crate) fn new(members: Arc<[usize]>) -> Self {
        Self {
            members,
            send: None,
            receive: None,
            resize: None,
            tag: 0,
            element_size: 1,
            posted: false,
            received: None,
        }
    }
}

// SAFETY: its spans are set before it starts or by `make_room`, and it never touches their bytes.
unsafe impl Task for Transfer {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        if !std::mem::replace(&mut self.posted, true) {
            if let Some((to, input)) = self.send {
                io.send(SEND, to, self.tag.into(), input.len())?;
            }
            if let Some((from, output)) = self.receive {
                let room = match self.resize {
                    // Elements of no size take no bytes, however many there are.
                    Some(_) if self.element_size > 0 => usize::MAX,
                    _ => output.len(),
                };
                io.recv(RECEIVE, from, self.tag.into(), room)?;
            }
        }
        Ok(true)
    }

    fn receives_message(&self) -> bool {
        self.receive.is_some()
    }

    fn sends_message(&self) -> bool {
        self.send.is_some()
    }

    fn make_room(&mut self, _: usize, len: usize) -> Result<()> {
        if let (Some(resize), Some((_, output))) = (self.resize.take(), &mut self.receive) {
            // SAFETY: `Operation::recv_vec` pairs `resize` with the address of a vector of its type,
            // which the caller lends, exclusively, for as long as the task is in the engine.
            *output = unsafe { resize(*output, len) }.ok_or_else(|| out_of_memory(len))?;
        }
        Ok(())
    }

    fn source(&self, _: usize) -> &[u8] {
        // SAFETY: the caller lends the input for as long as the task is in the engine.
        self.send.map_or(&[], |(_, input)| unsafe { input.read() })
    }

    fn target(&mut self, _: usize) -> Option<&mut [u8]> {
        // SAFETY: the caller lends the output, exclusively, for as long as the task is in the engine.
        self.receive.map(|(_, output)| unsafe { output.write() })
    }

    fn completed(&mut self, transfer: usize, peer: usize, len: usize) {
        if transfer == RECEIVE {
            let named = self.receive.and_then(|(from, _)| from);
            let from = named.or_else(|| self.members.iter().position(|&member| member == peer));
            self.received =
                from.map(|source| Received { source, count: len / self.element_size.max(1) });
        }
    }
}

impl Received {
    /// Unwraps the outcome of a completed receive, which is missing only if the sender is no
    /// member.
    pub(crate) fn required(received: Option<Self>) -> Result<Self> {
        let not_a_member =
            || Error::new(ErrorKind::Protocol, "a rank outside the group sent to it");
        received.ok_or_else(not_a_member)
    }
}
