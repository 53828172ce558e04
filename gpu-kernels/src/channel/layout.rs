//! Where things lie in a channel's memory, and the structs that tell kernels so.

use bytemuck::{Pod, Zeroable};
use tenon_transport_core::Result;

use super::remote;
use super::watchdog::Status;
use crate::{invalid, runtime};

/// Signals of different writers, and the window, start this many bytes apart at least.
const LINE: usize = 256;

/// Those of the structs in `channel.cuh`, for any source that includes it.
pub(crate) const LAYOUTS: [runtime::layout::Layout; 3] = [
    layout!(Descriptor as "tenon::Channel" {
        rank, ranks, signals, bytes, timeout_ns, peers, block, stride, queues, rma_state, proxy,
        broken, status,
    }),
    layout!(Peer as "tenon::Peer" { window, signals, own_window, own_signals, mapped, route }),
    layout!(Status as "tenon::Status" { aborted, fault, host_ns }),
];

/// Where things start in a block, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The words in one signal: one for each queue of the RMA channel, and at least one.
    pub(super) queues: usize,
    /// The distance between two writers' signals.
    pub(super) stride: usize,
    /// The slots of the self-test, which follow the signals.
    pub(super) slots: usize,
    pub(super) window: usize,
    pub(super) end: usize,
}

impl Layout {
    pub(super) fn new(ranks: usize, queues: usize, bytes: usize, signals: usize) -> Result<Self> {
        let (test_bytes, queues) = (2 * ranks * queues * remote::SLOT, queues.max(1));
        let layout = || {
            let stride = signals.checked_mul(8 * queues)?.checked_next_multiple_of(LINE)?;
            let slots = stride.checked_mul(ranks)?;
            let window = slots.checked_add(test_bytes)?;
            Some(Self { queues, stride, slots, window, end: window.checked_add(bytes)? })
        };
        layout().ok_or_else(|| invalid("`bytes` and `signals` come to more than memory holds"))
    }

    pub(super) fn window_bytes(&self) -> usize {
        self.end - self.window
    }
}

/// `tenon::Channel` of `channel.cuh`, which explains the fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Descriptor {
    pub(super) rank: u32,
    pub(super) ranks: u32,
    pub(super) signals: u64,
    pub(super) bytes: u64,
    pub(super) timeout_ns: u64,
    pub(super) peers: u64,
    pub(super) block: u64,
    pub(super) stride: u64,
    pub(super) queues: u64,
    pub(super) rma_state: u64,
    pub(super) proxy: u64,
    pub(super) broken: u64,
    pub(super) status: u64,
}

/// `tenon::Peer` of `channel.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Peer {
    pub(super) window: u64,
    pub(super) signals: u64,
    pub(super) own_window: u64,
    pub(super) own_signals: u64,
    pub(super) mapped: u32,
    pub(super) route: u32,
}

// `tenon::Peer::Route` of `channel.cuh`.
pub(super) const BY_STORES: u32 = 0;
pub(super) const BY_RMA: u32 = 1;
pub(super) const BY_PROXY: u32 = 2;
