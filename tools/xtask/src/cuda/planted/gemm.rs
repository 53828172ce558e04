//! Bugs in the grouped GEMM.

use super::{Bug, Test, WRONG_RESULT};

const PIPELINES: Test =
    Test { part: "gemm", name: "pipelines_of_every_depth_run_on_from_one_tile_into_the_next" };
const LAYOUTS: Test =
    Test { part: "gemm", name: "the_kernel_agrees_with_the_cpu_in_every_layout_and_type" };
const CUBLAS: Test =
    Test { part: "gemm", name: "cublas_agrees_with_the_cpu_in_every_layout_and_type" };

pub(super) const BUGS: &[Bug] = &[
    Bug {
        name: "missing-barrier",
        file: "gemm_pipeline.cuh",
        change: ["__syncthreads();\n    return ring", "return ring"],
        rebuild: "gemm.cu",
        modes: &[],
        test: PIPELINES,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "wrong-wait-count",
        file: "gemm_pipeline.cuh",
        change: ["await_copies<2>()", "await_copies<3>()"],
        rebuild: "gemm.cu",
        modes: &[],
        test: PIPELINES,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "wrong-fragment",
        file: "gemm.cu",
        change: ["pair[0], pair[1])", "pair[1], pair[0])"],
        rebuild: "gemm.cu",
        modes: &[],
        test: LAYOUTS,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "read-overrun",
        file: "gemm_pipeline.cuh",
        change: ["is_inside ? 16 : 0", "16"],
        rebuild: "gemm.cu",
        modes: &[],
        test: LAYOUTS,
        symptom: "an access out of bounds",
    },
    Bug {
        name: "misaligned-matrix",
        file: "gemm.cu",
        change: ["= p.addresses[threadIdx.x]", "= p.addresses[threadIdx.x] + 2"],
        rebuild: "gemm.cu",
        modes: &[],
        test: CUBLAS,
        symptom: "cuBLAS: a matrix or pointer array is misaligned",
    },
];
