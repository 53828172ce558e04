//! Buffers that are registered with the card, so that puts can leave from them and land in them.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use tenon_transport_core::{Buffer, Error, ErrorKind, Memory, Result};
use tenon_verbs::{MemoryRegion, ProtectionDomain, RemoteBuffer};

use crate::address::encode_remote_key;

pub(crate) struct IbverbsBuffer {
    memory: Memory,
    /// `None` once revoked. An empty buffer has none either, since not every card registers zero
    /// bytes.
    region: Option<MemoryRegion>,
}

impl IbverbsBuffer {
    pub(crate) fn new(domain: &Arc<ProtectionDomain>, memory: &Memory) -> Result<Self> {
        let region = (!memory.is_empty()).then(|| MemoryRegion::new(domain, memory)).transpose()?;
        Ok(Self { memory: memory.clone(), region })
    }
}

/// The region of `buffer`, provided that it belongs to `domain` and has `range`.
pub(crate) fn region<'a>(
    buffer: &'a dyn Buffer,
    range: &Range<usize>,
    domain: &Arc<ProtectionDomain>,
) -> Result<&'a MemoryRegion> {
    let buffer = (buffer as &dyn Any).downcast_ref::<IbverbsBuffer>();
    let region = buffer.and_then(|buffer| buffer.region.as_ref());
    let message = match region.filter(|region| Arc::ptr_eq(region.domain(), domain)) {
        Some(region) if range.end <= region.memory().len() => return Ok(region),
        Some(region) => format!("cannot send {range:?} of {} bytes", region.memory().len()),
        None => format!("the source is not registered with {}", domain.context().name()),
    };
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

// SAFETY: `memory` never changes, and the card lets only holders of the remote key write to it.
unsafe impl Buffer for IbverbsBuffer {
    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn remote_key(&self) -> Vec<u8> {
        let whole = |region| RemoteBuffer::new(region, self.memory.len());
        encode_remote_key(self.region.as_ref().map(whole).unwrap_or_default())
    }

    fn revoke(&mut self) -> Result<()> {
        self.region.take().map_or(Ok(()), MemoryRegion::deregister)
    }
}
