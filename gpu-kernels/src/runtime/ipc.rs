//! Lets other ranks on this host map a buffer. Its owner must keep it until they have dropped it.
//!
//! CUDA cannot open a handle in the process that made it, so ranks that are threads share the
//! buffer itself.

use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use bytemuck::{Pod, Zeroable};
use tenon_transport_core::{Result, net};

use super::Background;
use super::release::{self, Borrowed, ThreadPeer};
use super::sys::cuda::*;
use crate::runtime::buffer::Owner;
use crate::runtime::driver;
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
    let mut raw = CUipcMemHandle { reserved: [0; 64] };
    let _bound = buffer.gpu().bind()?;
    // SAFETY: the driver writes one handle.
    unsafe { call!(cuIpcGetMemHandle(&mut raw, buffer.address())) }?;
    let (address, bytes, opaque) =
        (buffer.address(), buffer.bytes() as u64, bytemuck::cast(raw.reserved));
    let handle = Handle { process: PROCESS.clone()?, address, bytes, opaque };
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
    let (raw, mut address) = (CUipcMemHandle { reserved: bytemuck::cast(handle.opaque) }, 0);
    // SAFETY: the driver checks the handle, and writes one address.
    unsafe {
        call!(cuIpcOpenMemHandle_v2(&mut address, raw, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.0 as _))
    }?;
    let mapping = release::Deferred::new(Mapping(gpu.clone(), address));
    let buffer = GpuBuffer::owning(gpu, address, handle.bytes as usize, mapping);
    let (mut base, mut size) = (0, 0);
    // SAFETY: the driver writes two numbers.
    unsafe { call!(cuMemGetAddressRange_v2(&mut base, &mut size, address)) }?;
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
        // SAFETY: the context is never released.
        match unsafe { status!(cuCtxEnablePeerAccess(owner.gpu.context(), 0)) }? {
            CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
            status => driver::check("cuCtxEnablePeerAccess", status)?,
        }
    }
    let keeps = (Borrowed::new(gpu, owner), ThreadPeer::new(gpu));
    Ok(GpuBuffer::owning(gpu, handle.address, handle.bytes as usize, keeps))
}

/// An address from `cuIpcOpenMemHandle`, which is unmapped on drop.
struct Mapping(Gpu, u64);

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self(gpu, address) = self;
        gpu.quiesce();
        // SAFETY: it came from a handle, and the work that used it has finished.
        let _ = gpu.bind().and_then(|_bound| unsafe { call!(cuIpcCloseMemHandle(*address)) });
    }
}
