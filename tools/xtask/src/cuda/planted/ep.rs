//! Bugs in dispatch and combine.

use super::{AMD, Bug, NVIDIA, Test, WRONG_RESULT};
use crate::cuda::DELAY_STORES;

const PARTS: Test =
    Test { part: "ep", name: "shapes::chunks_that_leave_in_parts_give_the_hosts_bytes" };
const ONE_RANK: Test = Test { part: "ep", name: "shapes::one_rank_gets_the_hosts_bytes" };
const STRESS: Test =
    Test { part: "ep", name: "streams::stress_many_calls_in_flight_give_the_hosts_bytes" };
const HANDLE: Test = Test {
    part: "ep",
    name: "graphs::a_captured_handle_stands_for_the_dispatch_of_the_latest_replay",
};
const WIDE: Test =
    Test { part: "ep", name: "shapes::shapes_wider_than_a_warp_or_a_block_get_the_hosts_bytes" };
const FP8: Test =
    Test { part: "ep", name: "fp8::every_number_and_tie_is_rounded_in_the_variant_of_the_rows" };

/// For a race, whose symptom depends on timing: wrong bytes, an earlier call's header, or lanes
/// that diverge.
const ANY_FAILURE: &str = "rank 0 failed";

/// A bug in the send kernels that makes `test` find wrong bytes.
const fn in_send(name: &'static str, change: [&'static str; 2], test: Test) -> Bug {
    let file = "ep_ll_send.cu";
    Bug { name, on: NVIDIA, file, change, rebuild: file, modes: &[], test, symptom: WRONG_RESULT }
}

/// The same, in the receive kernels.
const fn in_receive(name: &'static str, change: [&'static str; 2], test: Test) -> Bug {
    let file = "ep_ll_receive.cu";
    Bug { file, rebuild: file, ..in_send(name, change, test) }
}

pub(super) const BUGS: &[Bug] = &[
    // The last block then signals chunks whose other parts are not yet visible.
    Bug {
        modes: &[DELAY_STORES],
        symptom: ANY_FAILURE,
        ..in_send(
            "ep-no-fence-before-counting",
            ["    fence();\n    is_last =", "    is_last ="],
            STRESS,
        )
    },
    Bug {
        symptom: ANY_FAILURE,
        ..in_send(
            "ep-first-block-signals",
            ["if (!is_last_block(f)) return;", "is_last_block(f); if (blockIdx.x > 0) return;"],
            STRESS,
        )
    },
    Bug {
        symptom: ANY_FAILURE,
        ..in_send(
            "ep-put-before-barrier",
            ["batch.end, false);\n    __syncthreads();", "batch.end, false);"],
            PARTS,
        )
    },
    in_send(
        "ep-results-put-before-barrier",
        ["if (!send.is_staged) return;\n  __syncthreads();", "if (!send.is_staged) return;"],
        PARTS,
    ),
    in_send(
        "ep-earlier-blocks-not-counted",
        ["{0, s.tokens}, own.start, true", "{0, s.tokens}, 0, true"],
        ONE_RANK,
    ),
    Bug {
        symptom: "`Result::unwrap_err()` on an `Ok` value",
        ..in_send("ep-dispatches-not-counted", ["++*f.dispatches", "1"], HANDLE)
    },
    Bug {
        file: "ep_rings.cuh",
        symptom: ANY_FAILURE,
        ..in_receive(
            "ep-waits-for-the-chunk-before",
            ["WRITTEN, number + 1)", "WRITTEN, number)"],
            STRESS,
        )
    },
    in_receive("ep-padding-not-zeroed", ["  pad(s, w.counts, w.starts);\n", ""], ONE_RANK),
    // The picks of a token that the upper half of a wave has found get no rows.
    Bug {
        on: AMD,
        ..in_receive("ep-mask-of-32-lanes", ["Lanes left = ballot", "u32 left = ballot"], WIDE)
    },
    Bug {
        on: AMD,
        file: "ep_tokens.cuh",
        ..in_send("ep-wrong-fp8-variant", ["FP8_IS_FNUZ && s.is_fnuz", "FP8_IS_FNUZ && false"], FP8)
    },
];
