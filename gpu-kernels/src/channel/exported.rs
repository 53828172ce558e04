//! Keeps an exported block allocated while a peer may have it mapped, as IPC demands.
//!
//! A rank holds an [`ImportGuard`] from before it maps any peer's block until it has unmapped them
//! all. The guard is a socket bound to a random name in the abstract namespace. So it is also
//! released if its process dies, and a peer can test it even after the group has failed.

use std::sync::{Mutex, PoisonError};

use socket2::{Domain, SockAddr, Socket, Type};
use tenon_transport_core::{Result, net};

use crate::runtime::release::Deferred;
use crate::{Gpu, GpuBuffer};

pub(super) type GuardName = [u8; 16];

/// Blocks whose channels have been dropped, each with the guards that must be released before it is
/// freed.
static RETIRED: Mutex<Vec<(GpuBuffer<u8>, Vec<GuardName>)>> = Mutex::new(Vec::new());

/// Tells the other processes on this host, while it lives, that this rank may have their blocks
/// mapped.
pub(super) struct ImportGuard {
    pub(super) name: GuardName,
    /// Unmapping may be postponed, and then closing this is too.
    _socket: Deferred<Socket>,
}

impl ImportGuard {
    pub(super) fn new() -> Result<Self> {
        let (name, socket) = (net::nonce()?, Socket::new(Domain::UNIX, Type::DGRAM, None)?);
        socket.bind(&address(&name)?)?;
        Ok(Self { name, _socket: Deferred::new(socket) })
    }
}

fn address(name: &GuardName) -> std::io::Result<SockAddr> {
    SockAddr::unix(format!("\0tenon-gpu-{:032x}", u128::from_le_bytes(*name)))
}

/// Whether a peer still holds the guard `name`. If the check itself fails, assume that the peer
/// still maps the block, and keep it.
fn is_held(name: &GuardName) -> bool {
    let probe = || Socket::new(Domain::UNIX, Type::DGRAM, None)?.connect(&address(name)?);
    !probe().is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}

/// A block that is freed once it has been dropped and the peers have released all of `guards`.
pub(super) struct ExportedBlock {
    pub(super) block: GpuBuffer<u8>,
    pub(super) guards: Vec<GuardName>,
}

impl Drop for ExportedBlock {
    fn drop(&mut self) {
        let kept = GpuBuffer::sharing(self.block.address(), 0, self.block.owner.clone());
        let retired = (kept, std::mem::take(&mut self.guards));
        RETIRED.lock().unwrap_or_else(PoisonError::into_inner).push(retired);
        free_retired(self.block.gpu());
    }
}

/// Frees the retired blocks of `gpu` that no peer maps any longer. It leaves those of other GPUs:
/// freeing waits for a GPU's kernels, and another GPU's may be waiting for this thread's rank.
pub(super) fn free_retired(gpu: &Gpu) {
    let is_free = |(block, guards): &mut (GpuBuffer<u8>, Vec<GuardName>)| {
        block.gpu().ordinal() == gpu.ordinal() && !guards.iter().any(is_held)
    };
    let mut retired = RETIRED.lock().unwrap_or_else(PoisonError::into_inner);
    let _freed_unlocked: Vec<_> = retired.extract_if(.., is_free).collect();
    drop(retired);
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_guard_is_held_until_it_is_dropped() {
        let guard = ImportGuard::new().unwrap();
        let name = guard.name;
        assert!(is_held(&name));
        drop(guard);
        assert!(!is_held(&name));
    }
}
