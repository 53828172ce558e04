//! Memory that is registered on every rail.

use std::any::Any;

use crate::{Buffer, Error, ErrorKind, Memory, Result};

/// The longest remote key that one rail may have.
const MAX_KEY: usize = 30;

pub(super) struct BondedBuffer {
    memory: Memory,
    rails: Vec<Box<dyn Buffer>>,
    /// Each rail's remote key, after a byte that gives its length.
    key: Vec<u8>,
}

impl BondedBuffer {
    pub(super) fn new(memory: Memory, rails: Vec<Box<dyn Buffer>>) -> Result<Self> {
        let mut key = Vec::new();
        for part in rails.iter().map(|rail| rail.remote_key()) {
            if part.len() > MAX_KEY {
                let message = format!("a rail's remote key has more than {MAX_KEY} bytes");
                return Err(Error::new(ErrorKind::Transport, message));
            }
            key.push(part.len() as u8);
            key.extend(part);
        }
        Ok(Self { memory, rails, key })
    }

    /// The registration of a bonded `buffer` on one rail.
    pub(super) fn on(buffer: &dyn Buffer, rail: usize) -> Result<&dyn Buffer> {
        let bonded = (buffer as &dyn Any).downcast_ref::<Self>();
        let found = bonded.and_then(|bonded| Some(&**bonded.rails.get(rail)?));
        found.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "a buffer of another device"))
    }

    /// One rail's part of a bonded remote key.
    pub(super) fn key_on(mut key: &[u8], rail: usize) -> Result<&[u8]> {
        let mut parts = std::iter::from_fn(|| {
            let (&len, rest) = key.split_first()?;
            let part;
            (part, key) = rest.split_at_checked(len.into())?;
            Some(part)
        });
        parts.nth(rail).ok_or_else(|| Error::new(ErrorKind::Protocol, "an unreadable remote key"))
    }
}

// SAFETY: `memory` never changes, and only the rails' buffers let anyone reach it.
unsafe impl Buffer for BondedBuffer {
    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn remote_key(&self) -> Vec<u8> {
        self.key.clone()
    }

    fn revoke(&mut self) -> Result<()> {
        self.rails.iter_mut().try_for_each(|rail| rail.revoke())
    }
}
