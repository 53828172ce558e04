//! The structs that the kernels of dispatch and combine share with the host. `kernels/ep.cuh` says
//! what their fields mean. Its pointers are device addresses here.

use bytemuck::{Pod, Zeroable};
use tenon_engine::Call;
use tenon_ep::layout::{ChunkHeader, Pick};

use crate::runtime::layout::Layout;

// The flags of `Task`.
pub(super) const COMBINES: u32 = 1;
pub(super) const IS_NEW: u32 = 2;
pub(super) const IS_LOCAL: u32 = 4;
pub(super) const WEIGHS: u32 = 8;
pub(super) const KEEPS_SUMS: u32 = 16;
pub(super) const TAKES_SUMS: u32 = 32;

// Values of `Route::link` that name no link.
pub(super) const HERE: u32 = 0;
pub(super) const NONE: u32 = u32::MAX;

// The values of `FloatType`.
pub(super) const F32: u32 = 0;
pub(super) const F16: u32 = 1;
pub(super) const BF16: u32 = 2;

/// Defines structs, and a list of their layouts for the compiler to check against CUDA's. Of a
/// struct that only kernels read, the host knows just the size in bytes.
macro_rules! mirrored {
    (
        static $layouts:ident = [$($other:expr),*];
        $(opaque $opaque:ident as $opaque_name:literal: $bytes:literal;)*
        $(struct $type:ident as $name:literal { $($($field:ident),+: $field_type:ty;)+ })*
    ) => {
        $(
            #[repr(C)]
            pub(super) struct $opaque {
                _bytes: [u8; $bytes],
            }
        )*
        $(
            #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
            #[repr(C)]
            pub(super) struct $type {
                $($(pub(super) $field: $field_type,)+)+
            }
        )*
        pub(super) static $layouts: &[Layout] = &[
            $($other,)*
            $(Layout { name: $opaque_name, size: size_of::<$opaque>(), fields: &[] },)*
            $(layout!($type as $name { $($($field,)+)+ }),)*
        ];
    };
}

mirrored! {
    static LAYOUTS = [
        layout!(Call as "tenon::Call" { count; .. }),
        layout!(ChunkHeader as "tenon::Header" { call, source, round, count, spare }),
        layout!(Pick as "tenon::Pick" { rank, local_expert, weight })
    ];

    opaque Term as "tenon::Term": 16;
    opaque Route as "tenon::Route": 24;
    opaque Reply as "tenon::Reply": 8;
    opaque RecordCounts as "tenon::RecordCounts": 8;
    opaque BlockScratch as "tenon::BlockScratch": 144;

    struct Link as "tenon::Link" {
        source, peer, before, after: u32;
    }

    struct Rings as "tenon::Rings" {
        slots, recv_start, send_start, written, consumed: usize;
    }

    struct Range as "tenon::Range" {
        start, end: u32;
    }

    struct Fixed as "tenon::Fixed" {
        channel, first_replicas, replicas, local_ids, load: u64;
        links, first_children, next_hops, rings, arrived: u64;
        expected, received, starts, dispatches, finished_blocks, halted, kept, workspaces: u64;
        workspace_bytes, slot, mirror, records_at, token_at, lone_record, sum_record: usize;
        rank, ranks, experts, local_experts, counts_stride, alignment: u32;
        hidden, top_k, chunk, most_rounds, link_count, max_rows: u32;
        power_of_two_scales, element: u32;
    }

    struct RouteTables as "tenon::RouteTables" {
        terms, routes, replies, record_counts, dispatch: u64;
    }

    struct Picks as "tenon::Picks" {
        earlier, ids, weights, id_bytes: u64;
    }

    struct Rows as "tenon::Rows" {
        values, scales, weights, offsets, counts: u64;
    }

    struct Step as "tenon::Step" {
        fixed: Fixed;
        routing: RouteTables;
        picks: Picks;
        rows: Rows;
        input, output: u64;
        call: Call;
        call_count: u64;
        values, scales_at, record: usize;
        positions, incoming, outgoing: Range;
        round, rounds, tokens, depth, share, scales, tasks, is_fnuz: u32;
    }
}

// Those of `kernels/ep_ll.cuh`.
mirrored! {
    static LOW_LATENCY_LAYOUTS = [];

    opaque RecordHead as "tenon::RecordHead": 16;
    opaque RecordRow as "tenon::RecordRow": 16;
    opaque Target as "tenon::Target": 16;
    opaque Destination as "tenon::Destination": 56;
}

impl Range {
    pub(super) fn len(self) -> u32 {
        self.end - self.start
    }
}

impl Step {
    /// The same step, with more `tasks`.
    pub(super) fn and(self, tasks: u32) -> Self {
        Self { tasks: self.tasks | tasks, ..self }
    }

    /// The step of this call for one round of the sources at `positions`.
    pub(super) fn at(self, positions: Range, round: usize) -> Self {
        let (round, chunk) = (round as u32, self.fixed.chunk);
        let own = self.tokens.saturating_sub(round * chunk).min(chunk);
        Self { positions, round, depth: if positions.end == 1 { own } else { chunk }, ..self }
    }
}
