//! cuBLAS, from `cublas_api.h`.

use std::ffi::{c_int, c_void};

table! {
    Cublas -> cublasStatus_t;

    handles { cublasHandle_t, cudaStream_t }
    integers {}
    structs {}
    flags {}

    enums {
        cublasStatus_t {
            CUBLAS_STATUS_SUCCESS = 0,
            CUBLAS_STATUS_NOT_INITIALIZED = 1,
            CUBLAS_STATUS_ALLOC_FAILED = 3,
            CUBLAS_STATUS_INVALID_VALUE = 7,
            CUBLAS_STATUS_ARCH_MISMATCH = 8,
            CUBLAS_STATUS_MAPPING_ERROR = 11,
            CUBLAS_STATUS_EXECUTION_FAILED = 13,
            CUBLAS_STATUS_INTERNAL_ERROR = 14,
            CUBLAS_STATUS_NOT_SUPPORTED = 15,
        }
        cublasComputeType_t { CUBLAS_COMPUTE_32F = 68 }
        cublasGemmAlgo_t { CUBLAS_GEMM_DFALT = -1 }
        cublasMath_t { CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16 }
        cublasOperation_t { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1 }
        cudaDataType_t { CUDA_R_32F = 0, CUDA_R_16F = 2, CUDA_R_16BF = 14 }
        libraryPropertyType_t { MAJOR_VERSION = 0, MINOR_VERSION = 1 }
    }

    functions {
        cublasGetProperty(which: libraryPropertyType_t, value: *mut c_int);
        cublasCreate_v2(handle: *mut cublasHandle_t);
        cublasSetMathMode(handle: cublasHandle_t, mode: cublasMath_t);
        cublasSetStream_v2(handle: cublasHandle_t, stream: cudaStream_t);
        cublasGemmEx(
            handle: cublasHandle_t, transa: cublasOperation_t, transb: cublasOperation_t,
            m: c_int, n: c_int, k: c_int, alpha: *const c_void,
            a: *const c_void, a_type: cudaDataType_t, lda: c_int,
            b: *const c_void, b_type: cudaDataType_t, ldb: c_int, beta: *const c_void,
            c: *mut c_void, c_type: cudaDataType_t, ldc: c_int,
            compute: cublasComputeType_t, algorithm: cublasGemmAlgo_t,
        );
        // Since cuBLAS 12.5.
        cublasGemmGroupedBatchedEx(
            handle: cublasHandle_t,
            transa: *const cublasOperation_t, transb: *const cublasOperation_t,
            m: *const c_int, n: *const c_int, k: *const c_int, alpha: *const c_void,
            a: *const *const c_void, a_type: cudaDataType_t, lda: *const c_int,
            b: *const *const c_void, b_type: cudaDataType_t, ldb: *const c_int, beta: *const c_void,
            c: *const *mut c_void, c_type: cudaDataType_t, ldc: *const c_int,
            groups: c_int, group_sizes: *const c_int, compute: cublasComputeType_t,
        );
    }
}
