//! Turns the fault codes of the exchange's kernels into the errors that the host's exchange gives.

use tenon_engine::{Call, Communicator};
use tenon_ep::backend::{PeerErrors, Violation, unknown_expert};
use tenon_transport_core::Error;

// `ExchangeFault` of `kernels/ep.cuh`.
const UNKNOWN_EXPERT: u64 = 256;
const OTHER_CALL: u64 = 257;
const DROPPED: u64 = 258;
const OUT_OF_ORDER: u64 = 259;
const UNKNOWN_RANK: u64 = 260;
const UNCOUNTED: u64 = 261;
const MISSING: u64 = 262;

pub(super) fn explain(group: &Communicator, experts: usize, [code, a, b, c]: [u64; 4]) -> Error {
    let (errors, rank) = (PeerErrors(group), a as usize);
    let violation = match code {
        UNKNOWN_EXPERT => return unknown_expert(a as usize, b.cast_signed(), experts),
        OTHER_CALL => return errors.mismatch(rank, &call(b), &call(c)),
        DROPPED => return errors.dropped(rank, &call(c)),
        OUT_OF_ORDER => Violation::OutOfOrder,
        UNKNOWN_RANK => Violation::UnknownRank,
        UNCOUNTED => Violation::Uncounted,
        MISSING => Violation::Missing,
        _ => Violation::Results,
    };
    errors.violation(rank, violation)
}

/// Undoes `call_digest` of `kernels/ep_rings.cuh`.
fn call(call_digest: u64) -> Call {
    bytemuck::cast([call_digest & u64::from(u32::MAX), 0, call_digest >> 32 << 32])
}
