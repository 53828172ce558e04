//! Checks the arguments of a window's methods. A bad one fails the group, since a peer may be
//! waiting for the put or the signal that is now not made.

use std::ops::Range;

use bytemuck::Pod;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::Window;

impl<T: Pod> Window<T> {
    /// Fails the group for a bad argument of `method`, and returns the error.
    pub(super) fn reject(&self, method: &str, message: String) -> Error {
        self.communicator.reject(method, Error::new(ErrorKind::InvalidArgument, message))
    }

    /// Checks that `rank` is a member, and returns its world rank.
    pub(super) fn check_rank(&self, method: &str, argument: &str, rank: usize) -> Result<usize> {
        let members = self.communicator.members();
        members.get(rank).copied().ok_or_else(|| {
            self.reject(
                method,
                format!("`{argument}` is rank {rank}, but the group has {} ranks", members.len()),
            )
        })
    }

    pub(super) fn check_signal(&self, method: &str, signal: usize) -> Result<()> {
        if signal < self.signals {
            return Ok(());
        }
        Err(self.reject(
            method,
            format!("`signal` is {signal}, but the window has {} signals", self.signals),
        ))
    }

    /// Checks that `count` elements from `start` on lie in the window, and returns their range in
    /// bytes.
    pub(super) fn check_span(
        &self,
        method: &str,
        argument: &str,
        start: usize,
        count: usize,
    ) -> Result<Range<usize>> {
        if start <= self.len && count <= self.len - start {
            return Ok(start * size_of::<T>()..(start + count) * size_of::<T>());
        }
        let len = self.len;
        Err(self.reject(
            method,
            format!(
                "`{argument}` asks for {count} elements from {start} on, but the window has {len}"
            ),
        ))
    }
}
