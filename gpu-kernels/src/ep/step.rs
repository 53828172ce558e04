//! The parameters of every kernel of dispatch and combine. `kernels/ep.cuh` has the same structs,
//! and says what their fields mean. Its pointers are device addresses here.

use bytemuck::{Pod, Zeroable};
use tenon_engine::Call;

// The flags of `Task`.
pub(super) const COMBINES: u32 = 1;
pub(super) const ARRANGES: u32 = 2;
pub(super) const ADDS_LOAD: u32 = 4;
pub(super) const SENDS: u32 = 8;
pub(super) const DELIVERS: u32 = 16;
pub(super) const WEIGHS: u32 = 32;
pub(super) const KEEPS_SUMS: u32 = 64;
pub(super) const TAKES_SUMS: u32 = 128;

// Values of `Route::link` that name no link.
pub(super) const HERE: u32 = 0;
pub(super) const NONE: u32 = u32::MAX;

// The sizes in bytes of the structs that only kernels read.
pub(super) const TERM: usize = 16;
pub(super) const ROUTE: usize = 24;
pub(super) const REPLY: usize = 8;
pub(super) const TALLY: usize = 8;

macro_rules! plain {
    ($(struct $name:ident { $($($field:ident),+: $type:ty;)+ })+) => {$(
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name {
            $($(pub(super) $field: $type,)+)+
        }
    )+};
}

plain! {
    struct Link {
        source, peer, before, after: u32;
    }

    struct Rings {
        slots, recv_start, send_start, written, consumed: usize;
    }

    struct Range {
        start, end: u32;
    }

    struct Fixed {
        channel, first_replicas, replicas, local_ids, load: u64;
        links, first_children, branches, rings, arrived: u64;
        expected, received, starts, finished_blocks, halted: u64;
        slot, mirror, token_at, lone_record, sum_record: usize;
        rank, ranks, experts, local_experts, width, alignment: u32;
        hidden, top_k, chunk, most_rounds, link_count: u32;
        is_pipelined, power_of_two_scales, spare: u32;
    }

    struct RouteTables {
        terms, routes, replies, tallies: u64;
    }

    struct Picks {
        earlier, ids, weights, id_bytes: u64;
    }

    struct Rows {
        values, scales, weights, offsets, counts: u64;
    }

    struct Step {
        fixed: Fixed;
        routing: RouteTables;
        picks: Picks;
        rows: Rows;
        input, output, kept: u64;
        call: Call;
        values, scales_at, record: usize;
        positions, incoming, outgoing: Range;
        round, rounds, tokens, depth, scales, tasks: u32;
    }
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
}
