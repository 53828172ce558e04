//! Keeps an exported block allocated while a peer may have it mapped, as CUDA demands.
//!
//! A rank holds a *claim* from before it maps any block until it has closed them all. A claim is a
//! name in the abstract socket namespace, so it also ends if its process dies, and asking after it
//! needs no group.

use std::sync::{Mutex, PoisonError};

use socket2::{Domain, SockAddr, Socket, Type};
use tenon_transport_core::{Result, net};

use crate::{Gpu, GpuBuffer};

pub(super) type Name = [u8; 16];

/// Blocks whose channels are gone, and the claims that they are waiting out.
static RETIRED: Mutex<Vec<(GpuBuffer<u8>, Vec<Name>)>> = Mutex::new(Vec::new());

pub(super) struct Claim {
    pub(super) name: Name,
    _socket: Socket,
}

impl Claim {
    pub(super) fn new() -> Result<Self> {
        let (name, socket) = (net::nonce()?, Socket::new(Domain::UNIX, Type::DGRAM, None)?);
        socket.bind(&address(&name)?)?;
        Ok(Self { name, _socket: socket })
    }
}

fn address(name: &Name) -> std::io::Result<SockAddr> {
    SockAddr::unix(format!("\0tenon-gpu-{:032x}", u128::from_le_bytes(*name)))
}

/// In doubt, it is.
fn is_held(name: &Name) -> bool {
    let probe = || Socket::new(Domain::UNIX, Type::DGRAM, None)?.connect(&address(name)?);
    !probe().is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}

/// A block that is freed once it has been dropped and `claims` have ended.
pub(super) struct Lease {
    pub(super) block: GpuBuffer<u8>,
    pub(super) claims: Vec<Name>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let kept = GpuBuffer::sharing(self.block.address(), 0, self.block.owner.clone());
        let retired = (kept, std::mem::take(&mut self.claims));
        RETIRED.lock().unwrap_or_else(PoisonError::into_inner).push(retired);
        sweep(self.block.gpu());
    }
}

/// Frees the retired blocks of `gpu` that nobody maps any longer. Freeing waits for a GPU's kernels,
/// and those of another may be waiting for this thread's rank.
pub(super) fn sweep(gpu: &Gpu) {
    let is_free = |(block, claims): &mut (GpuBuffer<u8>, Vec<Name>)| {
        block.gpu().ordinal() == gpu.ordinal() && !claims.iter().any(is_held)
    };
    let mut retired = RETIRED.lock().unwrap_or_else(PoisonError::into_inner);
    let _freed_unlocked: Vec<_> = retired.extract_if(.., is_free).collect();
    drop(retired);
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_held_until_it_is_dropped() {
        let claim = Claim::new().unwrap();
        let name = claim.name;
        assert!(is_held(&name));
        drop(claim);
        assert!(!is_held(&name));
    }
}
