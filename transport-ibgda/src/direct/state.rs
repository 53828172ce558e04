//! What kernels read, as kernels/queue.cuh declares and explains it.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

/// The least `room` with which every request is followed by a doorbell.
pub(super) const BATCH: u32 = 32;
/// The requests whose targets a lane remembers, and so the most `room`.
pub(super) const SPANS: u32 = 1024;

#[repr(C)]
pub(super) struct Span {
    pub(super) start: u64,
    pub(super) end: u64,
}

#[repr(C)]
pub(super) struct Notes {
    pub(super) abandoned: AtomicU64,
    pub(super) failure: AtomicU64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Lane {
    pub(super) requests: u64,
    pub(super) completions: u64,
    pub(super) doorbell: u64,
    pub(super) receipt: u64,
    pub(super) doorbell_tag: u64,
    pub(super) receipt_tag: u64,
    pub(super) extra: u64,
    pub(super) depth: u32,
    pub(super) completion_depth: u32,
    pub(super) completion_bytes: u32,
    pub(super) room: u32,
    pub(super) notes: u64,
    pub(super) bookmark: u64,
    pub(super) spans: u64,
    pub(super) target: u64,
    pub(super) target_key: u32,
    pub(super) first_packet: u32,
    pub(super) packet_bytes: u32,
    pub(super) piece_bytes: u32,
    /// These start at zero, and only kernels use them.
    pub(super) counters: [u64; 6],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct State {
    pub(super) kind: u64,
    pub(super) source: u64,
    pub(super) source_key: u32,
    pub(super) peers: u32,
    pub(super) lanes: u32,
    pub(super) unused: u32,
}
