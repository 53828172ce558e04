// kernels/amdgcn.cuh for g++.

#pragma once

#include "types.cuh"

namespace tenon {

constexpr int WARP = 64;
using Lanes = u64;

#ifdef __gfx942__
constexpr bool FP8_IS_FNUZ = true;
#else
constexpr bool FP8_IS_FNUZ = false;
#endif

constexpr u32 architecture() { return 0; }

}  // namespace tenon

namespace stand_in {
constexpr bool IS_AMD = true;
}

#include "common.cuh"
#include "mfma.cuh"
