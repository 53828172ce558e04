//! The device memory of the arrays that Tenon makes.
//!
//! Freeing device memory waits for the whole GPU, so a block that is dropped is kept for a later
//! array on the same stream, whose order makes that safe. PyTorch and CuPy do the same. A block that
//! a capture has used goes only to later arrays of that capture, and is never freed, since nothing
//! says when its graph has gone.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::thread::{self, ThreadId};

use tenon::Result;
use tenon::gpu::{GpuBuffer, Stream};
use tenon_gpu_kernels::ext;

use super::queue::PER_THREAD;
use crate::error::invalid;
use crate::mutex::lock;

const SMALLEST: usize = 512;

static IDLE: LazyLock<Mutex<HashMap<Kind, Vec<GpuBuffer<u8>>>>> = LazyLock::new(Mutex::default);

/// What blocks must have in common to stand in for each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    ordinal: usize,
    stream: usize,
    /// The thread, if each has a stream of its own behind that handle.
    thread: Option<ThreadId>,
    capture: Option<u64>,
    bytes: usize,
}

/// Memory that returns to the pool when it is dropped, on any thread.
pub(super) struct Block {
    kind: Kind,
    /// Only the destructor takes it.
    memory: Option<GpuBuffer<u8>>,
}

impl Block {
    /// At least `bytes` for work on `stream`, which queues setting them to zero if `zeros`.
    pub(super) fn take(stream: &Stream, bytes: usize, zeros: bool) -> Result<Self> {
        let handle = stream.as_raw().addr();
        let kind = Kind {
            ordinal: stream.gpu().ordinal(),
            stream: handle,
            thread: (handle == PER_THREAD).then(|| thread::current().id()),
            capture: ext::capture_id(stream)?,
            bytes: size_class(bytes).ok_or_else(|| invalid("no GPU holds an array so large"))?,
        };
        let idle = lock(&IDLE).get_mut(&kind).and_then(Vec::pop);
        let mut block =
            Self { kind, memory: Some(idle.map_or_else(|| allocate(stream, kind), Ok)?) };
        if zeros && let Some(used) = block.memory.as_mut().and_then(|all| all.get_mut(..bytes)) {
            ext::clear(stream, used)?;
        }
        Ok(block)
    }

    pub(super) fn address(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.address())
    }
}

/// `bytes`, rounded up by at most a quarter, so that arrays of nearly one size share blocks.
fn size_class(bytes: usize) -> Option<usize> {
    let bytes = bytes.max(SMALLEST);
    bytes.checked_next_multiple_of(1 << (bytes.ilog2() - 2))
}

/// If the GPU is full, this frees the idle blocks and tries again.
fn allocate(stream: &Stream, kind: Kind) -> Result<GpuBuffer<u8>> {
    ext::allocate(stream.gpu(), kind.bytes).or_else(|error| {
        if kind.capture.is_some() {
            return Err(error);
        }
        let can_go = |idle: &Kind| idle.ordinal == kind.ordinal && idle.capture.is_none();
        let freed: Vec<_> = lock(&IDLE).extract_if(|idle, _| can_go(idle)).collect();
        drop(freed);
        ext::allocate(stream.gpu(), kind.bytes)
    })
}

impl Drop for Block {
    fn drop(&mut self) {
        lock(&IDLE).entry(self.kind).or_default().extend(self.memory.take());
    }
}
