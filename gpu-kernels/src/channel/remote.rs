//! The kernels with which a channel tries its conduit at first, and flushes it at last.

use std::time::Duration;

use cudarc::driver::sys::CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::Channel;
use crate::{Gpu, Kernel, KernelSource, Launch, Stream};

static OUTLET: KernelSource = source!("outlet.cu");

/// The bytes of one test write.
pub(super) const SLOT: usize = 128;

/// The longest that a test write may take. A rank that has all of its own goes on to wait for the
/// others, and must hear why they fail before its `timeout` passes.
pub(super) fn patience(timeout: Duration) -> Duration {
    Duration::from_secs(10).min(timeout / 2)
}

pub(super) struct Remote {
    stream: Stream,
    descriptor: u64,
    trial: Kernel,
    flush: Kernel,
}

impl Remote {
    pub(super) fn load(channel: &Channel, stream: &Stream) -> Result<Self> {
        Ok(Self {
            stream: stream.clone(),
            descriptor: channel.descriptor(),
            trial: channel.kernel(&OUTLET, "outlet_try")?,
            flush: channel.kernel(&OUTLET, "outlet_flush")?,
        })
    }

    /// Swaps test writes through the slots at `slots` of the blocks. A bad one is a fault.
    pub(super) fn try_out(&self, slots: usize, timeout: Duration) -> Result<()> {
        let trial = [self.descriptor, slots as u64 / 8, patience(timeout).as_nanos() as u64];
        let launch = Launch::new(1, 256);
        // SAFETY: these words are a `Trial`, and the channel that owns `self` has those slots.
        unsafe { self.trial.launch(&self.stream, launch, &trial) }?;
        self.stream.synchronize()
    }

    /// Waits for the writes of the kernels that have ended.
    pub(super) fn flush(&self) -> Result<()> {
        let launch = Launch::new(1, 1);
        // SAFETY: the kernel takes the descriptor of the channel that owns `self`.
        unsafe { self.flush.launch(&self.stream, launch, &self.descriptor) }?;
        self.stream.synchronize()
    }
}

/// CUDA promises that a running kernel sees a card's writes in order only where the driver says so.
/// The remedies elsewhere are a call by the host or a read by the card, for each signal received.
pub(super) fn require_order(gpu: &Gpu) -> Result<()> {
    let ordering = gpu.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING).unwrap_or(0);
    if ordering >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER as u32 {
        return Ok(());
    }
    let message = format!(
        "the driver does not promise that a running kernel on GPU {} ({}) sees a network card's \
         writes in order, so a signal could show before its data; across a network, use \
         collectives on this GPU, and dispatch from the host's memory",
        gpu.ordinal(),
        gpu.name(),
    );
    Err(Error::new(ErrorKind::Unavailable, message))
}
