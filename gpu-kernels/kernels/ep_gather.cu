// Moves the data of a combine in throughput mode, and of any whole combine on a single rank.

#include "ep_sums.cuh"

using namespace tenon;

constexpr int THREADS = 512;

#define GATHER(name, T)                                                      \
  extern "C" __global__ void __launch_bounds__(THREADS, 1) name(Step step) { \
    const Step& s = in_place(step);                                          \
    if (!*s.fixed.halted) gather_all<T>(s);                                  \
  }

GATHER(ep_gather_f32, float)
GATHER(ep_gather_f16, f16)
GATHER(ep_gather_bf16, bf16)
