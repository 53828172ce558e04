//! Bugs in puts and signals.

use super::{BOTH, Bug, NVIDIA, Test, WRONG_RESULT};
use crate::cuda::DELAY_STORES;

const RING: Test = Test { part: "channel", name: "a_signal_vouches_for_the_put_before_it" };
const WARP: Test = Test { part: "signals", name: "under_stress_a_signal_vouches_for_its_warp" };
const BLOCK: Test = Test { part: "signals", name: "under_stress_a_signal_vouches_for_its_block" };
const GRID: Test =
    Test { part: "signals", name: "under_stress_a_signal_vouches_for_the_blocks_that_have_fenced" };

const STALE_WORD: &str = "a signal came before its words";

pub(super) const BUGS: &[Bug] = &[
    Bug {
        name: "write-overrun",
        on: NVIDIA,
        file: "channel.cu",
        change: [", right);\n    sync_warp()", " + 1, right);\n    sync_warp()"],
        rebuild: "channel.cu",
        modes: &[],
        test: RING,
        symptom: "a store just outside an allocation",
    },
    Bug {
        name: "misaligned-vector",
        on: NVIDIA,
        file: "channel.cuh",
        change: ["window(channel) + source;", "window(channel) + source + 8;"],
        rebuild: "channel.cu",
        modes: &[],
        test: RING,
        symptom: "a misaligned access",
    },
    Bug {
        name: "signal-before-put",
        on: BOTH,
        file: "channel.cuh",
        change: [
            "  put(channel, to, offset, source, bytes);",
            "signal(channel, to, number, value); put(channel, to, offset, source, bytes);",
        ],
        rebuild: "channel.cu",
        modes: &[],
        test: RING,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "divergent-warp",
        on: NVIDIA,
        file: "channel.cu",
        change: ["ballot(leads && !wait(channel, before", "leads && ballot(!wait(channel, before"],
        rebuild: "channel.cu",
        modes: &[],
        test: RING,
        symptom: "different warp operations",
    },
    Bug {
        name: "divergent-barrier",
        on: NVIDIA,
        file: "channel.cu",
        change: ["if (leads) signal(", "if (leads) __syncthreads(), signal("],
        rebuild: "channel.cu",
        modes: &[],
        test: RING,
        symptom: "deadlock",
    },
    Bug {
        name: "release-made-plain",
        on: BOTH,
        file: "channel.cuh",
        change: [
            "store_release(&channel.peers[to].signals[word], value);",
            "channel.peers[to].signals[word] = value;",
        ],
        rebuild: "signals.cu",
        modes: &[DELAY_STORES],
        test: BLOCK,
        symptom: STALE_WORD,
    },
    Bug {
        name: "no-barrier-before-signal",
        on: NVIDIA,
        file: "channel.cuh",
        // The lanes still meet, so that only the order of their stores is lost.
        change: ["  }\n  sync_warp();\n}", "  }\n  ballot(true);\n}"],
        rebuild: "signals.cu",
        modes: &[DELAY_STORES],
        test: WARP,
        symptom: STALE_WORD,
    },
    Bug {
        name: "no-fence-before-count",
        on: NVIDIA,
        file: "signals.cu",
        change: ["fence();  // Releases this block's words.", ""],
        rebuild: "signals.cu",
        modes: &[DELAY_STORES],
        test: GRID,
        symptom: STALE_WORD,
    },
];
