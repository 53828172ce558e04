//! Takes bytes from a pair with as few copies and calls as the pair allows.

use tenon_transport_core::{Error, ErrorKind, Pair, Result};

use crate::memory::heap;

/// Read this far past a header, so that a small message costs one call.
const READ_AHEAD: usize = 8 << 10;
/// The size of the staging buffer: small enough that its bytes are still in cache when reduced.
const STAGING_BYTES: usize = 256 << 10;

/// A staging buffer, of which `start..end` has been received and not yet consumed.
pub(super) struct Reader {
    staging: Vec<u8>,
    start: usize,
    end: usize,
}

impl Reader {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { staging: heap::zeroed(STAGING_BYTES)?, start: 0, end: 0 })
    }

    /// Shows `take` the next bytes, once there are at least `least`, and consumes as many as it
    /// returns. `wanted` is how many are worth reading ahead. Returns 0 if too few have arrived.
    pub(super) fn peek_with(
        &mut self,
        pair: &mut dyn Pair,
        least: usize,
        wanted: usize,
        take: impl FnOnce(&[u8]) -> usize,
    ) -> Result<usize> {
        if self.end - self.start < least {
            let mut goal = (wanted + READ_AHEAD).min(STAGING_BYTES);
            if let Some(lender) = pair.lender() {
                if self.start == self.end {
                    match lender.peek()? {
                        [] => return Ok(0),
                        peeked if peeked.len() >= least => {
                            let taken = take(peeked);
                            lender.consume(taken);
                            return Ok(taken);
                        }
                        _ => {}
                    }
                }
                // Copy only the bytes that straddle two of the pair's own buffers.
                goal = least;
            }
            self.staging.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            while self.end < least {
                match receive(pair, &mut self.staging[self.end..goal])? {
                    0 => return Ok(0),
                    count => self.end += count,
                }
            }
        }
        let taken = take(&self.staging[self.start..self.end]);
        self.start += taken;
        Ok(taken)
    }

    /// Fills as much of `into` as it can, straight from the pair once nothing is staged.
    pub(super) fn read(&mut self, pair: &mut dyn Pair, into: &mut [u8]) -> Result<usize> {
        let staged = into.len().min(self.end - self.start);
        if staged == 0 {
            return receive(pair, into);
        }
        into[..staged].copy_from_slice(&self.staging[self.start..][..staged]);
        self.start += staged;
        Ok(staged)
    }
}

fn receive(pair: &mut dyn Pair, into: &mut [u8]) -> Result<usize> {
    match pair.try_recv(into)? {
        count if count <= into.len() => Ok(count),
        count => {
            let message =
                format!("the transport claims to have put {count} bytes in {}", into.len());
            Err(Error::new(ErrorKind::Protocol, message))
        }
    }
}
