//! The blocks that groups export. CUDA forbids freeing one that a peer maps, and peers map them
//! when they like. So a block is never freed, and serves a later group instead.

use std::sync::{Mutex, PoisonError};

use tenon_transport_core::Result;

use crate::runtime::ipc;
use crate::{Gpu, GpuBuffer};

static SPARE: Mutex<Vec<GpuBuffer<u8>>> = Mutex::new(Vec::new());

struct Loan(Option<GpuBuffer<u8>>);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.iter().for_each(|block| block.gpu().quiesce());
        SPARE.lock().unwrap_or_else(PoisonError::into_inner).extend(self.0.take());
    }
}

/// A block of `len` bytes, and its handle if it can have one.
pub(super) fn take(gpu: &Gpu, len: usize) -> Result<(GpuBuffer<u8>, Result<ipc::Handle>)> {
    let fits = |block: &GpuBuffer<u8>| block.len() == len && block.gpu().ordinal() == gpu.ordinal();
    let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
    let found = spare.iter().position(fits).map(|index| spare.remove(index));
    drop(spare);
    let block = found.map_or_else(|| GpuBuffer::exportable(gpu, len), Ok)?;
    let (address, handle) = (block.address(), ipc::export(&block));
    Ok((GpuBuffer::owning(gpu, address, len, Loan(Some(block))), handle))
}
