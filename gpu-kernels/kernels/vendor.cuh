// Picks the header that wraps the instructions of the GPU's vendor. Both give the same names, and
// no other file asks which vendor it is compiled for.
//
// A *warp* is the `WARP` threads that run an instruction together: 32 on NVIDIA's GPUs, and 64 on
// AMD's, which call it a wave. The lanes of AMD's do not progress independently, so a lane must
// never wait for something that another lane of its warp has yet to do, except in
// `repeat_until`.

#pragma once

#ifdef __AMDGCN__
#include "amdgcn.cuh"
namespace tenon {
constexpr bool LANES_ARE_IN_STEP = true;
}
#else
#include "ptx.cuh"
namespace tenon {
constexpr bool LANES_ARE_IN_STEP = false;
}
#endif
