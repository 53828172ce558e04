//! Bugs in puts and signals.

use super::{Bug, Test, WRONG_RESULT};

const RING: Test = Test { part: "channel", name: "a_signal_vouches_for_the_put_before_it" };

pub(super) const BUGS: &[Bug] = &[
    Bug {
        name: "write-overrun",
        file: "channel.cu",
        change: [", right);\n    __syncwarp()", " + 1, right);\n    __syncwarp()"],
        rebuild: "channel.cu",
        modes: &[],
        test: RING,
        symptom: "a store just outside an allocation",
    },
    Bug {
        name: "misaligned-vector",
        file: "channel.cuh",
        change: ["window(channel) + source;", "window(channel) + source + 8;"],
        rebuild: "channel.cu",
        modes: &[],
        test: RING,
        symptom: "a misaligned access",
    },
    Bug {
        name: "signal-before-put",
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
        file: "channel.cu",
        change: ["ballot(leads && !wait(channel, before", "leads && ballot(!wait(channel, before"],
        rebuild: "channel.cu",
        modes: &[],
        test: RING,
        symptom: "different warp operations",
    },
    Bug {
        name: "divergent-barrier",
        file: "channel.cu",
        change: ["if (leads) signal(", "if (leads) __syncthreads(), signal("],
        rebuild: "channel.cu",
        modes: &[],
        test: RING,
        symptom: "deadlock",
    },
];
