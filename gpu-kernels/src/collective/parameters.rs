//! The structs of `kernels/collective.cu` and its headers, which explain the fields.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};
use tenon_engine::Call;

use crate::KernelSource;
use crate::runtime::layout::Layout;

pub(super) static SOURCE: KernelSource = source!("collective.cu").mirroring(LAYOUTS);

/// Declares each struct, and lists their layouts for the source to check.
macro_rules! mirrors {
    ($($(#[$meta:meta])* $name:ident in $cuda:literal { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            pub(super) struct $name { $(pub(super) $field: $type),* }
        )*
        static LAYOUTS: &[Layout] = &[$(layout!($name as $cuda { $($field),* })),*];
    };
}

pub(super) const THREADS: u32 = 512;
pub(super) const OFFSETS: usize = 126;

// `Failure`.
pub(super) const STARVED: u64 = 256;
pub(super) const DIFFERS: u64 = 257;

mirrors! {
    Header in "tenon::collective::Header" { call: [AtomicU64; 3], number: AtomicU64, whole: AtomicU64 }
    Report in "tenon::collective::Report" {
        completed: AtomicU64, awaited: AtomicU64, has_moved: AtomicU64, lost: AtomicU64,
        theirs: Header, mine: Header,
    }
    #[derive(Clone, Copy, Pod, Zeroable)]
    Place in "tenon::collective::Place" { turn: u64, phase: u32, step: u32, finished: u64 }
    #[derive(Clone, Copy, Pod, Zeroable)]
    Link in "tenon::collective::Link" { sent: u64, received: u64, cursors: [u32; 2] }
    #[derive(Clone, Copy, Pod, Zeroable)]
    Counters in "tenon::collective::Counters" {
        owner: u64, number: u64, ended: u64, requested: u64, served: u64, has_reported: u64,
    }
    #[derive(Clone, Copy, Default)]
    Sequence in "tenon::collective::Sequence" {
        channel: u64, counters: u64, places: u64, links: u64, report: u64, incoming: u64,
        outgoing: u64, slot_bytes: u32, first_signal: u32,
    }
    #[derive(Clone, Copy, Default)]
    Attempt in "tenon::collective::Attempt" {
        sequence: Sequence, call: Call, id: u64, timeout_ns: u64, workers: u32, patience: u32,
        is_captured: u64,
    }
    #[derive(Clone, Copy, Default)]
    Arithmetic in "tenon::reduce::Arithmetic" { dtype: u32, op: u32, widened: u32, ranks: u32 }
    Operand in "tenon::reduce::Operand" { address: u64, form: u32, ranks: u32 }
    #[repr(align(16))]
    Shared in "tenon::collective::Shared" {
        channel: [u64; 12], number: u64, job: u32, count: u32, into: Operand, bytes: u32,
        copies: [[u64; 3]; 64],
    }

    #[derive(Clone, Copy, Default)]
    Shot in "Shot" { from: u64, from_stride: u64, into: u64, into_stride: u64, reduces: u64 }
    #[derive(Clone, Copy)]
    DirectCall in "DirectCall" {
        attempt: Attempt, arithmetic: Arithmetic, first: Shot, second: Shot, block_bytes: u64,
        total: u64, shots: u32, width: u32,
    }

    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
    Location in "tenon::collective::Location" { area: u32, cell: u32, block: u32, form: u32, ranks: u32 }
    #[derive(Clone, Copy, Pod, Zeroable)]
    Step in "tenon::collective::Step" { action: u32, locations: u32, operands: u32 }
    #[derive(Clone, Copy, Pod, Zeroable)]
    Run in "tenon::collective::Run" { first: u32, count: u32 }
    #[derive(Clone, Copy, Pod, Zeroable)]
    Flow in "tenon::collective::Flow" { peer: u32, sends: u32, steps: Run }
    #[derive(Clone, Copy, Pod, Zeroable)]
    Phase in "tenon::collective::Phase" { steps: Run, flows: Run }
    #[derive(Clone, Copy)]
    Program in "tenon::collective::Program" {
        phases: u64, flows: u64, steps: u64, locations: u64, phase_count: u32, scratch_cells: u32,
    }
    #[derive(Clone, Copy)]
    Buffer in "tenon::collective::Buffer" { address: u64, offsets: u64 }
    #[derive(Clone, Copy)]
    PlanCall in "tenon::collective::PlanCall" {
        attempt: Attempt, arithmetic: Arithmetic, program: Program, input: Buffer, output: Buffer,
        scratch: u64, len: u64, block_bytes: u64, stripes: u32, unit: u32, slices: u64,
        slices_per_segment: u64, width: u32,
    }
    #[derive(Clone, Copy)]
    Offsets in "Offsets" { to: u64, count: u64, values: [u64; OFFSETS] }

    #[derive(Clone, Copy, Default)]
    Half in "Half" { attempt: Attempt, address: u64, bytes: u64, width: u32, peer: u32, sends: u32, blocks: u32 }
    #[derive(Clone, Copy)]
    MessageCall in "MessageCall" { first: Half, second: Half }
}
