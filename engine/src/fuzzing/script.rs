//! A pair that plays back given bytes and records what it is sent, in pieces that a seed chooses.

use std::collections::VecDeque;
use std::io::{IoSlice, Read};

use tenon_transport_core::{Lend, Pair, Result};

use crate::wire::mix;

/// The pair. Its seed also chooses whether it lets a reader peek at its buffer.
pub(super) struct Script {
    pub(super) incoming: VecDeque<u8>,
    pub(super) outgoing: Vec<u8>,
    lends: bool,
    longest_piece: u64,
    state: u64,
}

impl Script {
    pub(super) fn new(seed: u64) -> Self {
        let (incoming, outgoing) = Default::default();
        let longest_piece = [3, 70, 1000, 1 << 20][(seed >> 1) as usize % 4];
        Self { incoming, outgoing, lends: seed & 1 == 1, longest_piece, state: seed }
    }

    /// How many of `available` bytes move next.
    fn piece(&mut self, available: usize) -> usize {
        self.state = mix(self.state, 0);
        available.min(1 + (self.state % self.longest_piece) as usize)
    }
}

impl Pair for Script {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        let count = self.piece(bytes.iter().map(|slice| slice.len()).sum());
        self.outgoing.extend(bytes.iter().flat_map(|slice| slice.iter()).take(count));
        Ok(count)
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        let count = self.piece(into.len());
        Ok(self.incoming.read(&mut into[..count])?)
    }

    fn lender(&mut self) -> Option<&mut dyn Lend> {
        self.lends.then_some(self)
    }
}

impl Lend for Script {
    fn peek(&mut self) -> Result<&[u8]> {
        let count = self.piece(self.incoming.as_slices().0.len());
        Ok(&self.incoming.as_slices().0[..count])
    }

    fn consume(&mut self, count: usize) {
        self.incoming.drain(..count);
    }
}
