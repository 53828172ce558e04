//! Bugs in the kernels of collectives and messages.

use super::{Bug, NVIDIA, Test};
use crate::cuda::DELAY_STORES;

const REFERENCE: Test =
    Test { part: "collectives", name: "calls_of_many_slices_match_the_reference" };
const AHEAD: Test =
    Test { part: "enqueue", name: "stress_of_a_sender_that_runs_ahead_overwrites_nothing" };
const GRAPH: Test = Test {
    part: "enqueue",
    name: "stress_of_every_kernel_in_a_graph_beside_eager_and_blocking_peers",
};
const DIFFER: Test =
    Test { part: "enqueue", name: "enqueued_calls_that_differ_show_at_the_next_check" };
const REPLAYS: Test =
    Test { part: "enqueue", name: "a_thousand_replays_agree_with_a_peer_that_runs_eagerly" };
const OVERTAKE: Test = Test {
    part: "enqueue",
    name: "a_graph_may_follow_a_request_that_is_complete_but_cannot_overtake_one",
};

pub(super) const BUGS: &[Bug] = &[
    Bug {
        name: "graph-overtakes-a-request",
        on: NVIDIA,
        file: "collective.cuh",
        change: ["counters.requested > counters.served", "false"],
        rebuild: "collective.cu",
        modes: &[],
        test: OVERTAKE,
        symptom: "on an `Ok` value",
    },
    Bug {
        name: "ring-overrun",
        on: NVIDIA,
        file: "collective.cuh",
        change: ["link(rank).sent < seen + SLOTS", "link(rank).sent <= seen + SLOTS"],
        rebuild: "collective.cu",
        modes: &[],
        test: AHEAD,
        symptom: "the ranks differ in GPU message",
    },
    Bug {
        name: "signal-before-the-job-ends",
        on: NVIDIA,
        file: "collective.cuh",
        change: [
            "__syncthreads();\n    if (leads) leader.settle();",
            "if (leads) leader.settle();\n    __syncthreads();",
        ],
        rebuild: "collective.cu",
        modes: &[DELAY_STORES],
        test: GRAPH,
        symptom: "a wrong result in round",
    },
    Bug {
        name: "call-keeps-the-rings",
        on: NVIDIA,
        file: "collective.cuh",
        change: ["counters.ended = counters.owner = 0;", "counters.ended = 0;"],
        rebuild: "collective.cu",
        modes: &[],
        test: REPLAYS,
        symptom: "ran at once",
    },
    Bug {
        name: "call-not-compared",
        on: NVIDIA,
        file: "collective.cuh",
        change: ["agrees &= theirs.call.words[i] == attempt.call.words[i];", ";"],
        rebuild: "collective.cu",
        modes: &[],
        test: DIFFER,
        symptom: "`Result::unwrap_err()` on an `Ok` value",
    },
    Bug {
        name: "shared-scratch",
        on: NVIDIA,
        file: "collective_plan.cuh",
        change: ["u64(worker) * call.program.scratch_cells", "u64(0) * call.program.scratch_cells"],
        rebuild: "collective.cu",
        modes: &[],
        test: REFERENCE,
        symptom: "is wrong by",
    },
];
