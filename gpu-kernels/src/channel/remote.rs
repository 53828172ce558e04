//! What a channel adds when its kernels start RDMA writes: a self-test of the RMA channel at set-up,
//! and a flush when it is dropped.

use std::time::Duration;

use tenon_transport_core::Result;

use super::Channel;
use super::layout::LAYOUTS;
use crate::{Kernel, KernelSource, Launch, Stream};

static SOURCE: KernelSource = source!("channel_rma.cu").mirroring(&LAYOUTS);

/// The bytes of one test write.
pub(super) const SLOT: usize = 128;

/// The longest that a test write may take. A rank that has received all its test writes goes on to
/// a barrier. It must hear there why another rank failed before its own `timeout` passes, so this
/// is at most half of that.
pub(super) fn self_test_timeout(timeout: Duration) -> Duration {
    Duration::from_secs(10).min(timeout / 2)
}

/// The kernels of `channel_rma.cu`, loaded for one channel.
pub(super) struct RmaKernels {
    stream: Stream,
    descriptor: u64,
    self_test: Kernel,
    flush: Kernel,
}

impl RmaKernels {
    pub(super) fn load(channel: &Channel, stream: &Stream) -> Result<Self> {
        Ok(Self {
            stream: stream.clone(),
            descriptor: channel.descriptor(),
            self_test: channel.kernel(&SOURCE, "rma_self_test")?,
            flush: channel.kernel(&SOURCE, "rma_flush")?,
        })
    }

    /// Exchanges test writes with every remote peer, through the slots at offset `slots` of the
    /// blocks. A bad write is recorded as the channel's fault, and not returned.
    pub(super) fn self_test(&self, slots: usize, timeout: Duration) -> Result<()> {
        let self_test =
            [self.descriptor, slots as u64 / 8, self_test_timeout(timeout).as_nanos() as u64];
        let launch = Launch::new(1, 256);
        // SAFETY: these words are a `SelfTest`, and the channel that owns `self` has those slots.
        unsafe { self.self_test.launch(&self.stream, launch, &self_test) }?;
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
