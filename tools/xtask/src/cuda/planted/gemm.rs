//! Bugs in the grouped GEMM and the expert layer.

use super::{AMD, Bug, NVIDIA, Test, WRONG_RESULT};

const PIPELINES: Test =
    Test { part: "gemm", name: "pipelines_of_every_depth_run_on_from_one_tile_into_the_next" };
const LAYOUTS: Test =
    Test { part: "gemm", name: "the_kernel_agrees_with_the_cpu_in_every_layout_and_type" };
const CUBLAS: Test =
    Test { part: "gemm", name: "a_layout_on_the_host_agrees_with_the_cpu_in_every_kind_and_type" };
const CLAIMS: Test = Test { part: "gemm", name: "a_few_blocks_claim_many_tiles_of_one_stage_each" };
const REPLAYS: Test = Test {
    part: "gemm",
    name: "streams::each_replay_reads_the_layout_anew_and_finds_all_its_tiles",
};
const FP8_BLOCKS: Test = Test {
    part: "gemm",
    name: "fp8::each_block_has_its_own_scale_on_both_sides_of_every_edge_of_a_tile",
};
const SM_80: Test =
    Test { part: "gemm", name: "fp8::on_the_stand_in_nvidia_sm_80_needs_no_fp8_instruction" };
const FP8_CODES: Test = Test { part: "gemm", name: "fp8::every_code_keeps_its_value" };
const FNUZ: Test = Test {
    part: "gemm",
    name: "fnuz::gfx942_takes_fnuz_beside_any_format_and_other_gpus_refuse_it",
};
const GATES: Test =
    Test { part: "experts", name: "local::results_are_the_cpus_with_every_gate_and_format" };
const ACTIVATIONS: Test =
    Test { part: "experts", name: "local::every_activation_is_the_cpus_to_the_last_place" };
const SORT: Test =
    Test { part: "experts", name: "local::picks_and_experts_may_outnumber_the_threads_of_a_block" };

pub(super) const BUGS: &[Bug] = &[
    Bug {
        name: "missing-barrier",
        on: NVIDIA,
        file: "gemm_pipeline.cuh",
        change: ["__syncthreads();\n    return ring +", "return ring +"],
        rebuild: "gemm.cu",
        modes: &[],
        test: PIPELINES,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "wrong-wait-count",
        on: NVIDIA,
        file: "gemm_pipeline.cuh",
        change: ["await_copies<2>()", "await_copies<3>()"],
        rebuild: "gemm.cu",
        modes: &[],
        test: PIPELINES,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "wrong-fragment",
        on: NVIDIA,
        file: "gemm.cu",
        change: ["[j * MMA_PIECES % 4]", "[(j + 1) * MMA_PIECES % 4]"],
        rebuild: "gemm.cu",
        modes: &[],
        test: LAYOUTS,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "read-overrun",
        on: NVIDIA,
        file: "gemm_pipeline.cuh",
        change: ["is_inside ? 16 : 0", "16"],
        rebuild: "gemm.cu",
        modes: &[],
        test: LAYOUTS,
        symptom: "an access out of bounds",
    },
    Bug {
        name: "misaligned-matrix",
        on: NVIDIA,
        file: "gemm.cu",
        change: ["= p.addresses[threadIdx.x]", "= p.addresses[threadIdx.x] + 2"],
        rebuild: "gemm.cu",
        modes: &[],
        test: CUBLAS,
        symptom: "cuBLAS: a matrix or pointer array is misaligned",
    },
    Bug {
        name: "tile-counter-not-cleared",
        on: NVIDIA,
        file: "gemm_tiles.cuh",
        change: ["*p.counter = 0;", ""],
        rebuild: "gemm.cu",
        modes: &[],
        test: REPLAYS,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "tile-read-before-its-claim",
        on: NVIDIA,
        file: "gemm_tiles.cuh",
        change: ["__syncthreads();\n    describe(claims.index);", "describe(claims.index);"],
        rebuild: "gemm.cu",
        modes: &[],
        test: CLAIMS,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "fp8-stale-row-scale",
        on: NVIDIA,
        file: "gemm_pipeline.cuh",
        change: ["scales + depth / SCALE_BLOCK", "scales"],
        rebuild: "gemm_fp8.cu",
        modes: &[],
        test: FP8_BLOCKS,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "fp8-scale-of-the-gate",
        on: NVIDIA,
        file: "gemm_fp8.cu",
        change: ["o.weight_row(column + odd)", "o.weight_row(column)"],
        rebuild: "gemm_fp8.cu",
        modes: &[],
        test: GATES,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "fp8-nan-becomes-a-number",
        on: NVIDIA,
        file: "e4m3.cuh",
        change: ["| nans | magnitudes", "| (nans & 0) | magnitudes"],
        rebuild: "gemm_fp8.cu",
        modes: &[],
        test: SM_80,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "wrong-mfma-fragment",
        on: AMD,
        file: "gemm_fragments.cuh",
        change: [
            "line % SPAN / RUN * 8 + line / SPAN * RUN + line % RUN",
            "line % 8 / 2 * 8 + line / 8 * 2 + line % 2",
        ],
        rebuild: "gemm.cu",
        modes: &[],
        test: LAYOUTS,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "stage-replaced-while-it-is-read",
        on: AMD,
        file: "gemm_pipeline.cuh",
        change: ["replace_stage() {\n    __syncthreads();", "replace_stage() {"],
        rebuild: "gemm.cu",
        modes: &[],
        test: PIPELINES,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "fp8-e4m3-read-as-fnuz",
        on: AMD,
        file: "gemm_pipeline.cuh",
        change: ["four = fnuz_of_halved_e4m3(four)", "four += 0"],
        rebuild: "gemm_fp8.cu",
        modes: &[],
        test: FP8_CODES,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "fp8-fnuz-scaled-as-e4m3",
        on: AMD,
        file: "gemm_pipeline.cuh",
        change: ["(p.x_is_e4m3 + p.w_is_e4m3)", "(1 + p.w_is_e4m3)"],
        rebuild: "gemm_fp8.cu",
        modes: &[],
        test: FNUZ,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "experts-gate-not-clamped",
        on: NVIDIA,
        file: "gemm_epilogue.cuh",
        change: ["x = at_most(x, o.limit);", ""],
        rebuild: "gemm.cu",
        modes: &[],
        test: ACTIVATIONS,
        symptom: "on the CPU",
    },
    Bug {
        name: "experts-sort-skips-a-warp",
        on: NVIDIA,
        file: "experts.cu",
        change: ["i < warp; i++", "i + 1 < warp; i++"],
        rebuild: "experts.cu",
        modes: &[],
        test: SORT,
        symptom: "offsets must not decrease",
    },
];
