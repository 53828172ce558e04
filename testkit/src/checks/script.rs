//! A minimal task for the engine, with which the checks send and receive. It posts a list of
//! transfers all at once, on buffers that it owns.

use std::any::Any;
use std::ops::DerefMut;
use std::time::Duration;

use tenon_engine::{Call, Communicator, Finished, Io, Task, Work};
use tenon_transport_core::Result;

pub(super) const LIMIT: Duration = Duration::from_secs(60);

struct Transfer {
    sends: bool,
    peer: usize,
    tag: u64,
    bytes: Box<dyn DerefMut<Target = [u8]> + Send>,
    /// How many bytes were received.
    len: usize,
}

#[derive(Default)]
pub(super) struct Script {
    transfers: Vec<Transfer>,
    posted: bool,
    /// Whether the script runs as a collective that receives its messages in pieces, as a reduction
    /// does.
    absorbs: bool,
}

impl Script {
    pub(super) fn absorbing() -> Self {
        Self { absorbs: true, ..Self::default() }
    }

    pub(super) fn send(mut self, peer: usize, tag: u64, bytes: Vec<u8>) -> Self {
        self.transfers.push(Transfer { sends: true, peer, tag, bytes: Box::new(bytes), len: 0 });
        self
    }

    pub(super) fn recv(mut self, peer: usize, tag: u64, len: usize) -> Self {
        self.transfers.push(Transfer {
            sends: false,
            peer,
            tag,
            bytes: Box::new(vec![0; len]),
            len: 0,
        });
        self
    }

    /// Moves the buffers of its sends, its receives or both into the library's memory.
    pub(super) fn allocated(mut self, comm: &Communicator, sends: bool, receives: bool) -> Self {
        for transfer in self.transfers.iter_mut().filter(|t| if t.sends { sends } else { receives })
        {
            let mut allocation = comm.alloc(transfer.bytes.len()).expect("allocating");
            allocation.copy_from_slice(&transfer.bytes);
            transfer.bytes = Box::new(allocation);
        }
        self
    }

    pub(super) fn of(task: Box<dyn Task>) -> Self {
        *(task as Box<dyn Any>).downcast().expect("a script")
    }

    pub(super) fn bytes(&mut self, transfer: usize) -> &mut [u8] {
        &mut self.transfers[transfer].bytes
    }

    pub(super) fn work(self) -> Work {
        Work { call: Call::default(), collective: self.absorbs, task: Box::new(self) }
    }

    /// Returns what each receive got.
    pub(super) fn run(self, comm: &Communicator) -> Result<Vec<Vec<u8>>> {
        Self::received(comm.run(self.work(), LIMIT))
    }

    pub(super) fn received(finished: Finished) -> Result<Vec<Vec<u8>>> {
        finished.result?;
        let receives = Self::of(finished.task).transfers.into_iter().filter(|t| !t.sends);
        Ok(receives.map(|receive| receive.bytes[..receive.len].to_vec()).collect())
    }
}

// SAFETY: each transfer has a buffer of its own, which nothing else touches while it runs.
unsafe impl Task for Script {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        if !std::mem::replace(&mut self.posted, true) {
            for (index, Transfer { sends, peer, tag, bytes, .. }) in
                self.transfers.iter().enumerate()
            {
                match sends {
                    true => io.send(index, *peer, *tag, bytes.len())?,
                    false => io.recv(index, Some(*peer), *tag, bytes.len())?,
                }
            }
        }
        Ok(true)
    }

    fn source(&self, transfer: usize) -> &[u8] {
        &self.transfers[transfer].bytes
    }

    fn target(&mut self, transfer: usize) -> Option<&mut [u8]> {
        (!self.absorbs).then(|| &mut self.transfers[transfer].bytes[..])
    }

    fn absorb(&mut self, transfer: usize, offset: usize, piece: &[u8]) {
        assert!(offset.is_multiple_of(8), "a piece starts at {offset}");
        self.transfers[transfer].bytes[offset..][..piece.len()].copy_from_slice(piece);
    }

    fn completed(&mut self, transfer: usize, _: usize, len: usize) {
        self.transfers[transfer].len = len;
    }
}
