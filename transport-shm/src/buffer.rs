//! Buffers in anonymous shared memory (`memfd`), which another process can map once it has the
//! descriptor. Their size is sealed, so a peer cannot make a mapping fault.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use memmap2::MmapRaw;
use rustix::fs::{self, MemfdFlags, SealFlags};
use tenon_transport_core::net::nonce;
use tenon_transport_core::{Buffer, Error, ErrorKind, Memory, Result};

/// Names a buffer in the message that carries its descriptor.
pub(crate) type Key = [u8; 16];

pub(crate) struct ShmBuffer {
    memory: Memory,
    pub(crate) key: Key,
    descriptor: Option<OwnedFd>,
}

impl ShmBuffer {
    pub(crate) fn new(len: usize) -> Result<Self> {
        let create = || {
            let file = fs::memfd_create("tenon", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, len.max(1) as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok::<_, std::io::Error>(file)
        };
        let failed = |error: Error| error.during(format!("making {len} bytes of shared memory"));
        let descriptor = create().map_err(|error| failed(error.into()))?;
        Ok(Self {
            memory: map(&descriptor).map_err(failed)?,
            key: nonce()?,
            descriptor: Some(descriptor),
        })
    }

    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(AsFd::as_fd)
    }
}

// SAFETY: `memory` never changes, and only holders of the descriptor can map it.
unsafe impl Buffer for ShmBuffer {
    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn remote_key(&self) -> Vec<u8> {
        self.key.to_vec()
    }

    fn revoke(&mut self) -> Result<()> {
        self.descriptor = None;
        Ok(())
    }
}

/// Maps all of a file, provided that nobody can shrink it and so cause a SIGBUS.
pub(crate) fn map(descriptor: &OwnedFd) -> Result<Memory> {
    if !fs::fcntl_get_seals(descriptor).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err(Error::new(ErrorKind::Protocol, "the peer shared memory that may shrink"));
    }
    let mapping = MmapRaw::map_raw(descriptor)?;
    let start = NonNull::new(mapping.as_mut_ptr()).unwrap_or(NonNull::dangling());
    // SAFETY: the mapping is readable and writable until it is dropped, the file cannot shrink
    // under it, and `MmapRaw` hands out no references.
    Ok(unsafe { Memory::from_raw_parts(start, mapping.len(), mapping) })
}
