//! An upper bound on the memory that the host's back end holds. Whatever it allocates must be
//! counted here.

use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_cpu_kernels::rows::Term;
use tenon_engine::{SLOT_BYTES, SLOTS, Window, WindowExt};
use tenon_transport_core::Result;

use super::copies::Copies;
use super::routes::{Route, RouteTable};
use crate::Mode;
use crate::layout::{Pick, SIGNALS};
use crate::settings::ExchangePlan;
use crate::space::Usage;

/// Mappings are whole pages, and no common system has larger ones.
const PAGE: usize = 64 << 10;
/// The shared scratch memory of a group whose ranks all share memory. The extra slot allows for the
/// headers of the slots.
const SHARED_SCRATCH: usize = (SLOTS + 1) * SLOT_BYTES;
/// An allowance for the many small records of an exchange and its group, such as the plans of its
/// collectives, its trees and its queued puts: so much in all, and so much more for each rank.
const RECORDS: usize = 64 << 10;
const RECORDS_PER_RANK: usize = 8 << 10;
/// An allowance for a handle's reference to its exchange's pool, and its entry there once dropped.
const RECORDS_PER_HANDLE: usize = 512;

/// The most `f32`s of this rank's own tokens or sums that a call keeps.
pub(super) fn scratch_len(ExchangePlan { layout, mode, .. }: &ExchangePlan) -> usize {
    let kept = if *mode == Mode::LowLatency { layout.hidden } else { 0 };
    layout.chunk * kept.max(layout.fp8.len / size_of::<f32>())
}

pub(super) fn usage(plan: &ExchangePlan, group: &Group) -> Result<Usage> {
    let (ExchangePlan { layout, paths, replicas, counts_stride, .. }, communicator) =
        (plan, group.communicator());
    let (ranks, experts, members) = (paths.size(), replicas.experts(), communicator.members());

    let window = Window::<u8>::footprint(communicator, plan.window_bytes, SIGNALS)?;
    let window_bytes = window.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX);
    let is_mapped = |&&peer: &&usize| {
        peer != members[paths.me] && communicator.topology().shares_memory(members[paths.me], peer)
    };
    let mapped = members.iter().filter(is_mapped).count();
    let shared = if mapped > 0 && group.cluster().shares_memory() { SHARED_SCRATCH } else { 0 };

    let source = plan.max_picks() * size_of::<Route>() + plan.max_rounds() * size_of::<usize>();
    let handle_bytes = ranks * (source + size_of::<RouteTable>()) + RECORDS_PER_HANDLE;

    let parts = [
        shared,
        communicator.rma_bytes(false)?,
        RECORDS + ranks * RECORDS_PER_RANK,
        // The placement as lists and by expert, this rank's part of it, and the load.
        experts * (2 * size_of::<u32>() + size_of::<u64>()),
        replicas.picks.len() * size_of::<Pick>() + plan.local_experts.len() * size_of::<u32>(),
        // The counts, the copy that exchanging them may take, and each source's range of rows.
        ranks * counts_stride * 4 * size_of::<u32>(),
        scratch_len(plan) * size_of::<f32>(),
        // While a source's list in a handle grows, its old memory is held too.
        source,
        // A round of scalars, and the terms of one sum.
        layout.chunk * layout.top_k * size_of::<f32>(),
        layout.top_k * size_of::<Term<'_, f32>>(),
    ];
    let mapped_bytes = window_bytes.saturating_add(shared).saturating_mul(mapped);
    let halves_bytes = if plan.mode == Mode::Throughput { Copies::footprint(plan) } else { 0 };
    Ok(Usage {
        window_bytes,
        scratch_bytes: parts.iter().sum(),
        handle_bytes,
        halves_bytes,
        mapped_bytes,
    })
}
