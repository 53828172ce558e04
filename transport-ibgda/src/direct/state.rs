//! The host's copies of the structs that kernels read. kernels/queue.cuh explains their fields, and
//! tests/formats.rs checks that the layouts agree.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

/// One request in this many rings the doorbell, so a queue must allow at least this many in flight.
pub(super) const BATCH: u32 = 32;
/// The number of requests whose target bytes a queue remembers, and so the most that it may have in
/// flight.
pub(super) const SPANS: u32 = 1024;

#[repr(C)]
pub(super) struct Span {
    pub(super) start: u64,
    pub(super) end: u64,
}

#[repr(C)]
pub(super) struct PeerStatus {
    pub(super) abandoned: AtomicU64,
    pub(super) failure: AtomicU64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Queue {
    pub(super) requests: u64,
    pub(super) completions: u64,
    pub(super) doorbell: u64,
    pub(super) cq_doorbell: u64,
    pub(super) doorbell_tag: u64,
    pub(super) cq_doorbell_tag: u64,
    pub(super) extra: u64,
    pub(super) depth: u32,
    pub(super) completion_depth: u32,
    pub(super) completion_bytes: u32,
    pub(super) max_in_flight: u32,
    pub(super) peer_status: u64,
    pub(super) read_count: u64,
    pub(super) spans: u64,
    pub(super) target: u64,
    pub(super) target_key: u32,
    pub(super) first_packet: u32,
    pub(super) packet_bytes: u32,
    pub(super) max_request_bytes: u32,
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
    pub(super) queues: u32,
    pub(super) unused: u32,
}
