//! Lets other ranks on this host map a buffer. Its owner must keep it until they have dropped it.
//!
//! Neither runtime can open a handle in the process that made it, so ranks that are threads share the
//! buffer itself.

use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use bytemuck::{Pod, Zeroable};
use tenon_transport_core::{Result, net};

use super::Background;
use super::release::{self, Borrowed, ThreadPeer};
use crate::runtime::buffer::Owner;
use crate::{Gpu, GpuBuffer, invalid};

/// A random id that tells this process from all others, even across containers, where pids may
/// repeat.
static PROCESS: LazyLock<Result<[u8; 16]>> = LazyLock::new(net::nonce);
/// The buffers that this process has exported, for the ranks that are its threads.
static EXPORTED: Mutex<Vec<(Handle, Weak<Owner>)>> = Mutex::new(Vec::new());

/// Names a buffer to another rank.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Handle {
    process: [u8; 16],
    address: u64,
    bytes: u64,
    /// The [`Vendor`](crate::Vendor) of the buffer's GPU, as a number.
    vendor: u64,
    opaque: [u8; 64],
}

impl Handle {
    /// A handle that names only this process, and no buffer.
    pub(crate) fn empty() -> Result<Self> {
        Ok(Self { process: PROCESS.clone()?, ..Self::zeroed() })
    }

    /// Whether its buffer belongs to a thread of this process.
    pub(crate) fn is_from_this_process(&self) -> bool {
        PROCESS.as_ref().is_ok_and(|process| *process == self.process)
    }
}

/// Makes a handle for a buffer from [`GpuBuffer::exportable`].
pub(crate) fn export<T: Pod>(buffer: &GpuBuffer<T>) -> Result<Handle> {
    let (gpu, address, bytes) = (buffer.gpu(), buffer.address(), buffer.bytes() as u64);
    let _bound = gpu.bind()?;
    // SAFETY: the buffer is a whole allocation.
    let opaque = unsafe { gpu.driver().export(address) }?;
    let (process, vendor) = (PROCESS.clone()?, gpu.vendor() as u64);
    let handle = Handle { process, address, bytes, vendor, opaque };
    let mut exported = EXPORTED.lock().unwrap_or_else(PoisonError::into_inner);
    exported.retain(|(other, owner)| *other != handle && owner.strong_count() > 0);
    exported.push((handle, Arc::downgrade(&buffer.owner)));
    Ok(handle)
}

/// Maps the buffer of `handle` for use on `gpu`.
pub(crate) fn import(gpu: &Gpu, handle: &Handle) -> Result<GpuBuffer<u8>> {
    let (_bound, _background) = (gpu.bind()?, Background::enter());
    if handle.is_from_this_process() {
        return share(gpu, handle);
    }
    let own = gpu.vendor();
    if handle.vendor != own as u64 {
        return Err(invalid(format!(
            "this rank's GPU is {own}'s, and cannot map another vendor's"
        )));
    }
    // SAFETY: the handle is of this runtime, which checks it.
    let address = unsafe { gpu.driver().import(handle.opaque) }?;
    let mapping = release::Deferred::new(Mapping(gpu.clone(), address));
    let buffer = GpuBuffer::owning(gpu, address, handle.bytes as usize, mapping);
    // SAFETY: the address has just been mapped.
    let (base, size) = unsafe { gpu.driver().allocation_of(address) }?;
    match address.checked_add(handle.bytes).is_some_and(|end| end <= base + size as u64) {
        true => Ok(buffer),
        false => Err(invalid("a peer's buffer is shorter than it said")),
    }
}

/// Imports the buffer of another thread of this process, by sharing its owner.
fn share(gpu: &Gpu, handle: &Handle) -> Result<GpuBuffer<u8>> {
    let exported = EXPORTED.lock().unwrap_or_else(PoisonError::into_inner);
    let owner =
        exported.iter().filter(|(other, _)| other == handle).find_map(|(_, owner)| owner.upgrade());
    drop(exported);
    let owner = owner.ok_or_else(|| invalid("a peer has dropped its buffer"))?;
    if owner.gpu.ordinal() != gpu.ordinal() {
        gpu.driver().enable_peer_access(owner.gpu.context())?;
    }
    let keeps = (Borrowed::new(gpu, owner), ThreadPeer::new(gpu));
    Ok(GpuBuffer::owning(gpu, handle.address, handle.bytes as usize, keeps))
}

/// The address of another process's buffer, which is unmapped on drop.
struct Mapping(Gpu, u64);

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self(gpu, address) = self;
        gpu.quiesce();
        // SAFETY: it came from a handle, and the work that used it has finished.
        let _ = gpu.bind().and_then(|_bound| unsafe { gpu.driver().close_import(*address) });
    }
}
