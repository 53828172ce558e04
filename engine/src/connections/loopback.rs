//! The pair that joins a rank to itself, so that sending to oneself is no special case.

use std::collections::VecDeque;
use std::io::{IoSlice, Read, Write};

use tenon_transport_core::{Pair, Result};

use crate::memory::heap;

/// A queue of bytes.
#[derive(Default)]
pub(super) struct Loopback(VecDeque<u8>);

/// Sends wait while this much is unread.
const BACKLOG: usize = 1 << 20;

impl Pair for Loopback {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        if self.0.len() >= BACKLOG {
            return Ok(0);
        }
        let len = bytes.iter().map(|slice| slice.len()).sum();
        self.0.try_reserve(len).map_err(|_| heap::out_of_memory(len))?;
        Ok(self.0.write_vectored(bytes)?)
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        Ok(self.0.read(into)?)
    }
}
